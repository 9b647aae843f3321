"""Reads the pools and the devices that the user has used, as rows of the diagnosis tables."""

import resource
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pandas as pd
import psutil

from gpudebug.heap import cuda_driver, inert, nvml
from gpudebug.libraries.cupy import free_lists, pools
from gpudebug.libraries.rmm import resources as rmm_resources

Row = dict[str, Any]
_PER_THREAD_STREAM = 2


def pool_states(buffers: pd.DataFrame, cupy_pools: list[Any], failed: Any = None) -> list[Row]:
    """The GPUs' `buffers` stand in for missing counters. `failed` is an allocator."""
    rows = [cupy_pool_state(pool, failed) for pool in pools.cupy_pools([*cupy_pools, failed])]
    rows = [row for row in rows if row["reserved_bytes"] or row["failed"]]
    rows += _async_pool(failed)
    rows += _torch_pools()
    counted_async = {row["device"] for row in rows if row.pop("is_async", False)}
    own = buffers[buffers["allocator"] == "cupy"]
    loose = own[~own["pooled"] & ~own["device"].isin(counted_async)]
    for (device, memory), nbytes in _totals(loose).items():
        rows.append(_state(device, "cupy", memory, nbytes, nbytes))
    return rows + list(_rmm_pools(buffers, rows, failed))


def cupy_pool_state(pool: pools.CupyPool, failed: Any = None) -> Row:
    row = _state(pool.device, "cupy", pool.memory, pool.used_bytes, pool.reserved_bytes)
    row["failed"] = failed is pool.pool or (
        failed is pool.owner and pool.device == _current_device()
    )
    row |= {"limit_bytes": pool.limit_bytes, "limited_bytes": pool.reserved_bytes}
    if not pool.reserved_bytes:
        return row
    blocks = free_lists.free_blocks(pool.pool)
    stream = sys.modules["cupy"].cuda.get_current_stream(pool.device_id).ptr

    def usable(block: free_lists.FreeBlock) -> bool:
        return block.stream == stream or (stream == _PER_THREAD_STREAM and block.stream < 0)

    others = [block for block in blocks if not usable(block)]
    row["other_stream_bytes"] = sum(block.nbytes for block in others)
    row["other_streams"] = len({block.stream for block in others})
    row["largest_free_bytes"] = max((block.nbytes for block in blocks if usable(block)), default=0)
    idle: Counter[tuple[int, int]] = Counter()
    for block in blocks:
        if block.nbytes < block.segment_bytes:
            idle[block.segment_address, block.segment_bytes] += block.nbytes
    for (address, nbytes), free in idle.most_common(1):
        row |= {"segment_address": address, "segment_bytes": nbytes, "segment_free_bytes": free}
    return row


def device_states(used: set[str]) -> list[Row]:
    """Of the GPUs in `used` and those on which this process has a context; of no other."""
    nvml.identify()
    gpus = {gpu.device: gpu for gpu in nvml.gpus()}
    wanted = (used - {"host"}) | devices_with_context()
    rows = []
    for device in sorted(wanted, key=lambda name: (len(name), name)):
        row: Row = {"device": device}
        if (gpu := gpus.get(device)) and (memory := nvml.memory(gpu)):
            own_bytes = nvml.process_bytes(gpu)
            listed = nvml.processes(gpu) or {}
            others = [] if own_bytes is None else [p for p in listed if p != psutil.Process().pid]
            row |= {
                "total_bytes": memory.total_bytes,
                "free_bytes": memory.free_bytes,
                "driver_bytes": memory.reserved_bytes,
                "process_bytes": own_bytes,
                "other_pids": ", ".join(map(str, others if len(listed) > 1 else [])),
            }
        elif device == _current_device():  # switching devices could create a context
            with suppress(RuntimeError):
                free, total = sys.modules["cupy"].cuda.runtime.memGetInfo()
                row |= {"total_bytes": total, "free_bytes": free}
        rows.append(row)
    return rows


def devices_with_context() -> set[str]:
    devices = enumerate(cuda_driver.devices() or [])
    return {f"cuda:{ordinal}" for ordinal, device in devices if device.has_context}


