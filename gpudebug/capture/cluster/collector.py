"""The client's side. All of it runs on the Dask client's event loop.

A worker that is silent for Dask's `distributed.comm.timeouts.connect` is reported as missing. A
worker's copy of its recording is deleted once it has been fetched.
"""

import asyncio
import secrets
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gpudebug.capture.cluster import agent, plugins
from gpudebug.capture.cluster.agent import Message
from gpudebug.capture.cluster.link import Link, NoAnswer
from gpudebug.capture.options import LEAST_DISK_BYTES
from gpudebug.capture.probes.vitals import SPACING
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.vitals import registry
from gpudebug.errors import UsageError
from gpudebug.store.cluster import BLOB_FOLDER, WORKER_UPDATES, WORKER_VITALS
from gpudebug.version import VERSION

TRANSFERS_AT_ONCE = 8
RESTART_WAIT_S = 15.0
RETRY_INTERVAL_S = 0.25
UNREGISTER_WAIT_S = 5.0

# The scheduler never drops a topic's last messages, so topics are reused.
_topics_in_use: set[str] = set()


@dataclass
class Run:
    """The recording of one worker process, and how far its transfer to the client has got."""

    about: Message  # as its agent describes it
    worker: str
    arrived: bool = False
    problem: str = "has gone, and no other worker on its host could send it"
    transfer: asyncio.Lock = field(default_factory=asyncio.Lock)
    unwritten: dict[tuple[str, str], registry.Vital] = field(default_factory=dict)
    write_due_ns: int = 0


