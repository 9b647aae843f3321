"""The one place that reads the counters of PyTorch's CUDA allocator."""

import sys
from typing import NamedTuple


class Counters(NamedTuple):
    """One device's figures, which are cheap to read."""

    used_bytes: int
    reserved_bytes: int
    requested_bytes: int  # `used_bytes` before rounding
    split_bytes: int  # idle in segments that are partly in use
    failures: int
    allocations: int  # since CUDA was initialised
    history_entries: int  # about how many its history has been given since then


def cuda_started() -> bool:
    """Whether PyTorch has started CUDA. Its module may be halfway through its import."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def read() -> list[Counters]:
    """By device, once CUDA has started. A pluggable allocator raises RuntimeError.

    With the native allocator this makes no CUDA call.
    """
    # Not memory_stats(), which is empty until CUDA's initialisation has quite finished.
    core = sys.modules["torch"]._C
    found = []
    for device in range(core._cuda_getDeviceCount()):  # cached since CUDA was initialised
        stats = core._cuda_memoryStats(device)
        active, reserved = stats["active"]["all"], stats["reserved_bytes"]["all"]
        used_bytes = stats["allocated_bytes"]["all"]["current"]
        pages = (reserved["allocated"] + reserved["freed"]) >> 21
        found.append(
            Counters(
                used_bytes=used_bytes,
                reserved_bytes=reserved["current"],
                requested_bytes=stats["requested_bytes"]["all"]["current"] or used_bytes,
                split_bytes=stats["inactive_split_bytes"]["all"]["current"],
                failures=stats["num_ooms"],
                allocations=active["allocated"],
                history_entries=active["allocated"] + active["freed"] + stats["num_ooms"] + pages,
            )
        )
    return found
