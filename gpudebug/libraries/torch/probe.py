"""PyTorch's memory: CPU tensors by a hook, and the CUDA allocator by draining its history."""

import importlib
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from gpudebug import collector
from gpudebug.capture.importer import Importer
from gpudebug.capture.probe import Probe
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.formats.torch_history import overlap
from gpudebug.formats.torch_history.history import History, segments_by_device
from gpudebug.formats.torch_history.state import State
from gpudebug.libraries.torch import counters, cpu_tensors, history_switch
from gpudebug.libraries.torch.counters import Counters
from gpudebug.libraries.torch.history_switch import lock, switch
from gpudebug.store.filenames import is_user_file
from gpudebug.units import format_count

# A drain copies the whole ring, holding the GIL. Unless the ring is filling up, the next one waits
# this many times as long as the last one took.
REST_FACTOR = 20

_awaiting_cuda: list["TorchProbe"] = []
_callback_queued = False


class _Snapshot(NamedTuple):
    """A snapshot, by device. Other threads allocate meanwhile, so it lies between two counts."""

    before: list[Counters]
    entries: list[list[Any]]
    segments: dict[int, list[Any]]
    after: list[Counters]


class TorchProbe(Probe):
    """Copies new entries from PyTorch's ring of history into the recording before it overflows."""

    library = "torch"

    def __init__(self, session: SessionWriter) -> None:
        super().__init__(session)
        self._attached = False
        # What is kept of the last snapshot, by device.
        self._tails: list[overlap.Tail] = []
        self._before: list[Counters] = []
        self._after: list[Counters] = []
        self._ring_length = 0
        self._rest_until = 0.0
        self._importer = Importer(session)

    def start(self) -> None:
        global _callback_queued
        torch = sys.modules["torch"]
        if not self.session.options.allocations:
            return
        with self.session.guard("Hooking PyTorch's CPU allocator"):
            cpu_tensors.watch(self.session)
        if not torch.backends.cuda.is_built():
            return
        # A snapshot imports it. In the polling thread, that would race the user's own import of
        # torch._dynamo, which an optimizer makes, and fail it with a circular ImportError.
        importlib.import_module("torch._inductor")
        if torch.cuda.is_initialized():
            self.attach()
        else:  # turning the history on would initialise CUDA, which the traced code may never do
            _awaiting_cuda.append(self)
            if not _callback_queued:
                _callback_queued = True
                torch.cuda._lazy_call(_cuda_initialised)

    def attach(self) -> None:
        backend = sys.modules["torch"].cuda.get_allocator_backend()
        if backend == "pluggable" and "rmm.allocators.torch" in sys.modules:
            return  # its blocks are RMM's, and are counted there
        if backend != "native":
            self.session.note(
                "unseen",
                f"PyTorch's GPU memory is not traced: its {backend} allocator has no history.",
            )
            return
        self._history = History(self._describe_file, self.session.meta["started_ns"])
        with lock:
            switch.add(self)
            self._attached = True
            self._take_state(self._history.begin)

    def poll(self) -> None:
        with lock:
            waiting = self._waiting_entries()
            filling = 2 * waiting >= max(history_switch.RING_ENTRIES, self._ring_length)
            if filling or (waiting and time.monotonic() >= self._rest_until):
                self._drain()

    def flush(self) -> None:
        with lock:
            if self._waiting_entries():
                self._drain()

    def stop(self, error: BaseException | None) -> None:
        cpu_tensors.stop(self.session)
        if self in _awaiting_cuda:
            _awaiting_cuda.remove(self)
        with lock:
            if self._attached:
                try:
                    self.flush()
                finally:
                    self._attached = False
                    switch.remove(self)
        if lost := self._importer.lengths["dropped_events"]:
            self.session.note(
                "dropped",
                f"{format_count(lost, 'PyTorch allocation')} went unseen. What "
                "was live after each gap is right, but a peak inside one is missed.",
            )

    def before_switch(self) -> None:
        with self.session.guard("Draining PyTorch's history"):
            self.flush()

    def after_switch(self) -> None:
        with self.session.guard("Following PyTorch's history"):
            self._take_state(self._history.jump_to)

    def _describe_file(self, path: str) -> tuple[str, bool]:
        return self.session.sources.display_name(path), is_user_file(path)

    def _waiting_entries(self) -> int:
        if not self._attached:
            return 0
        pairs = zip(counters.read(), self._before, strict=False)
        added = (abs(now.history_entries - then.history_entries) for now, then in pairs)
        return max(added, default=0)

    def _take_state(self, use: Callable[[int, State], None]) -> None:
        """Goes on from what is live now, passing over the entries that led to it."""
        taken = _take_snapshot()
        for device in range(len(taken.entries)):
            use(device, State.after(taken.segments[device]))
        self._stage(taken)

    def _drain(self) -> None:
        started, taken = time.monotonic(), _take_snapshot()
        new: dict[int, list[Any]] = {}
        gaps: dict[int, State] = {}
        for device, (tail, entries) in enumerate(zip(self._tails, taken.entries, strict=True)):
            first = overlap.first_new(tail, entries)
            new[device] = entries[overlap.first_after(tail, entries) if first is None else first :]
            expected = taken.before[device].allocations - self._after[device].allocations
            lost = expected - sum(entry["action"] == "alloc" for entry in new[device])
            if first is None or lost > 0 or not tail:
                gaps[device] = State.before(taken.segments[device], new[device])
            if lost > 0:
                self._importer.lengths["dropped_events"] += lost
                whose = "PyTorch's history" if switch.ours else "Your own PyTorch history"
                self.session.note("dropped", f"{whose} overflowed before it could be read.")
        for device, entry in self._history.in_order(new):
            if device in gaps:
                self._history.advance(entry)
                self._history.jump_to(device, gaps.pop(device))
            self._history.add(device, entry)
        for device, state in gaps.items():
            self._history.jump_to(device, state)
        self._stage(taken)
        self._rest_until = time.monotonic() + REST_FACTOR * (time.monotonic() - started)

    def _stage(self, taken: _Snapshot) -> None:
        self._tails = [overlap.tail_of(entries) for entries in taken.entries]
        self._before, self._after = taken.before, taken.after
        self._ring_length = max(map(len, taken.entries), default=0)
        events, rows = self._history.take()
        if not len(events) and not any(rows.values()):
            return
        self._importer.add(events, rows)
        if self._importer.has_stopped:
            self.session.note_bound("dropped", "the rest of PyTorch's history was not stored")


def _cuda_initialised() -> None:
    global _callback_queued
    _callback_queued = False
    while _awaiting_cuda:
        probe = _awaiting_cuda.pop(0)
        with probe.session.guard("Starting TorchProbe"):
            probe.attach()


def _take_snapshot() -> _Snapshot:
    torch = sys.modules["torch"]
    before = counters.read()
    # So many new dicts would set off full collections, and free the user's cycles early.
    with collector.paused():
        snapshot = torch.cuda.memory._snapshot()
    after = counters.read()
    return _Snapshot(
        before, snapshot["device_traces"], segments_by_device(snapshot["segments"]), after
    )
