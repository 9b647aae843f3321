"""Starts and stops the watcher of training."""

import sys
from typing import TYPE_CHECKING

from gpudebug.capture import session_writer
from gpudebug.capture.probe import Probe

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
        if any(s.options.training for s in session_writer.active[: _position(session)]):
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


def _position(session: session_writer.SessionWriter) -> int:
    return session_writer.active.index(session)
