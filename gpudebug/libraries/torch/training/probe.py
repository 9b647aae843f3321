"""Starts and stops the watcher of training."""

import sys
from typing import TYPE_CHECKING

from gpudebug.capture import session_writer
from gpudebug.capture.probe import Probe
from gpudebug.errors import NonFiniteError
from gpudebug.libraries.torch.tensor_probe import end_at_users_line

if TYPE_CHECKING:
    from gpudebug.libraries.torch.training.watcher import Watcher


class TrainingProbe(Probe):
    library = "torch"
    _watcher: "Watcher | None" = None

    def prepare(self) -> None:
        if self.session.options.training:
            self.session.meta["training"] = True
            if "torch" in sys.modules:
                import gpudebug.libraries.torch.training.watcher  # noqa: F401

    def start(self) -> None:
        session = self.session
        if not session.options.training:
            return
        outer = session_writer.active[: session_writer.active.index(session)]
        if any(each.options.training for each in outer):
            del session.meta["training"]
            session.note("unseen", "Training went to the enclosing recording, which watches it.")
            return
        from gpudebug.libraries.torch.training.watcher import Watcher

        self._watcher = Watcher(session)
        self._watcher.start()

    def flush(self) -> None:
        if self._watcher:
            self._watcher.flush()

    def stop(self, error: BaseException | None) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.stop(error)
            if isinstance(error, NonFiniteError):
                end_at_users_line(error)
