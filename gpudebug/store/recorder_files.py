"""Reads the fixed-size records that the C recorder appends (see _recorder_src/events.c)."""

import bisect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.errors import StorageError
from gpudebug.store.events import COLUMNS, Events


def _record(*fields: tuple[str, str]) -> np.dtype[Any]:
    """A C struct. Its last field is written last, and is never zero in a whole record."""
    return np.dtype(list(fields), align=True)


EVENT = _record(
    *[("time_ns", "i8"), ("address", "u8"), ("nbytes", "i8"), ("requested_bytes", "i8")],
    *[("lane_id", "i4"), ("stack_id", "i4"), ("call_id", "i4"), ("action", "u1")],
)
LANE = _record(("stream", "u8"), ("pool_id", "i4"), ("thread", "i4"), ("whole", "u1"))
STACK = _record(("caller_id", "i4"), ("code_id", "i4"), ("lineno", "i4"), ("whole", "u1"))
RESERVED = _record(
    ("seq", "i8"), ("time_ns", "i8"), ("reserved_bytes", "i8"), ("pool_id", "i4"), ("whole", "u1")
)
_RECORDS_PER_READ = 1 << 13  # fits the processor's cache


def count_records(path: Path, record: np.dtype[Any]) -> int:
    """The number of complete records.

    The file ends in zeros if it is still being written, or if its writer died.
    """
    assert record.fields
    marker = max(offset for _, offset, *_ in record.fields.values())
    with path.open("rb") as file:

        def is_blank(index: int) -> bool:
            return os.pread(file.fileno(), 1, index * record.itemsize + marker) in (b"", b"\0")

        return bisect.bisect(range(path.stat().st_size // record.itemsize), False, key=is_blank)


def read_records(path: Path, record: np.dtype[Any]) -> NDArray[Any]:
    return np.fromfile(path, record, count_records(path, record))


def read_codes(path: Path) -> list[tuple[str, str]]:
    """The file and function name of each code object."""
    parts = path.read_bytes().decode(errors="replace").split("\0")
    codes = []
    for filename, function in zip(parts[::2], parts[1::2], strict=False):
        if not filename.startswith("\1"):
            break
        codes.append((filename[1:], function))
    return codes


def read_events(path: Path, length: int, owner: object) -> Events:
    """`owner` keeps the file from being evicted for as long as the events are in use."""

    def read(
        names: Sequence[str], start: int, stop: int, _owner: object = owner
    ) -> list[NDArray[Any]]:
        # Read, not mapped: mapped pages would count towards the process's memory.
        count = stop - start
        columns = [np.empty(count, COLUMNS[name]) for name in names]
        records = np.empty(min(count, _RECORDS_PER_READ), EVENT)
        try:
            with path.open("rb", buffering=0) as file:
                file.seek(start * EVENT.itemsize)
                for offset in range(0, count, _RECORDS_PER_READ):
                    part = records[: count - offset]
                    if file.readinto(part.view(np.uint8).data) != part.nbytes:
                        raise OSError("it was cut short")
                    for name, column in zip(names, columns, strict=True):
                        column[offset : offset + len(part)] = part[name]
        except OSError as error:
            raise StorageError(
                f"This unsaved recording's log {path} is lost: {error.strerror or error}."
            ) from error
        return columns

    return Events(length, lambda name, start, stop: read([name], start, stop)[0], read)
