"""Reads a file of events, which the C recorder may have folded (see _recorder_src/event_log.h)."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from gpudebug.errors import StorageError
from gpudebug.store import descriptors, recorder_files
from gpudebug.store.cache import Entry
from gpudebug.store.events import COLUMNS, Action, Events
from gpudebug.store.recorder_files import EVENT, FOLD_HEADER, FOLD_MARKER, LEVEL, ORIGIN, TOTALS
from gpudebug.store.tables.folded import FOLDED_LEVELS, FOLDED_RUNS, FOLDED_TOTALS, FOLDS

_RECORDS_PER_READ = 1 << 13  # fits the processor's cache
_WORK_BYTES_PER_EVENT = 200  # in a fold: its entry, its mark and its slots in the maps, at most


class EventFile:
    """The file as it is now. It keeps `entry` from being evicted for as long as it is in use."""

    def __init__(self, entry: Entry, name: str) -> None:
        self._entry, self._path = entry, entry.path / name
        self._descriptor = None
        if entry.is_running():  # a fold may put another file in its place
            self._descriptor = descriptors.open_aside(self._path, os.O_RDONLY)
            weakref.finalize(self, descriptors.close, self._descriptor).atexit = False
        with self._opened() as descriptor:
            head = os.pread(descriptor, FOLD_HEADER.itemsize, 0).ljust(FOLD_HEADER.itemsize, b"\0")
            self.is_folded = np.frombuffer(head, FOLD_HEADER)[0]["marker"] == FOLD_MARKER
            values = np.frombuffer(head if self.is_folded else bytes(len(head)), FOLD_HEADER).item()
            self._header: dict[str, int] = dict(zip(FOLD_HEADER.names or (), values, strict=True))
            self._kept = self._header["kept_count"]
            self._sections: dict[np.dtype[Any], tuple[int, int]] = {}
            self._offset = FOLD_HEADER.itemsize if self.is_folded else 0
            for record, what in ((ORIGIN, "kept"), (TOTALS, "total"), (LEVEL, "level")):
                count = self._header[f"{what}_count"]
                self._sections[record] = self._offset, count
                self._offset += count * record.itemsize
            self._length = recorder_files.count_records(descriptor, EVENT, self._offset)
        if self._length < self._kept or min(values) < 0:
            raise ValueError(f"{name} is not as long as it says")
        self.folded_count = self._header["covered"] - self._kept

    @property
    def recorded_count(self) -> int:
        """With the folded events. The recorder's own `seq` counts in this way."""
        return self._length + self.folded_count

    def events(self, recorded_count: int | None = None) -> Events:
        """All that remain, or what remains of the first `recorded_count`."""
        length = self._length if recorded_count is None else recorded_count - self.folded_count
        return Events(length, lambda name, *span: self._columns([name], *span)[0], self._columns)

    def renumbered(self, table: pa.Table) -> pa.Table:
        """Turns the recorder's `seq` into that of the next event that remains."""
        if not self.is_folded or "seq" not in table.column_names:
            return table
        seq = table["seq"].fill_null(0).to_numpy()
        among_kept = np.searchsorted(self._section(ORIGIN)["seq"], seq)
        seq = np.where(seq >= self._header["covered"], seq - self.folded_count, among_kept)
        column = pa.array(seq, mask=table["seq"].is_null().to_numpy())
        return table.set_column(table.column_names.index("seq"), "seq", column)

    def folded_tables(
        self, pool_of_lane: NDArray[Any], row_of_pool: Callable[[int], int] = int
    ) -> dict[str, pa.Table | Callable[[], pa.Table]]:
        """`row_of_pool` turns the recorder's pool ids into the trace's, as `pool_of_lane` has."""
        if not self.folded_count:
            return {}
        totals, levels = (pd.DataFrame(self._section(record)) for record in (TOTALS, LEVEL))
        totals = totals[(totals["allocations"] > 0) | (totals["failures"] > 0)]
        totals, levels = (t.assign(pool_id=t["pool_id"].map(row_of_pool)) for t in (totals, levels))
        stretch_ns = 1 << self._header["stretch_bits"]
        fold = {
            "seq": self._kept,
            "time_ns": self._header["until_ns"],
            "stretch_ns": stretch_ns,
            "large_bytes": 1 << self._header["large_bits"] - 1,
            "most_events": self._header["most_in_file"],
            "work_bytes": self._header["most_in_memory"] * _WORK_BYTES_PER_EVENT,
        }
        levels["time_ns"] = levels["stretch"] * stretch_ns
        return {
            FOLDS.name: FOLDS.build(totals[["pool_id"]].drop_duplicates().assign(**fold)),
            FOLDED_TOTALS.name: FOLDED_TOTALS.build(totals),
            FOLDED_LEVELS.name: FOLDED_LEVELS.build(levels),
            FOLDED_RUNS.name: lambda: FOLDED_RUNS.build(self._runs(totals, pool_of_lane)),
        }

    def _runs(self, totals: pd.DataFrame, pool_of_lane: NDArray[Any]) -> pd.DataFrame:
        action, lane_id, stack_id = self._columns(["action", "lane_id", "stack_id"], 0, self._kept)
        seq = np.flatnonzero(action == Action.ALLOCATE)
        kept = {
            "seq": seq,
            "pool_id": pool_of_lane[lane_id[seq]],
            "stack_id": stack_id[seq],
            "ordinal": self._section(ORIGIN)["ordinal"][seq],
        }
        key = ["pool_id", "stack_id"]
        ends = totals.loc[totals["seen"] > totals["allocations"], [*key, "seen"]]
        ends = ends.rename(columns={"seen": "ordinal"}).assign(seq=self._kept)
        rows = pd.concat([pd.DataFrame(kept), ends], ignore_index=True)
        previous = rows.groupby(key)["ordinal"].shift(fill_value=-1)
        rows["allocations"] = rows["ordinal"] - previous - 1
        return rows[rows["allocations"] > 0]

    def _section(self, record: np.dtype[Any]) -> NDArray[Any]:
        offset, count = self._sections[record]
        records = np.empty(count, record)
        with self._loss_reported(), self._opened() as descriptor:
            recorder_files.read_into(records, descriptor, offset)
        return records

    def _columns(self, names: Sequence[str], start: int, stop: int) -> list[NDArray[Any]]:
        # Read, not mapped: mapped pages would count towards the process's memory.
        count = stop - start
        columns = [np.empty(count, COLUMNS[name]) for name in names]
        records = np.empty(min(count, _RECORDS_PER_READ), EVENT)
        with self._loss_reported(), self._opened() as descriptor:
            for done in range(0, count, _RECORDS_PER_READ):
                part = records[: count - done]
                offset = self._offset + (start + done) * EVENT.itemsize
                recorder_files.read_into(part, descriptor, offset)
                for name, column in zip(names, columns, strict=True):
                    column[done : done + len(part)] = part[name]
        return columns

    @contextmanager
    def _opened(self) -> Iterator[int]:
        if self._descriptor is not None:
            yield self._descriptor
        else:
            with self._path.open("rb", buffering=0) as file:
                yield file.fileno()

    @contextmanager
    def _loss_reported(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"This unsaved recording's log {self._path} is lost: {error.strerror or error}."
            ) from error