def host_states() -> tuple[Row, list[Row]]:
    """The host's row as a device, and one for each limit that the process runs under."""
    memory, own = psutil.virtual_memory(), psutil.Process().memory_info()
    device = {"device": "host", "total_bytes": memory.total, "free_bytes": memory.available}
    limits = [
        _state("host", "numpy", "host", 0, 0)
        | {"failed": True, "limit_bytes": limit, "limited_bytes": used}
        for kind, used in ((resource.RLIMIT_AS, own.vms), (resource.RLIMIT_DATA, own.data))
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return device, limits


def _state(device: str, allocator: str, memory: str, used: int, reserved: int) -> Row:
    space = {"device": device, "allocator": allocator, "memory": memory}
    return {**space, "used_bytes": used, "reserved_bytes": reserved, "counted": True}


def _totals(buffers: pd.DataFrame) -> dict[Any, int]:
    totals = buffers.groupby(["device", "memory"])["nbytes"].sum()
    return {key: int(nbytes) for key, nbytes in totals.items()}


def _current_device() -> str:
    if inert.loaded("cupy", "get_default_memory_pool"):
        with suppress(RuntimeError):  # no driver, or a sticky error
            return f"cuda:{sys.modules['cupy'].cuda.runtime.getDevice()}"
    return ""


def current_async_pool() -> Any:
    if not inert.loaded("cupy", "get_default_memory_pool"):
        return None
    cuda = sys.modules["cupy"].cuda
    pool = pools.pool_behind(cuda.get_allocator())
    return pool if inert.is_a(pool, cuda.MemoryAsyncPool) else None


def _async_pool(failed: Any) -> Iterator[Row]:
    if (pool := current_async_pool()) is not None:
        with suppress(RuntimeError):
            used, reserved, limit = pool.used_bytes(), pool.total_bytes(), pool.get_limit()
            row = _state(_current_device(), "cupy", "device", used, reserved)
            row |= {"failed": failed is pool, "is_async": True, "limited_bytes": reserved}
            yield row | {"limit_bytes": limit if 0 < limit < sys.maxsize else None}


def _torch_pools() -> Iterator[Row]:
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return
    for ordinal in range(cuda.device_count()):
        with suppress(RuntimeError, KeyError):  # a pluggable allocator keeps no statistics
            stats = cuda.memory_stats_as_nested_dict(ordinal)
            used, reserved, requested = (
                stats[f"{name}_bytes"]["all"]["current"]
                for name in ("allocated", "reserved", "requested")
            )
            if reserved or stats.get("num_ooms"):
                row = _state(f"cuda:{ordinal}", "torch", "device", used, reserved)
                yield row | {
                    "requested_bytes": requested or used,
                    **_torch_limit(ordinal, reserved),
                }


def _torch_limit(ordinal: int, reserved_bytes: int) -> Row:
    cuda = sys.modules["torch.cuda"]
    fraction = getattr(cuda, "get_per_process_memory_fraction", lambda _: 1)(ordinal)
    if fraction >= 1:
        return {}
    limit = int(fraction * cuda.get_device_properties(ordinal).total_memory)
    return {"limit_bytes": limit, "limited_bytes": reserved_bytes}


def _rmm_pools(buffers: pd.DataFrame, others: list[Row], failed: Any) -> Iterator[Row]:
    if not inert.loaded("rmm.mr", "get_per_device_resource"):
        return
    found = _totals(buffers[buffers["allocator"] == "rmm"])
    # Arrays of another library whose allocator is RMM, and whose own pool is therefore silent.
    if not any(row["allocator"] == "torch" for row in others):
        lodgers = buffers[(buffers["allocator"] == "torch") & (buffers["memory"] == "device")]
        found = dict(Counter(found) + Counter(_totals(lodgers)))
    devices = {device for device, _ in found} | {row["device"] for row in others}
    devices = devices | devices_with_context()
    for device in sorted(devices or {"cuda:0"}):
        ordinal = int(device.partition(":")[2])
        stack = rmm_resources.stack(sys.modules["rmm.mr"].get_per_device_resource(ordinal))
        failing = rmm_resources.stack(failed)
        has_failed = bool(failing) and (failing[-1] is stack[-1] or len(devices) < 2)
        stack = failing if has_failed and failing[-1] is not stack[-1] else stack
        memory = rmm_resources.memory_kind(stack)
        counted = rmm_resources.used_bytes(stack)
        used = max(counted or 0, found.pop((device, memory), 0))
        reserved = max(rmm_resources.reserved_bytes(stack) or 0, used)
        row = _state(device, "rmm", memory, used, reserved)
        if limit := rmm_resources.limit(stack):
            row |= {"limit_bytes": limit[0], "limited_bytes": limit[1]}
        if reserved or has_failed:
            yield row | {"failed": has_failed, "counted": counted is not None}
    for (device, memory), nbytes in found.items():
        yield _state(device, "rmm", memory, nbytes, nbytes)
