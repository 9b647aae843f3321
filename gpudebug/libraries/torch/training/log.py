"""Writes the steps, the warnings and the bad step to the recording."""

import json
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gpudebug.analysis.training.thinning import Rows, Thinning, stride
from gpudebug.capture.disk_bound import FILE_BYTES
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.vitals.registry import set_vital
from gpudebug.libraries.torch.naming import short_name
from gpudebug.libraries.torch.training.lines import Line
from gpudebug.libraries.torch.training.measuring import unseen
from gpudebug.store import descriptors, step_rows
from gpudebug.store.tables.tensors import shape_text
from gpudebug.store.tables.training import ALERTS, KEPT, STEPS, VITALS_GROUP


class StepLog:
    """Numbers the series, and writes their thinned rows."""

    def __init__(self, session: SessionWriter) -> None:
        self.session = session
        self.names: list[str] = []  # by series
        self.kinds: list[str] = []
        self._owners: list[Callable[[], Any]] = []
        self._by_name: dict[tuple[str, str], int] = {}
        self._thinning = Thinning()
        self._alerts: dict[str, dict[str, Any]] = {}
        self._has_succession = False
        self._file: int | None = None
        self._bytes = self._kept = self._vitals_due = 0

    def series(self, name: str, kind: str, owner: Any = None, known: int | None = None) -> int:
        """Renames the `known` one. A new owner takes over the series of one that is gone."""
        if known is None:
            known = self._by_name.get((name, kind))
            if known is None or self._owners[known]() is not None or self.names[known] != name:
                known = len(self.names)
                self.names.append("")
                self.kinds.append(kind)
                self._owners.append(lambda: None)
            elif owner is not None:
                self._has_succession = True
            if owner is not None:
                self._owners[known] = weakref.ref(owner)
        if self.names[known] != name:
            self.names[known], self._by_name[name, kind] = name, known
            self.session.append(step_rows.SERIES, True, series=known, name=name, kind=kind)
        return known

    def take_successions(self) -> bool:
        """Whether a new model has taken over series since this was last asked."""
        found, self._has_succession = self._has_succession, False
        return found

    def add(self, step: int, rows: Rows, skipped: bool, is_essential: bool = False) -> None:
        rows["step"], rows["skipped"], rows["time_ns"] = step, skipped, self.session.now_ns()
        thinned = self._thinning.add(step, rows)
        if is_essential and thinned is not rows:
            self._write(rows)
        self._write(thinned)

    def set_vitals(self, step: int, loss: float | None, norm: float | None) -> None:
        if step >= self._vitals_due:
            self._vitals_due = step + stride(step)
            for attr, value in (("loss", loss), ("gradient_norm", norm)):
                if value is not None:
                    set_vital(VITALS_GROUP, attr, float(value))

    def alert(
        self, topic: str, headline: str = "", stack: tuple[Line, ...] = (), **columns: Any
    ) -> None:
        """`columns` are those of ALERTS. With no headline, an earlier alert is withdrawn."""
        row = {"topic": topic, "headline": headline, **self.place(stack), **columns}
        if self._alerts.get(topic) != row and (headline or topic in self._alerts):
            self._alerts[topic] = row
            self.session.append(ALERTS, True, **row)

    def has_alert(self, topic: str) -> bool:
        return topic in self._alerts

    def is_standing(self, topic: str) -> bool:
        return bool(self._alerts.get(topic, {}).get("headline"))

    def place(self, stack: tuple[Line, ...]) -> dict[str, Any]:
        if not stack:
            return {}
        filename = self.session.sources.display_name(stack[0].code.co_filename)
        return {"filename": filename, "lineno": stack[0].lineno}

    @unseen
    def keep(self, group: str, name: str, value: Any) -> None:
        """Stores a dense tensor, or what JSON can hold, for `rec.bad_step`."""
        if isinstance(value, torch.Tensor):
            row = {"dtype": short_name(value.dtype), "shape": shape_text(value.shape)}
            flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
            flat.view(value.shape).copy_(value)
            data = flat.view(torch.uint8).numpy()
        else:
            row = {"dtype": "json"}
            data = np.frombuffer(json.dumps(value, default=np.ndarray.tolist).encode(), np.uint8)
        if not self.session.disk.spend(data.nbytes + FILE_BYTES):
            self.session.note_bound("dropped", "the bad step's batch was not kept in full")
            return
        self._kept += 1
        data.tofile(self.session.blob_path(blob := f"bad_step/{self._kept}"))
        self.session.append(KEPT, True, group=group, name=name, blob=blob, **row)

    def flush(self) -> None:
        self._write(self._thinning.rest())

    def close(self) -> None:
        if self._file is not None:
            descriptors.close(self._file)
            self._file = None

    def _write(self, rows: Rows) -> None:
        if not len(rows) or self._bytes < 0:
            return
        if self._thinning.full_steps > 10 and self.session.is_crowded(STEPS, self._bytes):
            self._thinning.full_steps = 10
            self.session.note_bound("info", "later steps are thinned more")
        if not self.session.disk.spend(rows.nbytes):
            self.session.note_bound("dropped", "later steps are checked, but not listed")
            return
        try:
            if self._file is None:
                path = self.session.entry.path / step_rows.FILE
                self._file = descriptors.open_aside(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            is_whole = os.write(self._file, rows.tobytes()) == rows.nbytes
        except OSError:
            is_whole = False
        self._bytes = self._bytes + rows.nbytes if is_whole else -1
        if not is_whole:
            self.session.note("dropped", "Later steps could not be written, but were checked.")
