"""RMM in the running process."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from gpudebug.heap import cuda_driver, inert
from gpudebug.heap.graph import Graph
from gpudebug.heap.handle import Handle
from gpudebug.libraries.library import Adapter, Row, SearchResult, bytes_by_space, pool_state
from gpudebug.libraries.rmm import resources
from gpudebug.libraries.rmm.handles import rmm_handles
from gpudebug.libraries.rmm.probe import RmmProbe


class RmmAdapter(Adapter):
    memory_probe = RmmProbe

    def handles(self, graph: Graph) -> Iterable[Handle]:
        return rmm_handles(graph)

    def pool_states(self, found: SearchResult) -> Iterable[Row]:
        return _pools(found.buffers, found.pools, found.failed)

    def allocate_for_trial(self, nbytes: int) -> object:
        import rmm

        return rmm.DeviceBuffer(size=nbytes)


def _pools(buffers: pd.DataFrame, others: list[Row], failed: Any) -> Iterator[Row]:
    if not inert.loaded("rmm.mr", "get_per_device_resource"):
        return
    found = bytes_by_space(buffers[buffers["allocator"] == "rmm"])
    # Arrays of another library whose allocator is RMM, and whose own pool is therefore silent.
    if not any(row["allocator"] == "torch" for row in others):
        lodgers = buffers[(buffers["allocator"] == "torch") & (buffers["memory"] == "device")]
        found = dict(Counter(found) + Counter(bytes_by_space(lodgers)))
    devices = {device for device, _ in found} | {row["device"] for row in others}
    devices = devices | cuda_driver.devices_with_context()
    for device in sorted(devices or {"cuda:0"}):
        ordinal = int(device.partition(":")[2])
        stack = resources.stack(sys.modules["rmm.mr"].get_per_device_resource(ordinal))
        failing = resources.stack(failed)
        has_failed = bool(failing) and (failing[-1] is stack[-1] or len(devices) < 2)
        stack = failing if has_failed and failing[-1] is not stack[-1] else stack
        memory = resources.memory_kind(stack)
        counted = resources.used_bytes(stack)
        used = max(counted or 0, found.pop((device, memory), 0))
        pooled = buffers["pooled"] & (buffers["allocator"] == "rmm") & (buffers["device"] == device)
        held = resources.reserved_bytes(stack, buffers["address"][pooled].tolist())
        reserved = max(held or 0, used)
        row = pool_state(device, "rmm", memory, used, reserved) | {"size_unknown": held is None}
        if limit := resources.limit(stack):
            row |= {"limit_bytes": limit[0], "limited_bytes": limit[1]}
        if reserved or held is None or has_failed:
            yield row | {"failed": has_failed, "counted": counted is not None}
    for (device, memory), nbytes in found.items():
        yield pool_state(device, "rmm", memory, nbytes, nbytes)
