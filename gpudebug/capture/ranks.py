"""Gives each rank of a job a file of its own, which leads to its recording even if it is killed."""

import hashlib
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpudebug.capture.session import Session
from gpudebug.store import archive, ranks
from gpudebug.store.tables.context import NOTES
from gpudebug.store.trace import Trace


@dataclass(frozen=True)
class Rank:
    """This process's place in a job. A process on its own is rank 0 of 1."""

    number: int = 0
    world_size: int = 1
    restart: int = 0
    job: str = ""  # the same on all ranks; it tells their files from those of an earlier job

    @classmethod
    def here(cls) -> "Rank":
        """From what torchrun and similar launchers put in the environment."""
        number, size, restart = map(_count, ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"))
        if "RANK" not in os.environ or number >= size or size < 2:
            return cls()
        marks = [os.environ.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "MASTER_PORT")]
        if _count("LOCAL_WORLD_SIZE") == size:
            # By default those two never change. The launcher's folder does, but differs by machine.
            marks.append(str(Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent))
        job = hashlib.sha256(repr((size, restart, marks)).encode()).hexdigest()[:16]
        return cls(number, size, restart, job)

    @property
    def meta(self) -> dict[str, Any]:
        if self.world_size == 1:
            return {}
        return {"rank": self.number, "world_size": self.world_size, "job": self.job}

    def file(self, path: Path) -> Path:
        return ranks.file_of(path, self.number, self.restart)

    def leave_address(self, session: Session, file: Path) -> None:
        """Until the recording is saved, `file` says where in the cache it is.

        A launcher kills the other ranks when one fails. A handler in Python could not save them:
        they are mostly waiting in a collective call.
        """
        if self.world_size == 1:
            return
        with session.guard("Starting this rank's file"):
            folder, host = str(session.entry.path), session.meta.get("host", "its machine")
            text = (
                "Its recording has not been saved: it was killed, or is still running. "
                f"On {host}, `gpudebug recover` or gpudebug.load({folder!r}) may still open it."
            )
            notes = {NOTES.name: NOTES.build([{"kind": "dropped", "text": text}])}
            archive.save(Trace({**session.meta, "unsaved_in": folder}, tables=notes), file)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Has a launcher's SIGTERM wait until the recording is saved. Ranks often fail together."""
        may_handle = threading.current_thread() is threading.main_thread()
        is_fatal = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if not (self.world_size > 1 and may_handle and is_fatal):
            yield
            return
        came = []
        signal.signal(signal.SIGTERM, lambda *_: came.append(True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if came:
                signal.raise_signal(signal.SIGTERM)


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isascii() and text.isdigit() else 0
