"""Finds uses of uninitialised memory.

What the user's `empty` returns is filled with a pattern. An element that still holds it is a
*blank*, so no write has to be seen. A block is watched until it has no blank left.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from gpudebug.analysis.findings import Kind, Severity
from gpudebug.analysis.tensors.nonfinite.calls import Role
from gpudebug.capture import _recorder
from gpudebug.capture.calls import effects
from gpudebug.capture.calls.memory import is_device_array
from gpudebug.capture.checks.calls import CallCheck, CheckedCall, When
from gpudebug.capture.probes.checks import ChecksProbe
from gpudebug.capture.tensors import wording
from gpudebug.capture.tensors.places import Place
from gpudebug.libraries.cupy.driver import CupyDriver
from gpudebug.libraries.cupy.guards import dependence, launches, patterns
from gpudebug.libraries.cupy.guards.allocator import guarded_memory
from gpudebug.libraries.cupy.guards.blank_findings import Account, Blank, Origin
from gpudebug.libraries.cupy.guards.dependence import Use
from gpudebug.libraries.cupy.guards.hooks import Hooks
from gpudebug.libraries.cupy.guards.patterns import Census
from gpudebug.store.calls import Form
from gpudebug.store.filenames import is_user_file

FREE_LOOKS = 32  # at one block from one place; after those, only the 64th, the 128th and so on
FREE_REPEATS = 4
_SAMPLED = "the later turns of loops over partly written arrays, which were only sampled"
_OVERWRITING = ("fill", "set", "copyto", "setitem")
_STORING = (*_OVERWRITING, "put", "putmask", "place", "put_along_axis", "fill_diagonal")
_DESCRIBING = ("shape", "ndim", "size", "result_type", "iscomplexobj", "isrealobj", "can_cast")
_SHARING = ("may_share_memory", "shares_memory", "get_array_module", "iter", "getattr")
_STANDARD = ("builtins", "operator", "copy")
# Blocks stay watched from one checked cell to the next.
_watched: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(slots=True)
class _Pending:
    serial: int  # of the last block before the call
    read: list[Any]
    written: list[Any]
    opaque: list[Any]  # which it may read or write
    moved: Blank | None = None
    has_spread: bool = False


class Blanks(CallCheck):
    def __init__(self, checks: ChecksProbe, hooks: Hooks) -> None:
        self._checks, self._log, self._hooks = checks, checks.log, hooks
        self._has_filled = any(memory.blank for memory in _watched)
        self._uses: dict[tuple[Place, int], tuple[int, Use]] = {}
        self._spreaders: dict[tuple[str, int], Account] = {}
        self._filled = self._log.tally("the uses of {} from `empty`", "array")

    def install(self) -> None:
        shown = self._hooks.safely(self._shown)
        for name in ("__repr__", "__str__", "__format__"):
            self._hooks.add(sys.modules["cupy"].ndarray, name, shown)
        self._checks.calls.add(self)

    def finish(self) -> None:
        for account in self._spreaders.values():
            account.conclude()
        for memory in list(_watched):  # which must not keep this recording alive
            if (blank := memory.blank) and not patterns.is_ambiguous(blank.dtype):
                memory.blank = Blank(
                    replace(blank.origin, call_id=None), blank.dtype, blank.is_copy
                )
            else:
                memory.blank = None

    def wants(self, place: Place, function: Any) -> When:
        if place.role is Role.ALLOCATE:
            return When.ALWAYS if place.scopes[0].startswith("cupy") else When.GIVEN_DEVICE_ARRAYS
        reads_none = place.op in _DESCRIBING + _SHARING or place.op.endswith("_like")
        if not self._has_filled or reads_none or place.target.form in (Form.GETATTR, Form.SETATTR):
            return When.NEVER
        return When.GIVEN_DEVICE_ARRAYS

    def before(self, call: CheckedCall) -> _Pending | None:
        serial = _recorder.padded_count()
        if call.place.role is Role.ALLOCATE:
            return _Pending(serial, [], [], [])
        if not (watched := [array for array in _arrays(call.operands) if self._blank(array)]):
            return None
        name = effects.short_name(call.place.target)
        if name in effects.FILE_WRITERS:
            self._handed_over(watched, call, "writes {} to a file")
            return None
        if name == "int":  # it raises for a NaN, so there would be no `after`
            self._handed_over(watched, call, "depends on {}", Severity.ERROR)
            return None
        written, others = _roles(call)
        read = [array for array in _arrays(others) if self._blank(array)]
        is_kernel = name == "__call__"
        is_routine = launches.is_array_routine(call.place) or call.place.scopes[0] in _STANDARD
        if not (is_routine or is_kernel) or (
            (read or is_kernel) and not dependence.function_of(call)
        ):
            return _Pending(serial, [], [], watched)
        opaque = [array for array in written if self._blank(array)] if is_kernel else []
        pending = _Pending(serial, read, written, opaque)
        if read and written:  # afterwards, the operands are no longer as it found them
            self._judge(call, pending, written)
            pending.read = []
        return pending

    def after(self, call: CheckedCall, state: _Pending, result: Any) -> None:
        results = _arrays(result)
        new = [array for array in results if _serial(array) > state.serial]
        if call.place.role is Role.ALLOCATE:
            return self._fill(new[0], call) if new else None
        gives_views = results and all(any(_share(x, y) for y in state.read) for x in results)
        if state.read and not gives_views:
            self._judge(call, state, [], result is None)
        elif state.read and results[0].dtype != state.read[0].dtype:
            self._forget_if_ambiguous(results[0])
        for array in state.written if not state.opaque else ():
            self._forget_if_ambiguous(array)
            if _is_all_written(call, array) and (memory := guarded_memory(array)) is not None:
                memory.blank = None
        if state.moved:
            for array in [*new, *state.written]:
                (self._inherit if state.has_spread else self._follow)(array, state.moved)
        if state.opaque:
            self._after_opaque(call, state.opaque, results)

    def _fill(self, array: Any, call: CheckedCall) -> None:
        if not (pattern := patterns.pattern_of(array.dtype)):
            return self._log.leave_out(f"uninitialised memory of the dtype {array.dtype}")
        if not self._checks.scratch.is_usable():
            return
        with self._working_on(array):
            patterns.fill(array, pattern)
            # `empty` queues no work, so correct code may go on to write from any stream.
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
        target = call.place.wording().target
        origin = Origin(str(call.where), call.expression, target, call.call_id)
        _watch(guarded_memory(array), Blank(origin, array.dtype))
        self._filled.count += 1
        if not self._has_filled:
            self._has_filled = True
            self._checks.calls.renew()

    def _blank(self, array: Any) -> Blank | None:
        """Through another dtype, the pattern is not to be recognised."""
        blank: Blank | None = getattr(guarded_memory(array), "blank", None)
        if blank is None or not array.size:
            return None
        is_alike = patterns.pattern_of(array.dtype) is patterns.pattern_of(blank.dtype)
        return blank if is_alike else None

    def _follow(self, array: Any, source: Blank) -> None:
        memory = guarded_memory(array)
        is_alike = patterns.pattern_of(array.dtype) is patterns.pattern_of(source.dtype)
        if memory is not None and is_alike and not self._blank(array):
            _watch(memory, Blank(source.origin, array.dtype, True, source.spread_by))

    def _inherit(self, array: Any, source: Blank) -> None:
        """The NaN in what a call has computed from blanks become blanks themselves."""
        if (memory := guarded_memory(array)) is not None and array.dtype.kind in "fc":
            with self._working_on(array):
                patterns.blank_out_nans(array)
            _watch(memory, Blank(source.origin, array.dtype, True, source.spread_by))

    def _spreading(self, account: Account, blank: Blank) -> Blank:
        """Whether that is a bug shows later, when the result is or is not used."""
        line = account.where.filename, account.where.lineno
        first = blank.spread_by or self._spreaders.setdefault(line, account)
        return replace(blank, spread_by=first)

    def _forget_if_ambiguous(self, array: Any) -> None:
        memory = guarded_memory(array)
        if memory is not None and memory.blank and patterns.is_ambiguous(memory.blank.dtype):
            memory.blank = None
            self._log.leave_out("arrays of 8- or 16-bit integers, after their first write")

    @contextmanager
    def _working_on(self, array: Any) -> Iterator[None]:
        with CupyDriver(array.data.device_id).selected(), self._checks.scratch.allocating():
            yield

    def _look(self, array: Any, place: Place | None) -> Census | None:
        """None if it is not this array's turn. A block that is found full is no longer watched."""
        if not (blank := self._blank(array)) or not self._checks.scratch.is_usable():
            return None
        looks = blank.looks[place] = blank.looks.get(place, 0) + 1
        if not _is_turn(looks, FREE_LOOKS):
            self._log.leave_out(_SAMPLED)
            return None
        memory, is_ambiguous = guarded_memory(array), patterns.is_ambiguous(array.dtype)
        size = memory._owner.nbytes // blank.dtype.itemsize
        is_whole = array.nbytes == memory._owner.nbytes
        with self._working_on(array):
            # A look at the whole block may save all later ones.
            if not is_whole and (is_ambiguous or _is_turn(looks, 0)):
                start = sys.modules["cupy"].cuda.MemoryPointer(memory, 0)
                left = patterns.census(sys.modules["cupy"].ndarray(size, blank.dtype, start)).blank
                memory.blank = blank if left and (left == size or not is_ambiguous) else None
            counts = patterns.census(array)
        if is_whole and (not counts.blank or (is_ambiguous and counts.blank < array.size)):
            memory.blank = None
        return counts if memory.blank else counts._replace(blank=0)

    def _judge(
        self, call: CheckedCall, state: _Pending, written: list[Any], is_mute: bool = False
    ) -> None:
        """Reports a call that depends on blanks, or notes in `state` that it passes them on."""
        read = state.read
        looked = [(array, self._look(array, call.place)) for array in read]
        found = [(array, counts) for array, counts in looked if counts and counts.blank]
        function = dependence.function_of(call)
        if not (found and function) or self._log.repeats(Kind.UNINITIALISED, call.where):
            return
        with self._working_on(found[0][0]):
            for array, counts in found:
                blank = self._blank(array)
                use = self._use(call, function, array, written or read * is_mute)
                can_follow = all(guarded_memory(each) is not None for each in written)
                if use is Use.NONE or not blank:
                    continue
                if use is Use.MOVES and can_follow:
                    state.moved = state.moved or blank
                    continue
                if use is Use.SPREADS and can_follow:
                    account = Account(self._log, call, "takes in {}", array, blank, counts)
                    state.moved, state.has_spread = self._spreading(account, blank), True
                    continue
                if use is Use.DEPENDS_IN_PART and _is_only_sliced(call):
                    verb, severity = "takes in {}, but only slices of it are used", Severity.REMARK
                elif use is Use.MOVES or call.place.op in ("get", "asnumpy", "tolist"):
                    verb, severity = "copies {}", Severity.WARNING
                else:
                    verb, severity = "depends on {}", Severity.ERROR
                _tell(Account(self._log, call, verb, array, blank, counts), severity, array)

    def _use(self, call: CheckedCall, function: Any, array: Any, written: list[Any]) -> Use:
        """Repeating a call is dear, so a place that was harmless is soon taken at its word."""
        key = call.place, next(i for i, each in enumerate(_arrays(call.operands)) if each is array)
        times, use = self._uses.get(key, (0, Use.NONE))
        if _is_turn(times + 1, FREE_REPEATS):
            use = dependence.use_of(call, function, array, written)
        else:
            self._log.leave_out(_SAMPLED)
        self._uses[key] = times + 1, use
        return use

    def _shown(self, frame: FrameType | None, array: Any, *_: Any) -> None:
        if self._blank(array) and frame and is_user_file(frame.f_code.co_filename):
            self._handed_over([array], None, "shows {}")

    def _handed_over(
        self,
        arrays: list[Any],
        call: CheckedCall | None,
        verb: str,
        severity: Severity = Severity.WARNING,
    ) -> None:
        for array in arrays:
            counts = self._look(array, call.place if call else None)
            if counts and counts.blank and (blank := self._blank(array)):
                _tell(Account(self._log, call, verb, array, blank, counts), severity, array)

    def _after_opaque(self, call: CheckedCall, watched: list[Any], results: list[Any]) -> None:
        """Such code cannot be repeated, so only the traces of blanks in what it wrote can tell."""
        for array in watched:
            self._forget_if_ambiguous(array)
        blanks = [(array, blank) for array in watched if (blank := self._blank(array))]
        if not blanks or not self._checks.calls.cuda.wait():
            return
        looked = [(a, blank, n) for a, blank in blanks if (n := self._look(a, call.place))]
        left = [each for each in looked if each[2].blank]
        is_suspect = any(counts.bare_nans for _, _, counts in looked)
        others = []
        for array in _arrays([call.operands, results]) if left or is_suspect else ():
            if patterns.pattern_of(array.dtype) and not any(array is each for each in watched):
                with self._working_on(array):
                    others.append((array, patterns.census(array)))
        subject = str(launches.writer_of(call))
        is_fed_nans = any(counts.bare_nans or counts.other_nans for _, counts in others)
        for array, blank, counts in looked:
            source = next((each for each in left if each[0] is not array), None)
            written = array.size - counts.blank
            is_all_nan = 0 < counts.bare_nans == written and not is_fed_nans
            if is_derived := _is_derived(array, counts) or is_all_nan:
                severity = Severity.WARNING if is_all_nan else Severity.ERROR
                verb = "probably reads {}" if is_all_nan else "reads {}"
            elif counts.bare_nans and source:
                severity, verb = Severity.REMARK, "gave NaN, and may have read {}"
            else:
                continue
            read, read_blank, read_counts = source or (array, blank, None)
            account = Account(self._log, call, verb, read, read_blank, read_counts, subject)
            if is_derived and array.dtype.kind in "fc" and not counts.other_nans:
                return self._inherit(array, self._spreading(account, read_blank))
            _tell(account, severity, read)
            if is_derived:
                guarded_memory(array).blank = None
            return
        for array, counts in others if left else ():
            if _is_derived(array, counts):
                account = Account(self._log, call, "reads {}", *left[0], subject=subject)
                return _tell(account, Severity.ERROR, left[0][0])
            if counts.blank and not patterns.is_ambiguous(array.dtype):
                self._follow(array, left[0][1])


