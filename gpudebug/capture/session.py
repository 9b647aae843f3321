"""One recording in progress: its folder, its clock and its probes."""

import atexit
import importlib
import os
import sys
import threading
import time
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

import wrapt

from gpudebug.analysis.memory.usage import MEMORY_ANALYSES
from gpudebug.capture import _recorder, history, interrupts
from gpudebug.capture.muting import muted
from gpudebug.capture.options import Options
from gpudebug.capture.probe import PROBES, Probe
from gpudebug.capture.sources import Sources
from gpudebug.errors import StorageError, UsageError
from gpudebug.heap import nvml
from gpudebug.log import get_logger
from gpudebug.plugins import resolve_all
from gpudebug.store import cache, folder
from gpudebug.store.events import Action
from gpudebug.store.journal import Journal
from gpudebug.store.schema import Schema
from gpudebug.store.tables.context import NOTES
from gpudebug.store.trace import Trace
from gpudebug.version import VERSION

POLL_INTERVAL_S = 0.25
LOCK_RETRY_S = 0.05
P = TypeVar("P", bound=Probe)

active: list["Session"] = []  # outermost first
_awaited_libraries: set[str] = set()


class Session:
    def __init__(self, options: Options, **meta: Any) -> None:
        self.options = options
        self.meta: dict[str, Any] = {"origin": "capture", "status": "running", **meta}
        self.namespace: dict[str, Any] = {}  # the traced code's globals, while it runs
        # (pool id, its row), before a pool's first event.
        self.pool_listeners: list[Callable[[int, dict[str, Any]], None]] = []
        # (pool id, requested bytes, the allocator), in the thread whose allocation just failed.
        self.failure_listeners: list[Callable[[int, int, Any], None]] = []
        self._finished: Trace | None = None
        self._probes: list[Probe] = []
        self._waiting: list[Probe] = []
        self._noted: set[str] = set()
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._poller = threading.Thread(target=self._poll, name="gpudebug-poll", daemon=True)

    # For probes.

    def now_ns(self) -> int:
        return time.monotonic_ns() - self.recorder.origin_ns

    def append(self, schema: Schema, **row: Any) -> None:
        """Adds a row, which is on disk when this returns. Any thread may call it."""
        self._journal.append(schema, row)

    def note(self, kind: str, text: str) -> None:
        """Tells the report's reader something, once. The kinds are listed at NOTES."""
        if text not in self._noted:
            self._noted.add(text)
            self.append(NOTES, kind=kind, text=text)

    def blob_path(self, name: str) -> Path:
        """Where to write what `trace.blob(name)` will read. Saving compresses `*.log` blobs."""
        return folder.blob_path(self.entry.path, name)

    def add_pool(self, pool_id: int | None = None, /, **row: Any) -> int:
        """`row` has columns of POOLS. Returns the pool id that `recorder.record` takes."""
        pool_id = _recorder.new_pool_id() if pool_id is None else pool_id
        self.update_pool(pool_id, **row)
        for listener in self.pool_listeners:
            with self.guard("Following a new pool"):
                listener(pool_id, row)
        return pool_id

    def record_failure(self, pool_id: int, nbytes: int, stream: int, allocator: Any) -> None:
        self.recorder.record(Action.FAILURE, pool_id, 0, nbytes, nbytes, stream)
        for listener in self.failure_listeners:
            with self.guard("Examining a failed allocation"):
                listener(pool_id, nbytes, allocator)

    def update_pool(self, pool_id: int, **columns: Any) -> None:
        self.append(folder.POOL_UPDATES, pool_id=pool_id, **columns)

    def probe(self, kind: type[P]) -> P | None:
        return next((probe for probe in self._probes if isinstance(probe, kind)), None)

    def snapshot(self, *, merged: bool = True) -> Trace:
        """Everything recorded so far. Only without `merged` does an event keep its `seq`."""
        if self._finished and merged:
            return self._finished
        with muted():
            self.sources.catch_up()
            meta = {"duration_ns": self.now_ns(), **self.meta}
            return folder.read(self.entry, meta, merged=merged)

    @contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """Runs our own code muted, and turns its failure into a note."""
        try:
            with muted():
                yield
        except Exception as error:
            get_logger("CAPTURE").debug("%s failed", what, exc_info=True)
            self.note("fault", f"{what} failed: {type(error).__name__}: {error}")

    # For entry points.

    @property
    def running(self) -> bool:
        return self in active

    def start(
        self,
        namespace: dict[str, Any],
        filename: str = "",
        boundary: CodeType | None = None,
        typed: Mapping[str, tuple[str, str]] | None = None,
    ) -> None:
        """`filename` is the traced code's. Stacks leave out `boundary` and what called it.

        `typed` gives the name to show and the source for file names that are no files.
        """
        self.namespace = namespace
        probes = [kind(self) for kind in resolve_all(PROBES)]
        _load_ahead(self.options)
        try:
            with interrupts.held_back():
                self._open_folder(filename, boundary, typed or {})
                active.append(self)
                for probe in probes:
                    self._start_when_ready(probe)
                self.meta["ready_ns"] = self.now_ns()
                self._poller.start()
        except BaseException:
            if self.running:
                self.stop()
                history.forget(self.entry)
                self.entry.remove()
            raise

    def flush(self) -> None:
        if self.running:
            self._call_each(self._probes[::-1], "flush")

    def stop(self, error: BaseException | None = None) -> None:
        """Safe to call twice, and in a forked child, where it does nothing."""
        if not self.running:
            return
        with interrupts.held_back():
            try:
                self.meta["duration_ns"] = self.now_ns()
                self._stopping.set()
                with self.guard("Describing the error"):
                    self.meta.update(self._outcome(error))
                with self._lock:
                    self._call_each(self._probes[::-1], "stop", error)
            finally:
                self.recorder.close()
                active.remove(self)
                self._finish()

    def _open_folder(
        self, filename: str, boundary: CodeType | None, typed: Mapping[str, tuple[str, str]]
    ) -> None:
        try:
            self.entry = cache.create_entry()
            self._journal = Journal(self.entry.path)
            self.recorder = _recorder.Recorder(os.fsencode(self.entry.path), boundary)
            self.meta.update(
                started_ns=time.time_ns() - self.now_ns(),
                pid=os.getpid(),
                versions={"gpudebug": VERSION, "python": sys.version.split()[0]},
            )
            self.sources = Sources(self._journal, self.entry.path, self.recorder)
            for compiled_as, (name, text) in typed.items():
                self.sources.add(compiled_as, name, text)
            if filename:
                self.meta["filename"] = self.sources.display_name(filename)
                self.meta.setdefault("title", self.meta["filename"].rpartition("/")[2])
            folder.write_meta(self.entry.path, self.meta)
        except OSError as error:
            raise StorageError(
                f"Cannot start a recording in {cache.root()}: {error.strerror or error}. "
                "Make room there, or set GPUDEBUG_CACHE_DIR to a writable folder."
            ) from error

    def _start_when_ready(self, probe: Probe) -> None:
        if probe.library is None or probe.library in sys.modules:
            self._start_probe(probe)
            return
        self._waiting.append(probe)
        if probe.library not in _awaited_libraries:
            _awaited_libraries.add(probe.library)
            wrapt.register_post_import_hook(_library_imported, probe.library)

    def _start_probe(self, probe: Probe) -> None:
        # This may be any thread that imports a library, even one that `stop` is waiting for.
        while not self._lock.acquire(timeout=LOCK_RETRY_S):
            if self._stopping.is_set():
                return
        refusal = None
        try:
            if self._stopping.is_set():  # nothing would stop this probe
                return
            with self.guard(f"Starting {type(probe).__name__}"):
                self._probes.append(probe)
                try:
                    probe.start()
                except UsageError as error:
                    self._probes.remove(probe)
                    refusal = error
        finally:
            self._lock.release()
        if refusal:
            raise refusal

    def _call_each(self, probes: list[Probe], method: str, *arguments: Any) -> None:
        interrupt = None
        for probe in probes:
            try:
                with self.guard(f"{type(probe).__name__}.{method}"):
                    getattr(probe, method)(*arguments)
            except KeyboardInterrupt as error:  # the other probes must still restore their hooks
                interrupt = error
        if interrupt:
            raise interrupt

    def _poll(self) -> None:
        while not self._stopping.wait(POLL_INTERVAL_S):
            with self._lock:
                if not self._stopping.is_set():
                    self._call_each(self._probes, "poll")
                    with self.guard("Saving source lines"):
                        self.sources.catch_up()

    def _outcome(self, error: BaseException | None) -> dict[str, Any]:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return {"status": "ok"}
        # A kernel interrupts a cell that awaits by cancelling it.
        status = "interrupted" if isinstance(error, KeyboardInterrupt | CancelledError) else "error"
        return {"status": status, "error": self.sources.describe_error(error)}

    def _finish(self) -> None:
        captured = None
        try:
            if self._poller.ident and self._poller is not threading.current_thread():
                self._poller.join()
            with self.guard("Finishing the recording"):
                self._report_losses()
                captured = self.snapshot()
                self._call_each(self._probes, "finish", captured)
        finally:
            self._probes, self._waiting, self.namespace = [], [], {}
            self.pool_listeners, self.failure_listeners = [], []
            with self.guard("Closing the recording"):
                folder.finish(self.entry.path, self.meta)
            self._journal.close()
            self.entry.finish()
        with muted():
            self._finished = self.snapshot()
            if captured:
                self._finished.adopt(captured, MEMORY_ANALYSES)
        history.add(self.entry, self._finished)

    def _report_losses(self) -> None:
        self.meta["dropped_events"] = self.recorder.dropped
        if code := self.recorder.error or self._journal.error:
            # In the metadata, because a note would have to go to the same full disk.
            self.meta["write_error"] = os.strerror(code)


def _load_ahead(options: Options) -> None:
    """What probes load on first use, so that a timeline does not open with a wait for it."""
    needed = {
        "calls.tracer": options.api,
        "tensors.arrays": options.tensors,
        "tensors.log": options.tensors,
    }
    with muted(), suppress(Exception):  # the probe meets the same failure, and notes it
        for module in filter(needed.get, needed):
            importlib.import_module(f"{__package__}.{module}")
        nvml.gpus()


def _library_imported(module: Any) -> None:
    _awaited_libraries.discard(module.__name__)
    for session in list(active):
        for probe in [p for p in session._waiting if p.library == module.__name__]:
            with suppress(ValueError):  # the session has just finished
                session._waiting.remove(probe)
            session._start_probe(probe)


def _stop_all() -> None:
    for session in active[::-1]:
        session.stop()


def _forget_all() -> None:
    """A forked child must not write to its parent's recording."""
    for session in active:
        session._journal.abandon()
        session.recorder.close()
    active.clear()


os.register_at_fork(after_in_child=_forget_all)
atexit.register(_stop_all)
