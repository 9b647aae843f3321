"""Starts and ends what the checks of `%%check_gpu` share."""

from typing import TYPE_CHECKING

from gpudebug.capture import session_writer
from gpudebug.capture.probe import Probe
from gpudebug.capture.probes.tensors import TensorProbe

if TYPE_CHECKING:
    from gpudebug.capture.checks.calls import Inspector
    from gpudebug.capture.checks.log import CheckLog
    from gpudebug.capture.checks.scratch import Scratch
    from gpudebug.capture.session_writer import SessionWriter


class ChecksProbe(Probe):
    """It starts before each library's `check_probes`, and stops after them."""

    log: "CheckLog"
    calls: "Inspector"  # the probe of calls starts it
    scratch: "Scratch"
    is_on = False

    @staticmethod
    def of(session: "SessionWriter") -> "ChecksProbe | None":
        """The session's, if it is to run the checks."""
        found = session.probe(ChecksProbe)
        return found if found and found.is_on else None

    def prepare(self) -> None:
        if self.session.options.check:
            import gpudebug.capture.checks.calls
            import gpudebug.capture.checks.scratch  # noqa: F401

    def start(self) -> None:
        session = self.session
        if not session.options.check:
            return
        if any(outer.options.check for outer in session_writer.active if outer is not session):
            session.note("unseen", "The checks' findings went to the enclosing recording.")
            return
        from gpudebug.capture.calls.device import Cuda
        from gpudebug.capture.checks.calls import Inspector
        from gpudebug.capture.checks.log import CheckLog
        from gpudebug.capture.checks.scratch import Scratch
        from gpudebug.capture.tensors.expected import Expected

        tensors = session.probe(TensorProbe)
        shared = tensors and tensors.log and tensors.log.expected
        self._expected = shared or Expected(session.options.ignore)
        self._tells_unmatched = not (shared or session.options.training)
        cuda = Cuda(session)
        self.log = CheckLog(session, self._expected)
        self.calls = Inspector(session, self.log, cuda)
        self.scratch = Scratch(self.log, cuda)
        self.is_on = True

    def stop(self, error: BaseException | None) -> None:
        if not self.is_on:
            return
        self.is_on = False
        if not self.calls.has_started:
            self.log.leave_out("CuPy's calls, which went to the enclosing recording")
        self.log.close()
        self.scratch.close()
        for choice in self._expected.unmatched if self._tells_unmatched else ():
            self.session.note("info", f"--ignore {choice} matched no finding.")
