"""Python's side of the call log, and the file of saved bytes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpudebug.capture.calls import _taps
from gpudebug.capture.disk_bound import DiskBound
from gpudebug.store import descriptors
from gpudebug.store.calls import Build, Call, Load, Origin, Overwrite, Saved, Step, Value
from gpudebug.store.calls.encoding import (
    Amendment,
    Constant,
    Encoded,
    RecordKind,
    constant_reference,
    encode,
)
from gpudebug.store.calls.summary import CallSummary
from gpudebug.units import format_bytes

ALIGNMENT = 64


class OverBudget(Exception):
    """Saving this would pass a limit. Its text says which, after "Tracing stopped: "."""


class Writer:
    """Appends records to the call log, and saved bytes to their file, up to the limit."""

    def __init__(self, data_path: Path, max_saved_bytes: int, disk: DiskBound) -> None:
        self._max_saved_bytes, self._disk = max_saved_bytes, disk
        self.bytes_left = max_saved_bytes
        self.closed = False
        self.summary = CallSummary()
        self._file = descriptors.open_aside(data_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        self._length = 0
        self._constants: dict[bytes, int] = {}
        self._ahead_of: int | None = None
        self._origins: tuple[Origin, ...] = ()
        self.untraced_calls: list[Origin] = []  # the taps know each by its position

    def write(self, record: Value) -> None:
        _taps.write(RecordKind.VALUE, encode(record))

    def step(self, step: Step) -> None:
        if isinstance(step, Load | Build | Overwrite | Call) and step.snapshot and not step.origins:
            step = replace(step, origins=self._origins)
        if not self.closed:
            self.summary.count(step)
        self.write(step if self._ahead_of is None else Amendment(self._ahead_of, "before", step))

    def amend(self, call_id: int, field: str, value: Value) -> None:
        self.write(Amendment(call_id, field, value))

    @contextmanager
    def ahead_of(self, call_id: int | None) -> Iterator[None]:
        """Steps written meanwhile go before a call that is already in the log."""
        outer = self._ahead_of
        self._ahead_of = outer if call_id is None else call_id
        try:
            yield
        finally:
            self._ahead_of = outer

    @contextmanager
    def blaming(self, origins: Iterable[Origin]) -> Iterator[None]:
        """Snapshots written meanwhile stand for these calls."""
        outer = self._origins
        self._origins = tuple(origins) or outer
        try:
            yield
        finally:
            self._origins = outer

    def constant(self, value: Value) -> int:
        data = encode(value)
        if data not in self._constants:
            self._constants[data] = index = len(self._constants)
            self.write(Constant(index, Encoded(data)))
        return self._constants[data]

    def reference(self, value: Value) -> Encoded:
        return constant_reference(self.constant(value))

    def spend(self, nbytes: int) -> None:
        if nbytes > self.bytes_left and not self.closed:
            cap = format_bytes(self._max_saved_bytes)
            raise OverBudget(f"their saved inputs would pass {cap} (--max-saved-bytes)")
        self.bytes_left -= nbytes

    def reserve(self, nbytes: int) -> Saved:
        self.spend(nbytes)
        offset = self._length + -self._length % ALIGNMENT
        if not self.closed and not self._disk.spend(offset + nbytes - self._length):
            self.bytes_left += nbytes
            raise OverBudget(f"their saved inputs would pass {self._disk.description}")
        self._length = offset + nbytes
        return Saved(offset, nbytes)

    def fill(self, saved: Saved, chunks: Iterable[Any]) -> Saved:
        offset = saved.offset
        for chunk in () if self.closed else chunks:
            rest = memoryview(chunk)
            while rest:
                written = os.pwrite(self._file, rest, offset)
                rest, offset = rest[written:], offset + written
        return saved

    def save(self, nbytes: int, chunks: Iterable[Any]) -> Saved:
        """Saves these buffers of bytes. `chunks` is not read if they would not be kept."""
        return self.fill(self.reserve(nbytes), chunks)

    def close(self) -> None:
        if not self.closed:
            self.summary.calls = _taps.call_count()
            descriptors.close(self._file)
        self.closed = True
