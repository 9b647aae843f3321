"""Tables that grow a row at a time: JSON lines, the first of which gives the column types."""

import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpudebug.store.schema import Schema

SUFFIX = ".jsonl"


class Journal:
    """Appends rows to the tables of a running recording, one file for each table."""

    def __init__(self, folder: Path) -> None:
        self.error = 0  # the errno that stopped it, or 0
        self._folder = folder
        self._files: dict[str, int] = {}
        self._closed = False
        self._lock = threading.RLock()

    def append(self, schema: Schema, row: Mapping[str, Any]) -> None:
        line = _encode(row)
        if self._closed or self.error:
            return
        with self._lock:
            if self._closed:
                return
            try:
                if schema.name not in self._files:
                    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                    path = self._folder / f"{schema.name}{SUFFIX}"
                    self._files[schema.name] = os.open(path, flags, 0o600)
                    line = _encode(schema.columns) + line
                while line:
                    line = line[os.write(self._files[schema.name], line) :]
            except OSError as error:
                self.error = error.errno or -1

    def close(self) -> None:
        with self._lock:
            self.abandon()

    def abandon(self) -> None:
        """Closes without taking the lock, which in a forked child may never be released."""
        self._closed = True
        while self._files:
            os.close(self._files.popitem()[1])


def read_rows(path: Path, size: int) -> tuple[Schema, list[dict[str, Any]]]:
    """The rows in the first `size` bytes, without a last line that was cut short."""
    with path.open("rb") as file:
        whole_lines = file.read(size).rpartition(b"\n")[0]
    columns, *rows = json.loads(b"[" + whole_lines.replace(b"\n", b",") + b"]") or [{}]
    return Schema(path.stem, **columns), rows


def read_table(path: Path, size: int) -> pa.Table:
    schema, rows = read_rows(path, size)
    return schema.build(rows)


_encoder = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=lambda x: x.item())


def _encode(row: Mapping[str, Any]) -> bytes:
    """`default` takes NumPy's scalars. A lone surrogate becomes "?", as Arrow cannot hold one."""
    return _encoder.encode(row).encode(errors="replace") + b"\n"
