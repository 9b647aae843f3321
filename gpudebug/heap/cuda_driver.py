"""Asks the CUDA driver about its devices, but only if the user's code has already started it.

Nothing here loads the driver, initialises it or creates a context.
"""

import ctypes
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# CUpointer_attribute and CUmemPool_attribute.
DEVICE_ORDINAL, RANGE_SIZE, MEMPOOL_HANDLE = 9, 12, 17
RESERVED_MEM_CURRENT = 5


@dataclass(frozen=True)
class CudaDevice:
    uuid: str  # without NVML's "GPU-" or "MIG-"
    has_context: bool


def devices() -> list[CudaDevice] | None:
    """By CUDA ordinal, or None while CUDA is not in use. Not for background threads."""
    try:
        driver = _driver()
        get_uuid = driver.cuDeviceGetUuid_v2  # the first version names a MIG instance's parent
    except (OSError, AttributeError):
        return None
    count = ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)):
        return None
    found = []
    for ordinal in range(count.value):
        device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        identity = ctypes.create_string_buffer(16)
        if driver.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(identity, device):
            return None
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        found.append(CudaDevice(str(uuid.UUID(bytes=identity.raw)), bool(active.value)))
    return found


def devices_with_context() -> set[str]:
    return {f"cuda:{at}" for at, device in enumerate(devices() or []) if device.has_context}


def pointer_attribute(address: int, attribute: int) -> int | None:
    return _read(
        lambda value: _driver().cuPointerGetAttribute(value, attribute, ctypes.c_uint64(address))
    )


def pool_attribute(pool: int, attribute: int) -> int | None:
    """Of a stream-ordered pool, by its handle."""
    return _read(
        lambda value: _driver().cuMemPoolGetAttribute(ctypes.c_uint64(pool), attribute, value)
    )


def _read(ask: Callable[[Any], int]) -> int | None:
    value = ctypes.c_uint64()
    try:
        return None if ask(ctypes.byref(value)) else value.value
    except (OSError, AttributeError):
        return None


def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
