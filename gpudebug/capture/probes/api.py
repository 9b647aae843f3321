"""Traces the calls that the user's code makes to NumPy, SciPy and CuPy."""

from typing import TYPE_CHECKING

from gpudebug.capture import session
from gpudebug.capture.probe import Probe

if TYPE_CHECKING:
    from gpudebug.capture.api.tracer import Tracer


class ApiProbe(Probe):
    _tracer: "Tracer | None" = None

    def start(self) -> None:
        if not self.session.options.api:
            return
        if any(outer.options.api for outer in session.active if outer is not self.session):
            self.session.note("unseen", "Calls went to the enclosing recording, which traces them.")
            return
        from gpudebug.capture.api.tracer import Tracer

        observers = (getattr(probe, "observer", None) for probe in self.session._probes)
        self._tracer = Tracer(self.session, next(filter(None, observers), None))
        self._tracer.start()

    def stop(self, error: BaseException | None) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer.stop(error)
