"""Looks for memory that no probe follows, in the figures of the process and of its GPUs."""

import sys
from contextlib import suppress

import psutil
import pyarrow as pa

from gpudebug import libraries
from gpudebug.analysis.memory.untraced import RESIDENT_NOISE_BYTES
from gpudebug.capture.import_costs import ImportCosts
from gpudebug.capture.probe import Probe
from gpudebug.heap import cuda_driver, process, states
from gpudebug.libraries.library import Row
from gpudebug.store.tables.memory import PROCESS_GROWTH

# Module -> library. The report names these when they are loaded; nothing is decided by them.
UNTRACED = {
    "numba.cuda": "Numba's CUDA arrays",
    "pycuda": "PyCUDA",
    "tensorflow": "TensorFlow",
    "warp": "Warp",
}


class UnseenProbe(Probe):
    """Stores how far the process grew. Analysis takes the traced memory off that."""

    def start(self) -> None:
        self._imports: ImportCosts | None = None
        if not self.session.options.allocations:
            return
        self._contexts = cuda_driver.devices_with_context()
        self._gpus = _gpu_states(may_call_cuda=True)
        with suppress(OSError):  # no /proc
            self._mappings, self._water = process.mappings(), process.high_water()
            self._figures = process.figures()
            self._arrow = _arrow_bytes()
            self._most_resident = self._figures.resident
            self._imports = ImportCosts()

    def poll(self) -> None:
        if self._imports:
            with suppress(OSError):  # no file descriptor is left
                self._most_resident = max(self._most_resident, process.resident_bytes())

    def flush(self) -> None:
        if self.session.options.allocations:
            self._store(may_call_cuda=True)

    def stop(self, error: BaseException | None) -> None:
        if not self.session.options.allocations:
            return
        if self._imports:
            self._imports.close()
        self._store(may_call_cuda=error is None)
        traced = {library.name for library in libraries.LIBRARIES}
        untraced = [module for module in UNTRACED if module not in traced]
        if loaded := [UNTRACED[module] for module in untraced if module in sys.modules]:
            self.session.note("unseen", f"Not traced: {', '.join(loaded)}.")

    def _store(self, may_call_cuda: bool) -> None:
        gpus = _gpu_states(may_call_cuda and not self.session.cuda_has_failed)
        new_context = bool(cuda_driver.devices_with_context() - self._contexts)
        rows = [_gpu_growth(self._gpus.get(device), now) for device, now in gpus.items()]
        if self._imports:
            with suppress(OSError):
                rows.append(self._host_growth(self._imports.total) | {"new_context": new_context})
        for row in filter(None, rows):
            self.session.append(PROCESS_GROWTH, **row)

    def _host_growth(self, imported: process.Figures) -> Row:
        then, now, water = self._figures, process.figures(), process.high_water()
        reserved = now.reserved - then.reserved
        mapped = now.resident - then.resident - imported.resident
        mapped -= reserved - imported.reserved
        resident = mapped
        if mapped > RESIDENT_NOISE_BYTES:
            # Filling an older array makes it resident too. So count only new mappings, or what
            # is more than the allocators could explain even if none of theirs had been touched.
            new = process.resident_since(self._mappings) - imported.resident
            mapped = max(min(mapped, new - reserved + imported.reserved), mapped - then.reserved)
        arrow = max(now - then for now, then in zip(_arrow_bytes(), self._arrow, strict=True))
        passing = self._most_resident - max(then.resident, now.resident)
        if water.highest_bytes > self._water.highest_bytes:
            # Reading a mapped file raises the mark too, but with few page faults.
            above = water.highest_bytes - max(self._water.current_bytes, water.current_bytes)
            passing = max(passing, min(above, water.touched_bytes - self._water.touched_bytes))
        return {
            "device": "host",
            "allocated_bytes": now.allocated - then.allocated - imported.allocated,
            "mapped_bytes": mapped,
            "passing_bytes": passing,
            "filled_bytes": max(resident - mapped - arrow, 0),
            "arrow_bytes": arrow,
            "threads": psutil.Process().num_threads(),
            "counts_malloc": process.COUNTS_MALLOC,
        }


def _arrow_bytes() -> tuple[int, int]:
    """In use, and the most ever."""
    pool = pa.default_memory_pool()
    return pool.bytes_allocated(), pool.max_memory() or 0


def _gpu_states(may_call_cuda: bool) -> dict[str, Row]:
    """Of the GPUs that are already in use, so that asking creates no context."""
    used = cuda_driver.devices_with_context()
    if libraries.any_uses_gpu():
        pools = (pool for adapter in libraries.adapters() for pool in adapter.counters())
        used |= {pool.device for pool in pools if pool.reserved_bytes}
    if not used:
        return {}
    return {row["device"]: row for row in states.device_states(used, may_call_cuda)}


def _gpu_growth(then: Row | None, now: Row) -> Row:
    """Empty if there are no figures to compare."""
    row = {"device": now["device"], "new_context": then is None}
    own_then = 0 if then is None else then.get("process_bytes")
    if own_then is not None and now.get("process_bytes"):
        return row | {"mapped_bytes": now["process_bytes"] - own_then}
    if then and "free_bytes" in then and "free_bytes" in now:
        return row | {"mapped_bytes": then["free_bytes"] - now["free_bytes"], "all_processes": True}
    return {}
