"""What a stack of RMM memory resources can tell about itself."""

from collections.abc import Iterator
from typing import Any

from gpudebug.heap import cuda_driver, inert


def stack(resource: Any) -> list[Any]:
    """The resource and those upstream of it; empty for anything else."""
    found: list[Any] = []
    while inert.is_a(resource, _kinds("DeviceMemoryResource")):
        found.append(resource)
        if inert.is_a(resource, _kinds("UpstreamResourceAdaptor")):
            resource = resource.get_upstream()
        else:  # a recording puts a resource of its own on top
            resource = getattr(inert.attributes(resource).get("tap"), "upstream", None)
    return found


def memory_kind(resources: list[Any]) -> str:
    if inert.is_a(resources[-1], _kinds("PinnedHostMemoryResource")):
        return "pinned"
    names = ("Managed", "CudaAsyncManaged", "System", "SamHeadroom")
    managed = _kinds(*(f"{name}MemoryResource" for name in names))
    return "managed" if inert.is_a(resources[-1], managed) else "device"


def is_pool(resource: Any) -> bool:
    """Whether it may keep memory that it is given back."""
    pools = ("Pool", "Arena", "FixedSize", "Binning", "CudaAsync", "CudaAsyncView")
    return inert.is_a(resource, _kinds(*(f"{name}MemoryResource" for name in pools)))


def used_bytes(resources: list[Any]) -> int | None:
    """From a counting adaptor above the pool. Below it, one would count the pool's own size."""
    for resource in resources:
        if is_pool(resource):
            break
        if (nbytes := _counted_bytes(resource)) is not None:
            return nbytes
    return None


def reserved_bytes(resources: list[Any], addresses: list[int]) -> int | None:
    """What the stack's lowest pool holds; 0 with no pool, and None if nothing tells.

    Only PoolMemoryResource counts that itself. `addresses` are those of live buffers, of which
    some may be older than the pool.
    """
    pools = [at for at, resource in enumerate(resources) if is_pool(resource)]
    if not pools:
        return 0
    pool, *upstream = resources[pools[-1] :]
    if inert.is_a(pool, _kinds("PoolMemoryResource")):
        return int(pool.pool_size())
    for resource in upstream:
        if (nbytes := _counted_bytes(resource)) is not None:
            return nbytes
    if inert.is_a(pool, _kinds("ArenaMemoryResource")):  # one allocation, which holds all buffers
        return max(_attributes(addresses, cuda_driver.RANGE_SIZE), default=None)
    handle = None
    if inert.is_a(pool, _kinds("CudaAsyncViewMemoryResource")):
        handle = pool.pool_handle()
    elif inert.is_a(pool, _kinds("CudaAsyncMemoryResource")):
        handle = next(_attributes(addresses, cuda_driver.MEMPOOL_HANDLE), None)
    return cuda_driver.pool_attribute(handle, cuda_driver.RESERVED_MEM_CURRENT) if handle else None


def _attributes(addresses: list[int], attribute: int) -> Iterator[int]:
    return filter(None, (cuda_driver.pointer_attribute(at, attribute) for at in addresses))


def _counted_bytes(resource: Any) -> int | None:
    if inert.is_a(resource, _kinds("StatisticsResourceAdaptor")):
        return int(resource.allocation_counts.current_bytes)
    if inert.is_a(resource, _kinds("LimitingResourceAdaptor", "TrackingResourceAdaptor")):
        return int(resource.get_allocated_bytes())
    return None


def limit(resources: list[Any]) -> tuple[int, int] | None:
    """The limit that leaves the least room, and the bytes that count against it."""
    limits = [
        (int(resource.get_allocation_limit()), int(resource.get_allocated_bytes()))
        for resource in resources
        if inert.is_a(resource, _kinds("LimitingResourceAdaptor"))
    ]
    return min(limits, key=lambda pair: pair[0] - pair[1], default=None)


def _kinds(*names: str) -> tuple[Any, ...]:
    return inert.loaded("rmm.mr", *names)