class Collector:
    """Starts an agent on each worker, relays their vitals, and fetches their recordings."""

    def __init__(self, session: SessionWriter, client: Any) -> None:
        self._session, self._client = session, client
        self._token = f"gpudebug-{secrets.token_hex(8)}"
        self._link = Link(client, self._token)
        self._runs: dict[str, Run] = {}
        self._refusals: dict[str, str] = {}  # by worker name
        self._silent: set[str] = set()
        self._errands: set[asyncio.Task[None]] = set()
        self._transfers = asyncio.Semaphore(TRANSFERS_AT_ONCE)
        self._started = self._ended = False
        self._lent_bytes = 0
        topics = (f"gpudebug-{number}" for number in range(len(_topics_in_use) + 1))
        self._topic = next(topic for topic in topics if topic not in _topics_in_use)

    async def start(self) -> None:
        _topics_in_use.add(self._topic)
        agent.recorded_here.add(self._token)
        self._client.subscribe_topic(self._topic, self._hear)
        with suppress(TimeoutError):  # a worker that is stuck starts when it wakes
            share = self._lend_disk(len(await self._link.addresses()))
            options = {"max_disk_bytes": share, "into": list(self._session.options.into)}
            for plugin in (
                plugins.scheduler_plugin(self._token, self._client.id),
                plugins.worker_plugin(self._token, self._topic, VERSION, options),
            ):
                await self._register(plugin)
            addresses = await self._link.addresses()
            await asyncio.gather(*(self._visit(address, own=False) for address in addresses))
        self._started = True
        if self._refusals and not self._runs:
            raise UsageError(next(iter(self._refusals.values())))

    async def finish(self) -> None:
        """Collects every run, giving a worker that has just died the time to restart."""
        deadline = time.monotonic() + RESTART_WAIT_S
        self._silent.clear()
        while True:
            addresses = await self._link.addresses()
            awake = [address for address in addresses if address not in self._silent]
            await asyncio.gather(*(self._visit(address, own=True) for address in awake))
            while self._errands:
                await asyncio.wait(self._errands)
            awaited = any(
                not run.arrived
                and run.about["restarts"]
                and not (run.about["address"] in addresses and run.about["address"] in self._silent)
                for run in self._runs.values()
            )
            if not awaited or time.monotonic() > deadline:
                return
            await asyncio.sleep(RETRY_INTERVAL_S)

    async def unregister(self) -> None:
        for errand in list(self._errands):
            errand.cancel()
        self._client.unsubscribe_topic(self._topic)
        for remove in (
            self._client.unregister_worker_plugin,
            self._client.unregister_scheduler_plugin,
        ):
            # The scheduler forgets a plugin first, and then waits for workers that may be stuck.
            with suppress(TimeoutError, OSError, ValueError, KeyError):
                await asyncio.wait_for(
                    remove(self._token), min(UNREGISTER_WAIT_S, self._link.timeout_s)
                )

    def close(self, reason: str = "") -> None:
        """Any thread may call it. `reason` says why whatever is missing was not collected."""
        self._ended = True
        _topics_in_use.discard(self._topic)
        agent.recorded_here.discard(self._token)
        for run in list(self._runs.values()):
            if not run.arrived:
                self._update(run, state="lost")
                self._session.note(
                    "dropped",
                    f"The recording of worker {run.worker} is missing, apart from its vitals: "
                    f"{reason or 'the worker ' + run.problem}.",
                )

    def _lend_disk(self, workers: int) -> int:
        """Sets half of the bound aside for the workers, and returns the share of each."""
        if self._session.disk.spend(half := self._session.recorder.bound_bytes // 2):
            self._lent_bytes = half
        # Not a share of `half`: the workers' disks may have more to spare than this one.
        return max(self._session.options.max_disk_bytes // 2 // max(workers, 1), LEAST_DISK_BYTES)

    async def _register(self, plugin: Any) -> None:
        # A worker that dies meanwhile fails the broadcast, but the others have the plugin.
        with suppress(ConnectionError):
            await asyncio.wait_for(self._client.register_plugin(plugin), self._link.timeout_s)

    def _hear(self, event: tuple[float, Message]) -> None:
        news = event[1]
        if self._ended or news.get("token") != self._token:
            return
        with self._session.guard("Hearing from a Dask worker"):
            if "refusal" in news:
                self._refuse(news)
                return
            is_new, run = news["own"]["run"] not in self._runs, self._run(news["own"])
            address = run.about["address"]
            if news.get("leaving"):
                self._link.leaving.add(address)
                self._run_errand(self._visit(address, own=True))
            # A restarted worker may find the log of its earlier process.
            elif is_new and self._started:
                self._run_errand(self._visit(address, own=False))
            self._relay(run, news.get("vitals", ()))

    def _run_errand(self, errand: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)

    def _relay(self, run: Run, rows: Any) -> None:
        for row in rows:
            vital = registry.Vital(*row)._replace(worker=run.worker)
            registry.publish(vital)
            run.unwritten[vital.name, vital.attr] = vital
        now_ns = self._session.now_ns()
        if now_ns >= run.write_due_ns:
            run.write_due_ns = now_ns + int(now_ns * SPACING)
            for vital in run.unwritten.values():
                self._session.append(WORKER_VITALS, time_ns=now_ns, **vital._asdict())
            run.unwritten.clear()

    def _refuse(self, news: Message) -> None:
        remedy = f" Install gpudebug {VERSION} on every worker." if news["missing"] else ""
        text = f"Dask worker {news['name']} is not traced: {news['refusal'].rstrip('.')}.{remedy}"
        self._refusals[news["name"]] = text
        self._session.note("unseen", text)

    def _run(self, about: Message) -> Run:
        if about["run"] not in self._runs:
            lives = sum(run.about["name"] == about["name"] for run in self._runs.values())
            worker = f"{about['name']} (restart {lives})" if lives else about["name"]
            run = self._runs[about["run"]] = Run(about, worker)
            self._update(run, state="running", offset_ns=self._session.now_ns())
        return self._runs[about["run"]]

    def _update(self, run: Run, **columns: Any) -> None:
        place = {name: run.about[name] for name in ("address", "host", "pid")}
        self._session.append(WORKER_UPDATES, worker=run.worker, **place, **columns)

    async def _visit(self, address: str, own: bool) -> None:
        """Fetches the runs that dead workers left on that host, and with `own` the worker's."""
        try:
            answer = await self._link.ask(address, "runs")
            if "refusal" in answer:
                self._refuse(answer)
                return
            left = [self._run(about) for about in answer["left"]]
            if answer["own"]:
                run = self._run(answer["own"])
                left = [run, *left] if own else left
            else:
                self._session.note(
                    "info",
                    "Dask workers that share a process are recorded together, as that process.",
                )
            for run in left:
                async with run.transfer:
                    if not run.arrived:
                        await self._fetch(address, run)
        except (NoAnswer, OSError) as error:
            self._silent.add(address)
            for run in self._runs.values():
                if run.about["address"] == address:
                    known = isinstance(error, NoAnswer)
                    run.problem = str(error) if known else f"could not send it ({error})"

    async def _fetch(self, address: str, run: Run) -> None:
        ask, name = self._link.ask, run.about["run"]
        while "busy" in (packed := await ask(address, "pack", run=name)):
            pass
        repaid = min(packed["nbytes"], self._lent_bytes)
        if not self._session.disk.spend(packed["nbytes"] - repaid):
            raise NoAnswer(f"has more than fits within {self._session.disk.description}")
        self._lent_bytes -= repaid
        blob = f"{BLOB_FOLDER}{list(self._runs).index(name)}"
        skew_ns, error_ns = await self._link.clock_skew(address)
        async with self._transfers:
            with self._session.blob_path(blob).open("wb") as file:
                while file.tell() < packed["nbytes"]:
                    answer = await ask(address, "read", run=name, offset=file.tell())
                    if not file.write(answer["piece"]):
                        raise NoAnswer("sent only part of it")
        self._update(
            run,
            state="killed" if packed["killed"] else "whole",
            blob=blob,
            offset_ns=max(0, packed["started_ns"] + skew_ns - self._session.meta["started_ns"]),
            clock_error_ns=error_ns,
        )
        run.arrived = True
        await ask(address, "drop", run=name)
