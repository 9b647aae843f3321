"""What ran a stack again and again: a loop of the user's, or one in a library."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from gpudebug import libraries
from gpudebug.analysis.diagnosis import syntax
from gpudebug.analysis.diagnosis.keepers import keepers
from gpudebug.analysis.memory.blocks import allocation_seqs
from gpudebug.analysis.memory.inside import Frame, first_alike, frames_of
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.store.tables.diagnosis import OUTER_LINES
from gpudebug.store.tables.memory import LANES, STACKS
from gpudebug.store.trace import Trace

MAX_DIRECT_FRAMES = 2  # of a library, below a line that makes one array at a time
_INLINE = ("<lambda>", "comp>", "<genexpr>")  # functions that share the lines of another


class Whose(Enum):
    """Whose loop it is."""

    USER = auto()
    CALLBACK = auto()  # a library's, and it called the user's function, which allocated
    LIBRARY = auto()  # a library's, which allocated too


@dataclass(frozen=True)
class Loop:
    """A place in a stack where something may have been repeated."""

    whose: Whose
    frame: Frame  # the user's: in the loop's body, in the callback, or the library's caller
    lines: range = range(0)  # of the body of a loop of the user's
    caller: Frame | None = None  # the library's frame that called back
    call: Frame | None = None  # the library's function that the user called
    makes_one: bool = False  # nothing below the callback can make many arrays in one call


def loops_around(trace: Trace, stack_id: int) -> list[Loop]:
    """The user's own, innermost first, and then the libraries'.

    Comprehensions and constructors do not count, because they collect arrays on purpose. Nor does
    what happens within one call of a model, whose loops go over its layers.
    """
    frames = _within_the_recording(trace, frames_of(trace, stack_id))
    own, called, last = [], [], []
    start = 0  # of the library's frames since the user's last one
    for at, frame in enumerate(frames):
        if is_model_call(frame) and not any(map(_may_loop, frames[start:at])):
            break
        if frame.user and not frame.function.endswith("__init__"):
            bodies = syntax.loops(trace, frame.filename, frame.lineno)
            bodies += _fed_loop(trace, frame)
            bodies = [body for body in bodies if not _encloses(trace, frame, body)]
            own += [Loop(Whose.USER, frame, body) for body in bodies]
            if at > start and frame.function != "<module>":
                call, below = _called(frames[start:at]), _makes_one(trace, frames[at:])
                called.append(Loop(Whose.CALLBACK, frame, range(0), frames[at - 1], call, below))
        if frame.user:
            start = at + 1
            if any(map(is_model_call, frames[:at])):
                break
    else:
        if start and any(map(_may_loop, frames[start:])):
            last = [Loop(Whose.LIBRARY, frames[start - 1], call=_called(frames[start:]))]
    # A stretch with no public function is most likely a decorator.
    called.reverse()
    return own[::-1] + sorted(called, key=lambda loop: loop.call is None) + last


def is_model_call(frame: Frame) -> bool:
    files = tuple(each.model_call for each in libraries.LIBRARIES if each.model_call)
    return frame.filename.endswith(files)


def lasts(trace: Trace, loop: Loop, seqs: NDArray[np.int32]) -> bool:
    """Whether these allocations went on for most of the loop, unlike a setup on first use."""
    later = allocation_seqs(trace)
    later = later[np.searchsorted(later, seqs[0]) :]
    later = later[_below(trace, _parts_of(trace, loop))[trace.events.take("stack_id", later)]]
    return bool(2 * np.searchsorted(later, seqs[-1], "right") >= len(later))


def passes(trace: Trace, loop: Loop, seqs: NDArray[np.int32]) -> int:
    """The least number of passes in which these allocations were made.

    A pass is seen to end only where its thread allocates somewhere else.
    """
    book, between = ledger(trace), allocation_seqs(trace)
    between = between[np.searchsorted(between, seqs[0]) : np.searchsorted(between, seqs[-1]) + 1]
    threads = trace.table(LANES)["thread"].to_numpy()
    between = between[threads[book.lane_id[between]] == threads[book.lane_id[seqs[-1]]]]
    stack_ids = trace.events.take("stack_id", between)
    outside = ~_below(trace, _alike(trace, loop.caller or loop.frame))[stack_ids]
    return len(np.unique(np.cumsum(outside)[np.isin(between, seqs) & ~outside]))


def _within_the_recording(trace: Trace, frames: list[Frame]) -> list[Frame]:
    """From the function that began the recording on. What called that has run only once."""
    outer = trace.derived(_outer_lines)
    began = {(file, syntax.function_start(trace, file, lineno)) for file, lineno in outer}
    start = 0
    for at, frame in enumerate(frames):
        if outer and frame.user and not frame.function.endswith(_INLINE):
            function = frame.filename, syntax.function_start(trace, frame.filename, frame.lineno)
            start = at if function in began else start
    return frames[start:]


def _fed_loop(trace: Trace, frame: Frame) -> list[range]:
    """A `for` line makes each batch, which matters where its body collects something."""
    lines = syntax.loop_headed_by(trace, frame.filename, frame.lineno)
    kept = (each for each in keepers(trace, frame.filename) if each.how == "collect")
    return [lines] if lines and any(each.lineno in lines for each in kept) else []


def _encloses(trace: Trace, frame: Frame, body: range) -> bool:
    """Of a loop around the whole recording, only one pass was recorded."""
    outer = trace.derived(_outer_lines)
    return any(file == frame.filename and lineno in body for file, lineno in outer)


def _outer_lines(trace: Trace) -> list[tuple[str, int]]:
    rows = trace.table(OUTER_LINES)
    return list(zip(rows["filename"].tolist(), rows["lineno"].tolist(), strict=True))


def _may_loop(frame: Frame) -> bool:
    return bool(frame.package) and not frame.in_array_library


def _called(frames: list[Frame]) -> Frame | None:
    """The first of a library's frames that has a public name."""
    public = (f for f in frames if f.function.rpartition(".")[2][:1].isalpha())
    return next((f for f in public if "<locals>" not in f.function), None)


def _makes_one(trace: Trace, frames: list[Frame]) -> bool:
    own = [frame for frame in frames if frame.user]
    return len(frames) - len(own) <= MAX_DIRECT_FRAMES and not any(
        frame.function.endswith("__init__")
        or syntax.in_comprehension(trace, frame.filename, frame.lineno)
        for frame in own
    )


def _parts_of(trace: Trace, loop: Loop) -> NDArray[np.intp]:
    """The frames that stand for the loop's body."""
    if loop.whose != Whose.USER:
        return _alike(trace, loop.caller or loop.frame)
    stacks = trace.table(STACKS)
    in_body = stacks["lineno"].between(loop.lines[0], loop.lines[-1])
    return np.flatnonzero(in_body & (stacks["filename"] == loop.frame.filename))


def _alike(trace: Trace, frame: Frame) -> NDArray[np.intp]:
    first = first_alike(trace)
    return np.flatnonzero(first == first[frame.stack_id])


def _below(trace: Trace, stack_ids: NDArray[np.intp]) -> NDArray[np.bool_]:
    """By stack id, whether it goes through one of these frames. The last entry serves id -1."""
    callers = np.append(trace.table(STACKS)["caller_id"].to_numpy(), -1)
    found = np.zeros(len(callers), np.bool_)
    found[stack_ids] = True
    while (callers >= 0).any():  # each round looks twice as far out
        found |= found[callers]
        callers = callers[callers]
    return found
