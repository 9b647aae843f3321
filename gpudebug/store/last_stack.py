"""Reads the stack that capture/_watcher.c kept of a process that has died."""

import signal
import struct
from pathlib import Path
from typing import Any, NamedTuple

FILE = "stack.bin"

_PAGE = struct.Struct("=qq")  # then three slots: two for samples, and one for the death itself
_SLOT = struct.Struct("=qii")
_SLOT_BYTES = 12 << 10
_LINE, _TEXT = struct.Struct("=i"), struct.Struct("=BH")
_CHARACTERS = {1: "B", 2: "H", 4: "I"}
_EXIT = -1
# A process that is still there so long after a signal has got over it.
_DYING_NS = 10_000_000_000


class Frame(NamedTuple):
    path: str
    lineno: int
    function: str


class _Slot(NamedTuple):
    time_ns: int
    cause: int
    frames: list[Frame]


def read(folder: Path) -> tuple[list[dict[str, Any]], list[Frame]]:
    """The row of DEATHS, if anything was kept, and the stack, outermost frame first."""
    data = (folder / FILE).read_bytes() if (folder / FILE).exists() else b""
    if not data:
        return [], []
    try:
        alive_ns, pause_ns = _PAGE.unpack_from(data)
        *samples, last = (_slot(data, _PAGE.size + index * _SLOT_BYTES) for index in range(3))
    except struct.error as error:
        raise ValueError(f"{FILE} is cut short") from error
    is_fatal = last.time_ns > 0 and alive_ns - last.time_ns < _DYING_NS
    at_death = is_fatal and bool(last.frames)
    seen = last if at_death else max(samples)
    cause = (
        "" if not is_fatal else "exit" if last.cause == _EXIT else signal.Signals(last.cause).name
    )
    row = {
        "cause": cause,
        "at_death": at_death,
        "seen_ns": seen.time_ns,
        "alive_ns": max(alive_ns, seen.time_ns, last.time_ns),
        "pause_ns": pause_ns,
    }
    return [row], seen.frames


def _slot(data: bytes, start: int) -> _Slot:
    time_ns, cause, length = _SLOT.unpack_from(data, start)
    frames, at = [], start + _SLOT.size
    end = at + length if time_ns else at
    while at < end:
        (lineno,) = _LINE.unpack_from(data, at)
        path, at = _text(data, at + _LINE.size)
        function, at = _text(data, at)
        frames.append(Frame(path, max(lineno, 0), function))
    return _Slot(time_ns, cause, frames[::-1])


def _text(data: bytes, at: int) -> tuple[str, int]:
    width, length = _TEXT.unpack_from(data, at)
    at += _TEXT.size
    text = "".join(map(chr, struct.unpack_from(f"={length}{_CHARACTERS[width]}", data, at)))
    return text.encode(errors="backslashreplace").decode(), at + width * length
