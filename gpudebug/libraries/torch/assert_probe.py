"""Starts and ends the checks that come before PyTorch's device-side asserts."""

import sys
import threading
from typing import TYPE_CHECKING

from gpudebug.capture.probe import Probe
from gpudebug.capture.probes.checks import ChecksProbe
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.errors import DeviceAssertError
from gpudebug.libraries.torch.tensor_probe import end_at_users_line, leave
from gpudebug.store.tables.checks import ASSERTS_CHECKED

if TYPE_CHECKING:
    from gpudebug.libraries.torch.assert_mode import AssertMode


class AssertProbe(Probe):
    library = "torch"

    def __init__(self, session: SessionWriter) -> None:
        super().__init__(session)
        self._thread = threading.get_ident()  # a dispatch mode belongs to one thread
        self._mode: AssertMode | None = None

    def prepare(self) -> None:
        if self.session.options.check and "torch" in sys.modules:
            import gpudebug.libraries.torch.assert_mode  # noqa: F401

    def start(self) -> None:
        if not (checks := ChecksProbe.of(self.session)):
            return
        if threading.get_ident() != self._thread:
            return checks.log.leave_out("PyTorch, which another thread imported")
        from gpudebug.libraries.torch.assert_mode import AssertMode

        self._mode = AssertMode(checks)
        self._mode.__enter__()
        checks.calls.add(self._mode)

    def stop(self, error: BaseException | None) -> None:
        mode, self._mode = self._mode, None
        if mode is None or not (checks := ChecksProbe.of(self.session)):
            return
        mode.is_on = False
        if threading.get_ident() == self._thread:
            leave(mode)
        if ASSERTS_CHECKED in self.session.meta and "torch._inductor.compile_fx" in sys.modules:
            checks.log.leave_out("indices inside torch.compile's kernels")
        if isinstance(error, DeviceAssertError):
            end_at_users_line(error)
