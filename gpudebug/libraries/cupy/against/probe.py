"""Starts the comparison with NumPy, if it was asked for."""

from typing import TYPE_CHECKING

from gpudebug.capture.probe import Probe
from gpudebug.capture.probes.checks import ChecksProbe

if TYPE_CHECKING:
    from gpudebug.libraries.cupy.against.check import AgainstNumpy


class AgainstNumpyProbe(Probe):
    library = "cupy"
    _check: "AgainstNumpy | None" = None

    def start(self) -> None:
        if self.session.options.against_numpy and (checks := ChecksProbe.of(self.session)):
            from gpudebug.libraries.cupy.against.check import AgainstNumpy

            self._check = AgainstNumpy(checks)
            checks.calls.add(self._check)

    def stop(self, error: BaseException | None) -> None:
        if self._check:
            self._check.close()
            self._check = None
