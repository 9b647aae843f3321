"""CuPy's pools as rows of POOL_STATES."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pandas as pd

from gpudebug.libraries.cupy import free_lists, pools
from gpudebug.libraries.library import Row, bytes_by_space, pool_state

_PER_THREAD_STREAM = 2


def all_pools(buffers: pd.DataFrame, memory_pools: list[Any], failed: Any) -> list[Row]:
    """Memory from no pool has no counter, so its row adds up the `buffers` that were found."""
    rows = [of_pool(pool, failed) for pool in pools.cupy_pools([*memory_pools, failed])]
    rows = [row for row in rows if row["reserved_bytes"] or row["failed"]]
    async_rows = list(_async_pool(failed))
    own = buffers[buffers["allocator"] == "cupy"]
    loose = own[~own["pooled"] & ~own["device"].isin([row["device"] for row in async_rows])]
    unpooled = [
        pool_state(device, "cupy", memory, nbytes, nbytes)
        for (device, memory), nbytes in bytes_by_space(loose).items()
    ]
    return rows + async_rows + unpooled


def of_pool(pool: pools.CupyPool, failed: Any = None) -> Row:
    row = pool_state(pool.device, "cupy", pool.memory, pool.used_bytes, pool.reserved_bytes)
    row["failed"] = failed is pool.pool or (
        failed is pool.owner and pool.device == pools.current_device()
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
    row["split_bytes"] = idle.total()
    for (address, nbytes), free in idle.most_common(1):
        row |= {"segment_address": address, "segment_bytes": nbytes, "segment_free_bytes": free}
    return row


def _async_pool(failed: Any) -> Iterator[Row]:
    if (pool := pools.current_async_pool()) is not None:
        with suppress(RuntimeError):
            used, reserved, limit = pool.used_bytes(), pool.total_bytes(), pool.get_limit()
            row = pool_state(pools.current_device(), "cupy", "device", used, reserved)
            row |= {"failed": failed is pool, "limited_bytes": reserved}
            yield row | {"limit_bytes": limit if 0 < limit < sys.maxsize else None}
