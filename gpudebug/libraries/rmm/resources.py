"""What a stack of RMM memory resources can tell about itself."""

from typing import Any

from gpudebug.heap import inert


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
        if inert.is_a(resource, _kinds("StatisticsResourceAdaptor")):
            return int(resource.allocation_counts.current_bytes)
        if inert.is_a(resource, _kinds("LimitingResourceAdaptor", "TrackingResourceAdaptor")):
            return int(resource.get_allocated_bytes())
    return None


def reserved_bytes(resources: list[Any]) -> int | None:
    pools = [part for part in resources if inert.is_a(part, _kinds("PoolMemoryResource"))]
    return int(pools[-1].pool_size()) if pools else None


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
