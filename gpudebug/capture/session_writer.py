"""The side of a session that probes see: its folder, its clock and its notes."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

from gpudebug.analysis.memory.usage import KEYS
from gpudebug.capture import _recorder
from gpudebug.capture.disk_bound import DiskBound
from gpudebug.capture.interrupts import held_back
from gpudebug.capture.muting import muted
from gpudebug.capture.options import Options
from gpudebug.capture.reserve import Reserve
from gpudebug.capture.sources import Sources
from gpudebug.errors import StorageError
from gpudebug.log import get_logger
from gpudebug.store import cache, folder
from gpudebug.store.events import Action
from gpudebug.store.journal import Journal
from gpudebug.store.schema import Schema
from gpudebug.store.tables.context import NOTES
from gpudebug.store.trace import Trace
from gpudebug.version import VERSION

P = TypeVar("P")

active: list["SessionWriter"] = []  # outermost first


class SessionWriter:
    """What a probe writes its evidence through. `Session` adds starting and stopping to it."""

    reserve: Reserve

    def __init__(self, options: Options, **meta: Any) -> None:
        self.options = options
        self.meta: dict[str, Any] = {"origin": "capture", "status": "running", **meta}
        self.namespace: dict[str, Any] = {}  # the traced code's globals, while it runs
        # (pool id, its row), before a pool's first event.
        self.pool_listeners: list[Callable[[int, dict[str, Any]], None]] = []
        # (pool id, requested bytes, the allocator), in the thread whose allocation just failed.
        self.failure_listeners: list[Callable[[int, int, Any], None]] = []
        # Tells of a finding at once, where no widget shows it while the code runs.
        self.announce: Callable[[str], None] = lambda headline: None
        self.dropped_events = 0  # by probes; the recorder counts its own
        self.cuda_has_failed = False  # set by the probe that sees it; then none calls CUDA
        self._finished: Trace | None = None
        self._probes: list[Any] = []  # those that have started
        self._noted: set[str] = set()
        self._first_pools: dict[tuple[object, ...], int] = {}  # by the key of a group of pools

    @property
    def running(self) -> bool:
        return self in active

    def now_ns(self) -> int:
        return time.monotonic_ns() - self.recorder.origin_ns

    def append(self, schema: Schema, essential: bool = False, /, **row: Any) -> bool:
        """Adds a row, which is on disk when this returns True. Any thread may call it.

        An essential row is one of the few that an answer rests on. It may use the last of the room.
        """
        return self._journal.append(schema, row, essential)

    def is_crowded(self, schema: Schema, other_bytes: int = 0) -> bool:
        """Whether this table should from now on get only the rows that matter most."""
        return self.disk.is_crowded(self._journal.sizes[schema.name] + other_bytes)

    @property
    def full_tables(self) -> list[str]:
        return sorted(self._journal.full)

    def note(self, kind: str, text: str) -> None:
        """Tells the report's reader something, once. The kinds are listed at NOTES."""
        if text not in self._noted:
            self._noted.add(text)
            self.append(NOTES, kind=kind, text=text)

    def note_bound(self, kind: str, consequence: str) -> None:
        """Says, once, what was given up to stay within the bound on disk."""
        if consequence not in self._noted:
            self._noted.add(consequence)
            self.note(kind, f"To stay within {self.disk.description}, {consequence}.")

    def blob_path(self, name: str) -> Path:
        """Where to write what `trace.blob(name)` will read. Saving compresses `*.log` blobs.

        Ask `disk.spend` before writing.
        """
        return folder.blob_path(self.entry.path, name)

    def add_pool(self, pool_id: int | None = None, /, **row: Any) -> int:
        """`row` has columns of POOLS. Returns the pool id that `recorder.record` takes."""
        pool_id = _recorder.new_pool_id() if pool_id is None else pool_id
        self.update_pool(pool_id, **row)
        keys = [(by, *map(row.get, KEYS[by])) for by in ("pool", "space", "device")]
        self.recorder.group_pool(pool_id, *(self._first_pools.setdefault(k, pool_id) for k in keys))
        for listener in self.pool_listeners:
            with self.guard("Following a new pool"):
                listener(pool_id, row)
        return pool_id

    def record_failure(self, pool_id: int, nbytes: int, stream: int, allocator: Any) -> None:
        if _recorder.is_padding():  # it is tried again with the user's own size
            return
        self.recorder.record(Action.FAILURE, pool_id, 0, nbytes, nbytes, stream)
        for listener in self.failure_listeners:
            with self.guard("Examining a failed allocation"):
                listener(pool_id, nbytes, allocator)

    def update_pool(self, pool_id: int, **columns: Any) -> None:
        self.append(folder.POOL_UPDATES, pool_id=pool_id, **columns)

    def probe(self, kind: type[P]) -> P | None:
        return next((probe for probe in self._probes if isinstance(probe, kind)), None)

    def snapshot(self) -> Trace:
        """Everything recorded so far."""
        if self._finished:
            return self._finished
        with muted():
            return folder.read(self.entry, self._current_meta())

    def snapshot_apart(self) -> tuple[Trace, Trace]:
        """What the recorder wrote, and what was imported, each numbered on its own."""
        with muted():
            return folder.read_apart(self.entry, self._current_meta())

    def _current_meta(self) -> dict[str, Any]:
        self.sources.catch_up()
        return {"duration_ns": self.now_ns(), **self.meta}

    @contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """Runs our own code muted and uninterrupted, and turns its failure into a note."""
        with held_back(), muted():
            try:
                yield
            except MemoryError:  # no fault of ours: the code has taken all there is
                with suppress(MemoryError):
                    self.note("unseen", f"{what} was left out, for lack of memory.")
            except Exception as error:
                get_logger("CAPTURE").debug("%s failed", what, exc_info=True)
                self.note("fault", f"{what} failed: {type(error).__name__}: {error}")

    def _open_folder(
        self, filename: str, boundary: CodeType | None, typed: Mapping[str, tuple[str, str]]
    ) -> None:
        try:
            self.entry = cache.create_entry()
            self.recorder = _recorder.Recorder(os.fsencode(self.entry.path), boundary)
            self.disk = DiskBound(self.recorder, self.entry.path, self.options.max_disk_bytes)
            self._journal = Journal(self.entry.path, self.disk.admit_row)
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
