"""Counts the healthy operators on the host, and writes their rows."""

from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.codes import BEGUN, CHECKED, UNLOGGED
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.libraries.torch._operators import Rows
from gpudebug.libraries.torch.operator_runs import Place, Run
from gpudebug.store.tensor_rows import OPERATOR_PLACES, OPERATORS_FILE


class OperatorRows:
    """A later mode of the same recording, such as that of a rerun, lists no healthy operator."""

    def __init__(self, session: SessionWriter, log: TensorLog) -> None:
        self._session, self._log = session, log
        self._path = session.entry.path / OPERATORS_FILE
        self._file: Rows | None = None
        self._places = 0
        self._is_listed, self._until = False, 0

    def add(self, run: Run) -> None:
        counts = self._log.counts
        counts[UNLOGGED] = call_id = counts[UNLOGGED] - 1
        counts[BEGUN] = begun = counts[BEGUN] + 1
        counts[CHECKED] += bool(run.inputs or run.outputs)
        if begun > self._until:
            self._begin_stretch(begun - 1)
        if self._is_listed and self._file:
            place = self._add_place(run.place) if run.place.row is None else run.place.row
            self._file.write(call_id, run.step, run.time_ns, place, run.inputs, run.outputs)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _begin_stretch(self, ordinal: int) -> None:
        if not self._until and not self._path.exists():
            self._file = Rows(bytes(self._path), self._session.recorder)
        nbytes = self._file.nbytes() if self._file else 0
        self._is_listed, self._until = self._log.listing(ordinal, nbytes)

    def _add_place(self, place: Place) -> int:
        site = place.site
        row = {"filename": site.filename, "lineno": site.lineno, "module": site.module}
        self._session.append(OPERATOR_PLACES, op=place.op, **row)
        place.row, self._places = self._places, self._places + 1
        return place.row
