"""JAX's arrays and counters, sampled when arrays come and go, and a few times a second."""

import threading
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from gpudebug.analysis.diagnosis import errors
from gpudebug.capture._recorder import is_muted
from gpudebug.capture.interrupts import uninterrupted
from gpudebug.capture.probe import Probe
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.libraries.jax import _turnover, arrays, devices
from gpudebug.libraries.jax.census import Census
from gpudebug.libraries.jax.devices import Counters, Space
from gpudebug.store.events import Action
from gpudebug.units import format_bytes

# Sampling may take FREE_S at a stretch, which is enough to see every array of a short cell, and
# beyond that TIME_SHARE of the time.
FREE_S = 0.1
TIME_SHARE = 0.03
LONGEST_REST_S = 2.0
MOST_STACKS = 10_000  # that are remembered
# The counter's peak is worth a note if it is this far above that of the arrays.
HIDDEN_SHARE, HIDDEN_BYTES = 0.1, 16 << 20

_running: list["JaxProbe"] = []


class JaxProbe(Probe):
    """Records the difference between two samples as frees and allocations."""

    library = "jax"

    def __init__(self, session: SessionWriter) -> None:
        super().__init__(session)
        self._lock = threading.RLock()
        self._census = Census()
        self._pool_ids: dict[Space, int] = {}
        self._stack_ids: dict[Any, int] = {}  # by traceback
        self._live: Counter[Space] = Counter()
        self._peaks: Counter[Space] = Counter()
        self._first_counters: dict[str, Counters] = {}
        self._credit_s, self._credited_at = FREE_S, time.monotonic()
        self._has_events = False

    def start(self) -> None:
        if not self.session.options.allocations:
            return
        for change in self._census.update(is_due=True):
            self._live[change.shard.space] += change.shard.nbytes
        self._peaks = self._live.copy()
        for space, nbytes in self._live.items():
            self._pool_id(space, nbytes)
        self._first_counters = {each.device: each for each in self._record_counters()}
        _running.append(self)
        _turnover.watch(arrays.array_type(), _sample_all)

    def poll(self) -> None:
        self.sample_if_affordable()

    def flush(self) -> None:
        if self in _running:
            with self._lock:
                self._sample(is_due=True)

    def stop(self, error: BaseException | None) -> None:
        if self not in _running:
            return
        _running.remove(self)
        if not _running:
            _turnover.unwatch()
        with self._lock:
            self._sample(is_due=True)
            counters = list(devices.counters())
            self._record_failure(error, counters)
            for each in counters:
                self._finish_pool(each)
        self._census, self._stack_ids = Census(), {}

    def sample_if_affordable(self) -> float:
        """Returns the seconds until the next one is."""
        if self._lock.acquire(blocking=False):
            try:
                now = time.monotonic()
                earned_s = TIME_SHARE * (now - self._credited_at)
                self._credit_s, self._credited_at = min(self._credit_s + earned_s, FREE_S), now
                if self._credit_s >= 0 and self in _running:
                    began = time.thread_time()
                    with self.session.guard("Sampling JAX's arrays"), suppress(RecursionError):
                        self._sample()
                    left_s = self._credit_s - (time.thread_time() - began)
                    self._credit_s = max(left_s, -TIME_SHARE * LONGEST_REST_S)
            finally:
                self._lock.release()
        return max(-self._credit_s / TIME_SHARE, 0)

    def _sample(self, is_due: bool = False) -> None:
        changes = self._census.update(is_due)
        self._record_counters()
        for is_new, (space, nbytes, key), made_at in changes:
            self._live[space] += nbytes if is_new else -nbytes
            self._peaks[space] = max(self._peaks[space], self._live[space])
            action = Action.ALLOCATE if is_new else Action.FREE
            stack_id = self._stack_id(made_at) if is_new else -1
            self._record(action, space, key, nbytes, stack_id)

    def _record(self, action: Action, space: Space, key: int, nbytes: int, stack_id: int) -> None:
        self.session.recorder.record_sampled(action, self._pool_id(space), key, nbytes, stack_id)
        if not self._has_events:
            self._has_events = True
            self.session.note(
                "unseen",
                "JAX's arrays are sampled: temporaries inside jit are not seen, and short-lived "
                "arrays may be missed.",
            )

    def _pool_id(self, space: Space, start_bytes: int = 0) -> int:
        if space not in self._pool_ids:
            names = dict(zip(("device", "allocator", "memory"), space, strict=True))
            add_pool = self.session.add_pool
            self._pool_ids[space] = add_pool(pool="default", start_bytes=start_bytes, **names)
        return self._pool_ids[space]

    def _stack_id(self, made_at: Any) -> int:
        if (stack_id := self._stack_ids.get(made_at)) is None:
            if len(self._stack_ids) >= MOST_STACKS:
                self._stack_ids.clear()
            stack_id = self.session.recorder.stack_id(*arrays.frames_of(made_at))
            self._stack_ids[made_at] = stack_id
        return stack_id

    def _record_counters(self) -> list[Counters]:
        counters = list(devices.counters())
        for each in counters:
            if each.pool_bytes:
                pool_id = self._pool_id((each.device, "jax", "device"))
                self.session.recorder.record_reserved(pool_id, each.pool_bytes)
        return counters

    def _finish_pool(self, now: Counters) -> None:
        space = (now.device, "jax", "device")
        if space not in self._pool_ids:
            return
        counts = {"counted_end_bytes": now.used_bytes, "limit_bytes": now.limit_bytes}
        self.session.update_pool(self._pool_ids[space], **counts)
        then = self._first_counters.get(now.device)
        if now.is_preallocated and not (then and then.pool_bytes):
            self.session.note(
                "info",
                f"JAX preallocated {format_bytes(now.reserved_bytes)} of {now.device}, which no "
                "other library can use. XLA_PYTHON_CLIENT_PREALLOCATE=false, set before JAX "
                "starts, turns that off.",
            )
        # The counter's peak belongs to this recording only if it has risen since the start.
        seen = self._peaks[space]
        is_higher = now.peak_bytes - seen > max(HIDDEN_SHARE * seen, HIDDEN_BYTES)
        if is_higher and now.peak_bytes > (then.peak_bytes if then else 0):
            self.session.note(
                "unseen",
                f"JAX's own counter peaked at {format_bytes(now.peak_bytes)} on {now.device}, and "
                f"its sampled arrays at {format_bytes(seen)}. The rest was inside jit, or between "
                "two samples.",
            )

    def _record_failure(self, error: BaseException | None, counters: list[Counters]) -> None:
        """JAX tells of a failed allocation only by its error."""
        if not (refusal := _refusal(error)):
            return
        described = self.session.sources.describe_error(refusal)
        if (nbytes := errors.requested_bytes(described)) is None:
            return
        entries: list[Any] = []
        entry = refusal.__traceback__
        while entry:
            entries.insert(0, entry)
            entry = entry.tb_next
        frames = [each.tb_frame.f_code for each in entries], [each.tb_lasti for each in entries]
        space = _failed_space(described["message"], counters)
        self._record(Action.FAILURE, space, 0, nbytes, self.session.recorder.stack_id(*frames))


def _refusal(error: BaseException | None) -> BaseException | None:
    """JAX's out-of-memory error, if it is `error` or `error` was raised from it."""
    seen: list[BaseException] = []
    while error and error not in seen:
        name, message = type(error).__name__, str(error.args[:1])
        if name in ("JaxRuntimeError", "XlaRuntimeError") and "out of memory" in message.lower():
            return error
        seen.append(error)
        error = error.__cause__
    return None


def _failed_space(message: str, counters: list[Counters]) -> Space:
    """The error seldom names a device, so this takes the fullest."""
    names = list(devices.accelerators())
    if not names or "Out of memory allocating" in message:  # the words of the CPU's backend
        return devices.HOST
    fullest = max(counters, key=lambda each: each.used_bytes, default=None)
    return fullest.device if fullest else names[0], "jax", "device"


@uninterrupted
def _sample_all() -> float:
    # Our own code may be halfway through a record; and a forked child has no recording.
    probes = [] if is_muted() else [each for each in _running if each.session.running]
    return min([probe.sample_if_affordable() for probe in probes], default=0.0)
