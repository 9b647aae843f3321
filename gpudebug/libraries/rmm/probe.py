"""Records the allocations that pass through each device's current RMM resource."""

import sys
from typing import Any

from gpudebug.analysis.memory.usage import usage
from gpudebug.capture._recorder import RmmTap
from gpudebug.capture.probe import Probe
from gpudebug.libraries.rmm import resources, taps
from gpudebug.store.trace import Trace


class RmmProbe(Probe):
    library = "rmm"

    def start(self) -> None:
        self._pool_ids: dict[tuple[int, int], int] = {}
        self._taps: list[RmmTap] = []
        self._watching = self.session.options.allocations
        if self._watching:
            self.session.meta["versions"]["rmm"] = sys.modules["rmm"].__version__
            taps.watch(self._listen)

    def stop(self, error: BaseException | None) -> None:
        if not self._watching:
            return
        for tap in self._taps:
            tap.listeners[:] = [entry for entry in tap.listeners if entry[2] is not self.session]
        if version := taps.unsafe_cuml():
            self.session.note(
                "unseen",
                f"RMM is not traced while cuML {version} is imported, because fitting a forest "
                "could deadlock. cuML 25.10 and later can be traced.",
            )
        for device in taps.unwatch(self._listen):
            self.session.note(
                "unseen",
                f"RMM on cuda:{device} was not traced after its resource was replaced; "
                "to be followed, call the setter as rmm.mr.set_current_device_resource.",
            )

    def finish(self, trace: Trace) -> None:
        # Dask imports RMM wherever it is installed, so an import alone does not mean it is in use.
        in_use = "cudf" in sys.modules or "rmm" in set(usage(trace).groups["allocator"])
        if self._watching and in_use and not taps.unsafe_cuml():
            self.session.note("unseen", "RMM buffers from before the recording are not counted.")

    def _listen(self, device: int, tap: RmmTap) -> None:
        if tap in self._taps:
            return
        self._taps.append(tap)
        stack = resources.stack(tap.upstream)
        # Adaptors come and go above the resource that does the allocating.
        source = next((r for r in stack if not type(r).__name__.endswith("Adaptor")), stack[-1])
        key = (device, id(source))
        if key not in self._pool_ids:
            self._pool_ids[key] = self._add_pool(device, source, stack)
        tap.listeners.append((self.session.recorder, self._pool_ids[key], self.session))

    def _add_pool(self, device: int, source: Any, stack: list[Any]) -> int:
        memory = resources.memory_kind(stack)
        limits = [r.get_allocation_limit() for r in stack if hasattr(r, "get_allocation_limit")]
        label = type(source).__name__
        same_device = sum(known == device for known, _ in self._pool_ids)
        pool_id = self.session.add_pool(
            device="host" if memory == "pinned" else f"cuda:{device}",
            allocator="rmm",
            memory=memory,
            pool=f"{label} {same_device + 1}" if same_device else label,
            limit_bytes=min(limits, default=None),
        )
        if hasattr(source, "pool_size"):
            self.session.recorder.record_reserved(pool_id, source.pool_size())
        return pool_id
