"""Starts and ends the check of CuPy's indices."""

from typing import TYPE_CHECKING

from gpudebug.capture.probe import Probe
from gpudebug.capture.probes.checks import ChecksProbe

if TYPE_CHECKING:
    from gpudebug.libraries.cupy.index_check import IndexCheck


class IndexProbe(Probe):
    library = "cupy"
    _check: "IndexCheck | None" = None

    def start(self) -> None:
        if checks := ChecksProbe.of(self.session):
            from gpudebug.libraries.cupy.index_check import IndexCheck

            self._check = IndexCheck(checks)
            checks.calls.add(self._check)

    def flush(self) -> None:
        if self._check:
            self._check.kernels.fetch()

    def stop(self, error: BaseException | None) -> None:
        check, self._check = self._check, None
        if check:
            check.kernels.close()