def _tell(account: Account, severity: Severity, array: Any) -> None:
    if account.tell(severity) is Severity.ERROR:  # its later uses are the same bug
        guarded_memory(array).blank = None


def _watch(memory: Any, blank: Blank) -> None:
    memory.blank = blank
    _watched.add(memory)
    if blank.spread_by:
        blank.spread_by.heirs.add(memory)


def _is_turn(time: int, free_times: int) -> bool:
    return time <= free_times or not time & (time - 1)


def _arrays(values: Any) -> list[Any]:
    return list(
        {id(each): each for each in effects.leaves(values) if is_device_array(each)}.values()
    )


def _serial(array: Any) -> int:
    memory = guarded_memory(array)
    return -1 if memory is None else int(memory._owner.serial)


def _share(one: Any, other: Any) -> bool:
    return one.data.mem is other.data.mem


def _roles(call: CheckedCall) -> tuple[list[Any], list[Any]]:
    """The arrays that a call is known to write to, and the operands that it may read."""
    name, args, kwargs = effects.short_name(call.place.target), call.args, call.kwargs
    outputs = [kwargs.pop("out", None), kwargs.pop("output", None)]
    if name == "__call__":
        inputs = 1 + getattr(args[0], "nin", len(args))
    else:
        inputs = call.function.nin if type(call.function).__name__ == "ufunc" else len(args)
    outputs, args = outputs + args[inputs:], args[:inputs]
    writing = effects.WRITING_METHODS if call.place.has_receiver else effects.WRITING_FUNCTIONS
    if name == "at" and call.place.has_receiver:
        outputs += args[1:2]
    elif name in _STORING:
        outputs, args = outputs + args[:1], args[1:]
    elif name in writing or (name in effects.WRITING_OPERATORS and name != "next"):
        outputs += args[:1]
    return _arrays(outputs), [*args, *kwargs.values()]


def _is_all_written(call: CheckedCall, array: Any) -> bool:
    """Whether that is plain to see, which saves a look."""
    memory = guarded_memory(array)
    if memory is None or array.nbytes != memory._owner.nbytes or "where" in call.keywords:
        return False
    if call.place.op == "setitem":
        key = call.operands[1]
        return key is ... or (type(key) is slice and all(each is None for each in _ends(key)))
    return call.place.op in _OVERWRITING or type(call.function).__name__ == "ufunc"


def _ends(key: slice) -> tuple[Any, ...]:
    return key.start, key.stop, key.step


def _is_derived(array: Any, counts: Census) -> bool:
    """Random 32-bit integers may lie near the pattern, but not all of them."""
    is_telling = array.dtype.kind in "fc" or array.itemsize == 8
    return counts.derived > 0 and (is_telling or counts.derived == array.size - counts.blank)


def _is_only_sliced(call: CheckedCall) -> bool:
    place = call.place
    return wording.parsed(place.sources.text(place.path)).is_only_sliced(place.info.span)
