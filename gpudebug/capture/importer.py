"""Writes events that reach a running recording late and in batches (see store/imported.py)."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.capture.session_writer import SessionWriter
from gpudebug.store import imported
from gpudebug.store.schema import Schema
from gpudebug.store.tables.memory import LANES

# A long batch is written in pieces, so that none fills the recording before it can be folded.
BOUND_BYTES_PER_EVENT_OF_A_PIECE = 1000


class Importer:
    """Appends batches until there is no room, and from then on counts their events as dropped."""

    def __init__(self, session: SessionWriter) -> None:
        self.lengths: Counter[str] = Counter()  # the next row of BATCHES
        self.has_stopped = False
        self._session = session
        self._pool_of_lane: list[int] = []

    def add(self, events: NDArray[Any], rows: Mapping[Schema, list[dict[str, Any]]]) -> None:
        """`events` are records of `imported.EVENT`."""
        expected = self.lengths["events"] + len(events)
        if not self.has_stopped:
            self.has_stopped = not (self._add_rows(rows) and self._add_events(events))
        self._session.dropped_events += expected - self.lengths["events"]

    def _add_rows(self, rows: Mapping[Schema, list[dict[str, Any]]]) -> bool:
        self._pool_of_lane += [lane["pool_id"] for lane in rows.get(LANES, ())]
        for table, added in rows.items():
            if not all(self._session.append(imported.STAGED[table], **row) for row in added):
                return False
            self.lengths[table.name] += len(added)
        return True

    def _add_events(self, events: NDArray[Any]) -> bool:
        recorder, pool_of_lane = self._session.recorder, np.array(self._pool_of_lane, np.int32)
        step = max(recorder.bound_bytes // BOUND_BYTES_PER_EVENT_OF_A_PIECE, 1)
        for first in range(0, max(len(events), 1), step):
            piece = events[first : first + step]
            try:
                recorder.import_events(imported.as_recorded(piece), pool_of_lane)
            except OSError:
                return False
            lengths = {**self.lengths, "events": self.lengths["events"] + len(piece)}
            if not self._session.append(imported.BATCHES, **lengths):
                return False
            self.lengths["events"] += len(piece)
            recorder.fold_imported()  # only now, as a fold must not take in an unconfirmed piece
        return True
