"""A stand-in for PyTorch's CUDA allocator and its history, behind the real torch.cuda functions.

It replaces only the `torch._C` entry points that a CPU build lacks. The `gpu` tests run the same
probe against the real ones.
"""

import itertools
import random
import sys
import time
from collections import Counter, deque

import torch
import torch._inductor  # the probe imports it, which fails once we pose as a CUDA build

SEGMENT_BYTES = 2 << 20
CAPACITY = 1 << 30


class Allocator:
    """Each block gets a segment of its own, which is cached once the block is freed."""

    def __init__(self, monkeypatch, devices=2):
        self.backend, self.enabled, self.skipped = "native", False, ()
        self.device, self.contexts = 0, set()  # the current one, and those that have a context
        self.rings = [deque() for _ in range(devices)]
        self.segments = {}  # by address: device, size, live block or None
        self.counts = [Counter() for _ in range(devices)]
        self._addresses = itertools.count(1 << 40, 1 << 34)
        self._random = random.Random(0)
        for name, function in {
            "_cuda_init": lambda: None,
            "_cuda_getDeviceCount": lambda: devices,
            "_cuda_getAllocatorBackend": lambda: self.backend,
            "_cuda_isHistoryEnabled": lambda: self.enabled,
            "_cuda_record_memory_history": self._record,
            "_cuda_memorySnapshot": self._snapshot,
            "_cuda_memoryStats": self._stats,
            "_cuda_getMemoryFraction": self._fraction,
            "_cuda_emptyCache": self.empty_cache,
            "_has_cuda": True,
        }.items():
            monkeypatch.setattr(torch._C, name, function, raising=False)
        for name in ("_exchange_device", "_maybe_exchange_device"):
            monkeypatch.setattr(torch.cuda, name, self._exchange_device)
        for name, value in {"_initialized": False, "_queued_calls": [], "_cudart": self}.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.cuda, "_lazy_seed_tracker", torch.cuda._LazySeedTracker())

    def allocate(self, nbytes, device=0):
        torch.cuda.init()
        self.contexts.add(device)
        size = -(-nbytes // SEGMENT_BYTES) * SEGMENT_BYTES
        cached = (at for at, state in self.segments.items() if state == (device, size, None))
        if (address := next(cached, None)) is None:
            address = next(self._addresses)
            self._log(device, "segment_alloc", size, addr=address)
        frames = self._frames()
        self.segments[address] = device, size, (nbytes, frames)
        self._log(device, "alloc", nbytes, addr=address, frames=frames)
        return address

    def free(self, address):
        device, size, (nbytes, _) = self.segments[address]
        self.segments[address] = device, size, None
        self._log(device, "free_requested", nbytes, addr=address)
        self._log(device, "free_completed", nbytes, addr=address)

    def fail(self, nbytes, device_free):
        self._log(0, "oom", nbytes, device_free=device_free, frames=self._frames())

    def cudaMemGetInfo(self, device):
        self.contexts.add(device)
        held = sum(size for where, size, _ in self.segments.values() if where == device)
        return CAPACITY - held, CAPACITY

    def empty_cache(self):
        for address, (device, size, block) in list(self.segments.items()):
            if block is None:
                del self.segments[address]
                self.contexts.add(self.device)
                self._log(device, "segment_free", size, addr=address)

    def _exchange_device(self, device):
        previous, self.device = self.device, device
        return previous

    def _fraction(self, device):
        self.device = device  # as in some versions
        return 1.0

    def _frames(self):
        frames, frame = [], sys._getframe(2)
        while frame and self.enabled and len(frames) < 3:
            code = frame.f_code
            frames.append(
                {"filename": code.co_filename, "line": frame.f_lineno, "name": code.co_name}
            )
            frame = frame.f_back
        return frames

    def _log(self, device, action, size, **more):
        if self.enabled and action not in self.skipped:
            entry = {"action": action, "size": size, "stream": 0, "frames": [], **more}
            self.rings[device].append((time.time_ns(), entry))
        self.counts[device].update({action: 1, f"{action}_bytes": size})

    def _record(self, enabled, context, stacks, max_entries, clear, compiled, marks, skipped):
        self.enabled, self.skipped = enabled is not None, skipped
        kept = self.enabled and not clear
        self.rings = [deque(ring if kept else (), max_entries) for ring in self.rings]

    def _snapshot(self, pool):
        shift_ns = self._random.randrange(1000)  # the clock is calibrated anew each time
        traces = [
            [entry | {"time_us": (time_ns + shift_ns) // 1000} for time_ns, entry in list(ring)]
            for ring in self.rings
        ]
        segments = []
        for address, (device, size, block) in list(self.segments.items()):
            state = "active_allocated" if block else "inactive"
            nbytes, frames = block or (0, [])
            blocks = [{"size": size, "requested_size": nbytes, "state": state, "frames": frames}]
            segments.append(
                {"device": device, "address": address, "total_size": size, "blocks": blocks}
            )
        for device in range(len(self.rings)):
            self._log(device, "snapshot", 0, addr=0)
        return {"segments": segments, "device_traces": traces}

    def _stats(self, device):
        counts = self.counts[device]
        reserved = {
            "current": counts["segment_alloc_bytes"] - counts["segment_free_bytes"],
            "allocated": counts["segment_alloc_bytes"],
            "freed": counts["segment_free_bytes"],
        }
        live = [
            (size, block[0])
            for at, size, block in list(self.segments.values())
            if at == device and block
        ]
        return {
            "allocated_bytes": {"all": {"current": sum(size for size, _ in live)}},
            "requested_bytes": {"all": {"current": sum(nbytes for _, nbytes in live)}},
            "active": {"all": {"allocated": counts["alloc"], "freed": counts["free_completed"]}},
            "reserved_bytes": {"all": reserved},
            "inactive_split_bytes": {"all": {"current": 0}},
            "num_ooms": counts["oom"],
        }
