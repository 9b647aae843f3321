"""The functions at the top of the package."""

import os
import sys
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import pandas as pd

from gpudebug.capture import history, session, survivors
from gpudebug.capture.muting import muted
from gpudebug.capture.options import Options
from gpudebug.capture.session import Session
from gpudebug.errors import NotFoundError, UsageError
from gpudebug.formats import registry
from gpudebug.heap import releasing, search
from gpudebug.recording import PathLike, Recording
from gpudebug.store import cache, folder
from gpudebug.store.trace import Trace

if TYPE_CHECKING:
    from gpudebug.views.diff import Diff


class record:
    """Records the code in a `with` block, as `%%trace_alloc` does for a cell.

        with gpudebug.record() as rec:
            train()
        print(rec.report())

    The keywords are the magics' flags: `api=True` also records calls, `tensors=True` their
    tensors, `log_file=` writes an RMM log, and `dask=` adds a client's workers. With `save=`, the
    recording is saved there when the block ends, however it ends.
    """

    def __init__(self, *, save: PathLike | None = None, **options: Any) -> None:
        self._options = Options.from_keywords(options)
        self._save = None if save is None else Path(save).expanduser().absolute()
        self._running: list[Session] = []

    def __enter__(self) -> Recording:
        if self._save:
            check_destination(self._save)
        caller = sys._getframe(1)
        started = Session(self._options, cell_key=f"{caller.f_code.co_filename}:{caller.f_lineno}")
        recording = Recording(started)
        self._running.append(started)
        try:
            started.start(caller.f_globals, caller.f_code.co_filename)
            return recording
        except BaseException:  # an interrupt just after it started: no __exit__ will follow
            self._running.pop().stop()
            raise

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        started = self._running[-1]
        try:
            was_running = started.running
            started.stop(error)
        except KeyboardInterrupt:  # it may have come before `stop` could hold it back
            started.stop(error)
            raise
        finally:
            self._running.pop()
        if was_running and self._save:
            Recording(started).save(self._save)


def check_destination(path: Path) -> None:
    """Better to hear of a mistyped path before a long run than after it."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        problem = "it is a folder" if path.is_dir() else f"{path.parent} is not a writable folder"
        raise UsageError(f"Cannot save to {path}: {problem}.")


def last() -> Recording:
    """The latest recording of this process: the running one, if there is one."""
    source: Session | Trace | None = next(reversed(session.active), None)
    if (source := source or next(history.recent(), None)) is None:
        raise NotFoundError("Nothing has been recorded yet. Put %%trace_alloc on a cell first.")
    return Recording(source)


def recover() -> Recording:
    """The latest recording that a dead process left unfinished, whole up to its last event."""
    if (entry := next(cache.unfinished(), None)) is None:
        raise NotFoundError(f"There is no unfinished recording in {cache.root()}.")
    with muted():
        return Recording(folder.read(entry))


def load(path: PathLike) -> Recording:
    """Opens a saved recording, or another tool's file or folder. It executes nothing."""
    with muted():
        return Recording(registry.load(Path(path).expanduser()))


def holders() -> pd.DataFrame:
    """The live buffers of CuPy, NumPy, PyTorch and RMM, largest first, each with its holder."""
    with muted():
        return search.holders(traces=survivors.sources())


def release(*, dry_run: bool = False) -> releasing.Release:
    """Lets go of arrays that no variable of yours holds, and returns idle pool blocks."""
    with muted():
        return releasing.release(traces=survivors.sources(), dry_run=dry_run)


def diff(
    before: Recording | PathLike,
    after: Recording | PathLike,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> "Diff":
    """Which lines grew, and which tensors differ, between two recordings or files."""
    from gpudebug.views.diff import diff as diff_traces

    traces = [
        (side if isinstance(side, Recording) else load(side))._trace for side in (before, after)
    ]
    with muted():
        return diff_traces(*traces, rtol=rtol, atol=atol)
