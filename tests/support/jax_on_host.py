"""Makes JAX's CPU devices pass for GPUs with XLA's pool, which has counters where the CPU has none.

The arrays are real. The counters have the names and meanings of `Device.memory_stats()`.
"""

import contextlib
import os
from unittest import mock

import jax

from gpudebug.libraries.jax import devices
from tests.support import fake_nvml

MIB = 1 << 20
CONTEXT_BYTES = 8 * MIB


class Pool:
    """That of the first device. It is taken at the first allocation, whole or as needed."""

    def __init__(self, limit_bytes, preallocates):
        self.limit_bytes, self.preallocates = limit_bytes, preallocates
        self.temporary_bytes = self.peak_bytes = self.pool_bytes = 0

    def stats(self):
        first = jax.devices()[0]
        own = (array for array in jax.live_arrays() if array.sharding.device_set == {first})
        used = sum(array.nbytes for array in own) + self.temporary_bytes
        self.peak_bytes = max(self.peak_bytes, used)
        self.pool_bytes = (
            self.limit_bytes if self.preallocates and self.peak_bytes else self.peak_bytes
        )
        return {
            "bytes_in_use": used,
            "peak_bytes_in_use": self.peak_bytes,
            "bytes_limit": self.limit_bytes,
            "pool_bytes": self.pool_bytes,
            "largest_free_block_bytes": -1,
        }

    def process_bytes(self):
        return CONTEXT_BYTES + self.stats()["pool_bytes"]

    @staticmethod
    def refuse(size):
        raise jax.errors.JaxRuntimeError(
            f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {size}."
        )


@contextlib.contextmanager
def installed(total_bytes=400 * MIB, preallocates=True):
    pool = Pool(total_bytes * 3 // 4, preallocates)
    card = fake_nvml.Card(
        total=total_bytes,
        used=pool.process_bytes,
        processes=lambda: {os.getpid(): pool.process_bytes()},
    )
    setting = {} if preallocates else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with (
        fake_nvml.installed(card),
        mock.patch.dict(os.environ, setting),
        mock.patch.object(devices, "name_of", lambda device: f"cuda:{device.id}"),
        mock.patch.object(jax.Device, "memory_stats", lambda d: None if d.id else pool.stats()),
    ):
        yield pool
