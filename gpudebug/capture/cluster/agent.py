"""A worker's side: an ordinary recording, and the requests that bring it back in pieces.

Requests and answers are plain dicts. A run is one process's recording, named by its folder.
"""

import asyncio
import json
import os
import socket
import time
from contextlib import suppress
from typing import Any

from gpudebug.capture import history
from gpudebug.capture.cluster.tasks import TaskTagger
from gpudebug.capture.muting import muted
from gpudebug.capture.options import Options
from gpudebug.capture.session import Session
from gpudebug.capture.vitals import registry
from gpudebug.store import archive, cache, folder
from gpudebug.store.cluster import with_tasks

PIECE_BYTES = 4 << 20
NEWS_INTERVAL_S = 1.0
MAX_VITALS_IN_NEWS = 200
ANSWER_WITHIN_S = 2.0  # packing takes longer than that on a big run; the client asks again
PATIENCE_S = 5.0  # how long a worker that is shutting down waits for the client's next request

_PACKED = "packed.zip"

# A process is recorded once, however many workers it has, and the client may be among them.
recorded_here: set[str] = set()

Message = dict[str, Any]


class Agent:
    """Records one worker's process, and answers the client's requests for the recording."""

    def __init__(self, worker: Any, token: str, topic: str, options: dict[str, Any]) -> None:
        self._worker, self._token, self._topic = worker, token, topic
        self._marker = f"{token}.json"
        self._session: Session | None = None
        self._own: Message | None = None
        self._entries: dict[str, cache.Entry] = {}
        self._packing: dict[str, asyncio.Future[Message]] = {}
        self._changed: dict[tuple[str, str], registry.Vital] = {}
        self._asked_at = 0.0
        if token not in recorded_here:
            self._start(Options(**options))

    async def handle(self, action: str, **arguments: Any) -> Message:
        self._asked_at = time.monotonic()
        actions: dict[str, Any] = {
            "clock": self._clock,
            "runs": self._runs,
            "pack": self._pack,
            "read": self._read,
            "drop": self._drop,
        }
        try:
            answer: Message = await actions[action](**arguments)
        except Exception as error:
            return {"failure": f"{type(error).__name__}: {error}"}
        return answer

    async def close(self) -> None:
        """Stops recording. A retired worker may lose its disk, so it first offers its run."""
        try:
            if self._own and self._worker.status.name == "closing":
                with suppress(OSError, TimeoutError):
                    await self._offer(self._own["run"])
        finally:
            self._stop()
            if self._own:
                recorded_here.discard(self._token)

    def _start(self, options: Options) -> None:
        session = Session(options, title=f"Dask worker {self._worker.name}", dask_worker=True)
        session.start({})
        own = {
            "run": session.entry.path.name,
            "name": str(self._worker.name),
            "address": self._worker.address,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "restarts": bool(self._worker.nanny),
        }
        try:
            (session.entry.path / self._marker).write_text(json.dumps(own))
            self._tagger = TaskTagger.attach(self._worker, session)
        except BaseException:
            session.stop()
            raise
        self._session, self._own = session, own
        self._entries[own["run"]] = session.entry
        recorded_here.add(self._token)
        registry.subscribe(self._hear)
        self._reporter = asyncio.create_task(self._report())

    def _stop(self) -> None:
        session, self._session = self._session, None
        if session:
            self._reporter.cancel()
            registry.unsubscribe(self._hear)
            self._tagger.detach(session)
            session.stop()
            history.forget(session.entry)

    def _hear(self, vital: registry.Vital) -> None:
        self._changed[vital.name, vital.attr] = vital

    async def _report(self) -> None:
        while True:
            keys = list(self._changed)[:MAX_VITALS_IN_NEWS]
            changed = [list(self._changed.pop(key))[:-1] for key in keys]
            for row in changed:
                row[:3] = (text[:200].encode(errors="replace").decode() for text in row[:3])  # type: ignore[index]
            self._worker.log_event(self._topic, self._news(vitals=changed))
            await asyncio.sleep(NEWS_INTERVAL_S)

    async def _offer(self, run: str) -> None:
        # This is a separate call, as the scheduler may have closed this worker's stream.
        call = self._worker.scheduler.log_event(topic=self._topic, msg=self._news(leaving=True))
        await asyncio.wait_for(call, PATIENCE_S)
        self._asked_at = time.monotonic()
        while run in self._entries and time.monotonic() - self._asked_at < PATIENCE_S:
            await asyncio.sleep(0.02)

    def _news(self, **content: Any) -> Message:
        return {"token": self._token, "own": self._own, **content}

    async def _clock(self) -> Message:
        return {"unix_ns": time.time_ns()}

    async def _runs(self) -> Message:
        """This worker's run, and those that others of this recording left on this host."""
        left = []
        for marker in cache.root().glob(f"*/{self._marker}"):
            with suppress(OSError, ValueError):  # it is being written, or removed
                run, entry = json.loads(marker.read_text()), cache.Entry(marker.parent)
                if run["host"] == socket.gethostname() and not entry.is_running():
                    self._entries.setdefault(run["run"], entry)
                    left.append(run)
        return {"own": self._own, "left": left}

    async def _pack(self, run: str) -> Message:
        if self._own and run == self._own["run"]:
            self._stop()
        if run not in self._packing:
            self._packing[run] = asyncio.ensure_future(asyncio.to_thread(_pack, self._entries[run]))
        done, _ = await asyncio.wait([self._packing[run]], timeout=ANSWER_WITHIN_S)
        return self._packing[run].result() if done else {"busy": True}

    async def _read(self, run: str, offset: int) -> Message:
        with (self._entries[run].path / _PACKED).open("rb") as file:
            return {"piece": os.pread(file.fileno(), PIECE_BYTES, offset)}

    async def _drop(self, run: str) -> Message:
        await asyncio.to_thread(self._entries[run].remove)
        del self._entries[run]
        return {}


def _pack(entry: cache.Entry) -> Message:
    with muted():
        trace = with_tasks(folder.read(entry))
        return {
            "nbytes": archive.save(trace, entry.path / _PACKED).stat().st_size,
            "started_ns": trace.meta["started_ns"],
            "killed": trace.meta["status"] == "unfinished",
        }
