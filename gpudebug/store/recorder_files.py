"""Reads the fixed-size records that the C recorder appends (see capture/_recorder_src/)."""

import bisect
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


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

# The parts of a folded file of events, which are written whole.
FOLD_MARKER = 0xFF
FOLD_HEADER = _record(
    *[("covered", "i8"), ("until_ns", "i8")],
    *[(name, "i4") for name in ("kept_count", "total_count", "level_count", "stretch_bits")],
    *[("large_bits", "i2"), ("landmark_bits", "i2")],
    *[("most_in_file", "i4"), ("most_in_memory", "i4"), ("marker", "u1")],
)
ORIGIN = _record(("seq", "i8"), ("ordinal", "i8"))
TOTALS = _record(
    *[(name, "i8") for name in ("seen", "allocations", "total_bytes")],
    *[(name, "i8") for name in ("short_lived", "short_lived_bytes", "lifetime_ns", "failures")],
    *[("pool_id", "i4"), ("stack_id", "i4")],
)
LEVEL = _record(
    *[(name, "i8") for name in ("stretch", "high_bytes", "low_bytes", "end_bytes", "pool_id")]
)


def count_records(descriptor: int, record: np.dtype[Any], offset: int = 0) -> int:
    """The number of complete records from `offset` on.

    The file ends in zeros if it is still being written, or if its writer died.
    """
    assert record.fields
    marker = offset + max(place for _, place, *_ in record.fields.values())

    def is_blank(index: int) -> bool:
        return os.pread(descriptor, 1, index * record.itemsize + marker) in (b"", b"\0")

    most = (os.fstat(descriptor).st_size - offset) // record.itemsize
    return bisect.bisect(range(most), False, key=is_blank)


def read_into(records: NDArray[Any], descriptor: int, offset: int) -> None:
    rest = records.view(np.uint8).data
    while rest:
        if not (count := os.preadv(descriptor, [rest], offset)):
            raise OSError("it was cut short")
        rest, offset = rest[count:], offset + count


def read_records(path: Path, record: np.dtype[Any]) -> NDArray[Any]:
    with path.open("rb", buffering=0) as file:  # once, as another file may take its place
        records = np.empty(count_records(file.fileno(), record), record)
        read_into(records, file.fileno(), 0)
    return records


def read_codes(path: Path) -> list[tuple[str, str]]:
    """The file and function name of each code object."""
    parts = path.read_bytes().decode(errors="replace").split("\0")
    codes = []
    for filename, function in zip(parts[::2], parts[1::2], strict=False):
        if not filename.startswith("\1"):
            break
        codes.append((filename[1:], function))
    return codes
