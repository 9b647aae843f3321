"""Decides which healthy operators get rows, and keeps the table of their places."""

from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.codes import BEGUN
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.libraries.torch._operators import Watch
from gpudebug.libraries.torch.operator_runs import Place
from gpudebug.libraries.torch.operator_words import OperatorWords
from gpudebug.store.tensor_rows import OPERATOR_PLACES, OPERATORS_FILE


class OperatorRows:
    """A later mode of the same recording, such as that of a rerun, lists no healthy operator."""

    def __init__(self, session: SessionWriter, log: TensorLog, watch: Watch) -> None:
        self.is_listed = self.may_select = False
        self.until = 0  # those hold for the calls before this one
        self._session, self._log, self._watch = session, log, watch
        self._has_file = False
        self._places = 0

    def begin_stretch(self) -> None:
        if not (self.until or (path := self._session.entry.path / OPERATORS_FILE).exists()):
            self._watch.open(bytes(path), self._session.recorder)
            self._has_file = True
        log = self._log
        is_listed, self.until = log.listing(log.counts[BEGUN], self._watch.listed_bytes())
        self.is_listed, self.may_select = is_listed and self._has_file, log.may_select

    def add(self, place: Place) -> None:
        site = place.site
        row = {"filename": site.filename, "lineno": site.lineno, "module": site.module}
        words = OperatorWords(self._session.sources, site, place.op, 0, "." in place.op)
        self._session.append(OPERATOR_PLACES, op=place.op, expression=words().own_expression, **row)
        place.row, self._places = self._places, self._places + 1
