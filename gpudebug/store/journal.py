"""Tables that grow a row at a time: JSON lines, the first of which gives the column types."""

import json
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpudebug.store import descriptors
from gpudebug.store.schema import Schema

SUFFIX = ".jsonl"
_BYTES_PER_READ = 4 << 20  # parsed rows take many times their size


class Journal:
    """Appends rows to the tables of a running recording, one file for each table.

    `admit(schema, size, nbytes, essential)` says whether a table of `size` bytes may grow by
    `nbytes`. Once it has refused a row, that table takes no more, so that positions stay ids.
    Only an essential row is still offered, so a table whose positions are ids must have none.
    """

    def __init__(self, folder: Path, admit: Callable[[Schema, int, int, bool], bool]) -> None:
        self.error = 0  # the errno that stopped it, or 0
        self.sizes: Counter[str] = Counter()  # in bytes, by table
        self.full: set[str] = set()
        self._folder, self._admit = folder, admit
        self._files: dict[str, int] = {}
        self._closed = False
        self._lock = threading.RLock()

    def append(self, schema: Schema, row: Mapping[str, Any], essential: bool = False) -> bool:
        """Returns whether the row was written."""
        if self.error or self._refuses(schema, essential):
            return False
        line = _encode(row)
        with self._lock:
            if self._refuses(schema, essential):
                return False
            if schema.name not in self._files:
                line = _encode(schema.columns) + line
            if not self._admit(schema, self.sizes[schema.name], len(line), essential):
                self.full.add(schema.name)
                return False
            self.sizes[schema.name] += len(line)
            try:
                if schema.name not in self._files:
                    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                    path = self._folder / f"{schema.name}{SUFFIX}"
                    self._files[schema.name] = descriptors.open_aside(path, flags)
                while line:
                    line = line[os.write(self._files[schema.name], line) :]
            except OSError as error:
                self.error = error.errno or -1
        return not line

    def _refuses(self, schema: Schema, essential: bool) -> bool:
        return self._closed or (schema.name in self.full and not essential)

    def close(self) -> None:
        with self._lock:
            self.abandon()

    def abandon(self) -> None:
        """Closes without taking the lock, which in a forked child may never be released."""
        self._closed = True
        while self._files:
            descriptors.close(self._files.popitem()[1])


def read_rows(path: Path, size: int) -> list[dict[str, Any]]:
    """The rows in the first `size` bytes."""
    return [row for batch in _batches(path, size) for row in batch][1:]


def read_table(path: Path, size: int) -> pa.Table:
    batches = _batches(path, size)
    columns, *rows = next(batches, [{}])
    schema = Schema(path.stem, **columns)
    return pa.concat_tables([schema.build(rows), *map(schema.build, batches)])


def _batches(path: Path, size: int) -> Iterator[list[dict[str, Any]]]:
    """The lines in the first `size` bytes, without a last one that was cut short."""
    with path.open("rb") as file:
        rest = b""
        while more := file.read(min(_BYTES_PER_READ, size - file.tell())):
            whole_lines, _, rest = (rest + more).rpartition(b"\n")
            if whole_lines:
                yield json.loads(b"[" + whole_lines.replace(b"\n", b",") + b"]")


_encoder = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=lambda x: x.item())


def _encode(row: Mapping[str, Any]) -> bytes:
    """`default` takes NumPy's scalars. A lone surrogate becomes "?", as Arrow cannot hold one."""
    return _encoder.encode(row).encode(errors="replace") + b"\n"
