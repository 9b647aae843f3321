"""Starts and stops the watcher of roles, which nested recordings share."""

import sys
from typing import TYPE_CHECKING

import numpy as np

from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.roles.split import torch_spaces
from gpudebug.capture.probe import Probe
from gpudebug.libraries.torch import counters, cpu_tensors
from gpudebug.store.events import Action
from gpudebug.store.trace import Trace

if TYPE_CHECKING:
    from gpudebug.libraries.torch.roles.sightings import SightingLog
    from gpudebug.libraries.torch.roles.watcher import Watcher

_watcher: "Watcher | None" = None


class RoleProbe(Probe):
    """Notes where the models' and the optimizers' tensors lie, from the start to the end."""

    library = "torch"
    _log: "SightingLog | None" = None

    def prepare(self) -> None:
        if self.session.options.allocations and "torch" in sys.modules:
            import gpudebug.libraries.torch.roles.watcher  # noqa: F401

    def start(self) -> None:
        global _watcher
        if not self.session.options.allocations:
            return
        from gpudebug.libraries.torch.roles.sightings import SightingLog
        from gpudebug.libraries.torch.roles.watcher import Watcher

        if _watcher and not any(log.session.running for log in _watcher.logs):  # after a fork
            _watcher.remove()
            _watcher = None
        if _watcher is None:
            _watcher = Watcher()
            _watcher.install()
        self._log = SightingLog(self.session)
        self._calls_seen = cpu_tensors.calls_seen()
        _watcher.add_log(self._log)

    def flush(self) -> None:
        if not (_watcher and self._log):
            return
        seen = cpu_tensors.calls_seen()  # allocations and frees on the CPU
        if seen != self._calls_seen or counters.cuda_started() or not self._log.unwritten:
            _watcher.look_at_everything(self._log, has_allocated=seen[0] != self._calls_seen[0])

    def stop(self, error: BaseException | None) -> None:
        global _watcher
        if not (_watcher and self._log):
            return
        try:
            self.flush()
        finally:
            _watcher.logs.remove(self._log)
            if not _watcher.logs:
                _watcher.remove()
                _watcher = None

    def finish(self, trace: Trace) -> None:
        log, self._log = self._log, None
        if log and log.has_waiting:
            book = ledger(trace)
            failures = np.flatnonzero(book.action == Action.FAILURE)
            seqs = [
                *(space.peak_seq for space in torch_spaces(trace)),
                *failures[:1],
                *failures[-1:],
            ]
            log.write_around({int(book.time_ns[seq]) for seq in seqs if seq >= 0})
