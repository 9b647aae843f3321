"""Reads the lines of libraries that a recording's stacks name, so that they are saved with it."""

import functools
import os
import stat
from collections import defaultdict
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpudebug.store.tables.context import LIBRARY_LINES, MAX_SOURCE_CHARACTERS

MAX_LINE_CHARACTERS = 200


def read(stacks: pa.Table, started_ns: int) -> pa.Table:
    """A file that has changed since the recording began, as by an upgrade, is left out."""
    places = defaultdict[str, set[int]](set)
    columns = (stacks[name].to_numpy().tolist() for name in ("filename", "lineno", "user"))
    for filename, lineno, is_users in zip(*columns, strict=True):
        if not is_users:
            places[filename].add(lineno)
    rows = []
    for filename, linenos in sorted(places.items()):
        with suppress(OSError, SyntaxError, ValueError):
            if filename.endswith(".py") and (status := source_status(filename, started_ns)):
                rows += _rows(filename, status.st_ctime_ns, frozenset(linenos))
    return LIBRARY_LINES.build(rows)


def source_status(filename: str, started_ns: int) -> os.stat_result | None:
    """None unless the file is small enough to keep, and as it was when the recording began."""
    if not filename.startswith("/"):
        return None
    status = Path(filename).stat()
    is_same = stat.S_ISREG(status.st_mode) and status.st_ctime_ns < started_ns
    return status if is_same and status.st_size <= MAX_SOURCE_CHARACTERS else None


@functools.lru_cache(maxsize=1024)  # a live view asks several times a second, and each rerun once
def _rows(filename: str, changed_ns: int, linenos: frozenset[int]) -> list[dict[str, Any]]:
    lines = decode_source(Path(filename).read_bytes()).split("\n")
    return [
        {"filename": filename, "lineno": n, "source": lines[n - 1].strip()[:MAX_LINE_CHARACTERS]}
        for n in sorted(linenos)
        if 0 < n <= len(lines)
    ]
