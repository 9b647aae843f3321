"""Asks the CUDA driver about its devices, but only if the user's code has already started it.

Nothing here loads the driver, initialises it or creates a context.
"""

import ctypes
import os
import uuid
from dataclasses import dataclass


@dataclass(frozen=True)
class CudaDevice:
    uuid: str  # without NVML's "GPU-" or "MIG-"
    has_context: bool


def devices() -> list[CudaDevice] | None:
    """By CUDA ordinal, or None while CUDA is not in use. Not for background threads."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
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
