"""Samples the memory of the process on the host and on its GPUs, with the line that was running."""

import os
import threading
import time
from contextlib import suppress
from typing import Any

import numpy as np

from gpudebug.analysis.diagnosis import syntax
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.process_curves import process_curves
from gpudebug.analysis.memory.remainder import WARNING_BYTES
from gpudebug.capture import _watcher, import_costs
from gpudebug.capture.callees import package_of_name
from gpudebug.capture.poller import Poller
from gpudebug.capture.probe import Probe
from gpudebug.heap import nvml, process
from gpudebug.heap.residency import untouched_bytes
from gpudebug.store import descriptors, filenames, process_samples
from gpudebug.store.tables.memory import POOLS
from gpudebug.store.tables.process import LINE_CALLEES, PROCESS_SAMPLES, UNTOUCHED_BLOCKS
from gpudebug.store.trace import Trace

FILE_BYTES = 320 << 10  # some 1,800 samples
LEAST_FILE_BYTES = 8 << 10
FILE_SHARE = 1 / 128  # of the bound on disk
GPU_INTERVAL_S = 0.01
GPU_CPU_SHARE = 0.005
MAX_BLOCKS = 1000
LEAST_BLOCK_BYTES = 1 << 20
MAX_LINES = 20


class ProcessProbe(Probe):
    """It starts after the other probes and stops before them, so their own memory stays out."""

    def start(self) -> None:
        self._meters: dict[str, _watcher.Meter | None] = {}
        self._gpu_bytes: dict[str, int] = {}
        self._gpu_poller: Poller | None = None
        self._gpu_lock = threading.Lock()
        self._gpu_due_s = 0.0
        self._imports: import_costs.ImportSpans | None = None
        if not self.session.options.allocations:
            return
        # A worker's tasks run in other threads than the one that starts its recording.
        self._thread = (0, 0) if "dask_worker" in self.session.meta else _watcher.this_thread()
        if nvml.gpus():
            self._sample_gpus()
            self.session.pool_listeners.append(self._pool_found)
            self._gpu_poller = Poller(self._poll_gpus, GPU_INTERVAL_S)
            self._gpu_poller.start()
        with suppress(OSError):  # no /proc, or one without these figures
            if host := self._meter("host"):
                status = descriptors.open_aside(process.STATUS, os.O_RDONLY)
                host.follow_host(status, process.COUNTS_MALLOC)
                self._imports = import_costs.ImportSpans(host.set_importing)

    def poll(self) -> None:
        for meter in filter(None, list(self._meters.values())):
            for path in meter.user_files():
                self.session.sources.display_name(process_samples.decoded(path))

    def flush(self) -> None:
        if host := self._meters.get("host"):
            host.sample_host()
        if self._gpu_poller:
            self._sample_gpus(is_paused=True)
        self.poll()

    def stop(self, error: BaseException | None) -> None:
        try:
            if self._imports:
                self._imports.close()
            if self._gpu_poller:
                self._gpu_poller.stopping.set()
                self._gpu_poller.join()
            self.flush()
        finally:
            self._gpu_poller = None
            for meter in filter(None, self._meters.values()):
                meter.close()

    def finish(self, trace: Trace) -> None:
        if any(curve.rise_bytes >= WARNING_BYTES / 2 for curve in process_curves(trace)):
            self._store_untouched(trace)
            self._store_callees(trace)

    def _meter(self, device: str) -> _watcher.Meter | None:
        """None if the bound on disk leaves no room for it."""
        if device not in self._meters:
            self._meters[device], recorder = None, self.session.recorder
            nbytes = min(int(recorder.bound_bytes * FILE_SHARE), FILE_BYTES)
            if nbytes >= LEAST_FILE_BYTES and recorder.spend(nbytes, True):
                user, library = (
                    b"".join(os.fsencode(prefix) + b"\0" for prefix in prefixes)
                    for prefixes in filenames.prefixes()
                )
                with process_samples.path_for(self.session.entry.path, device).open("x+b") as file:
                    where = (self._thread, recorder.boundary, user, library)
                    meter = _watcher.Meter(file.fileno(), nbytes, recorder.origin_ns, *where)
                self._meters[device] = meter
        return self._meters[device]

    def _pool_found(self, pool_id: int, row: dict[str, Any]) -> None:
        """A context that the code has made is there by now, so growth can count from here."""
        if self._gpu_poller and row.get("device", "host") not in ("host", *self._gpu_bytes):
            self._sample_gpus()

    def _poll_gpus(self) -> None:
        if time.monotonic() >= self._gpu_due_s:
            began_s = time.thread_time()
            with self.session.guard("Sampling the GPUs' memory"):
                self._sample_gpus()
            self._gpu_due_s = time.monotonic() + (time.thread_time() - began_s) / GPU_CPU_SHARE

    def _sample_gpus(self, is_paused: bool = False) -> None:
        """While the code is paused for us, its line has caused nothing."""
        with self._gpu_lock:
            for gpu in nvml.gpus():
                began_ns = time.monotonic_ns()
                nbytes = nvml.process_bytes(gpu)
                if nbytes is None or (nbytes == self._gpu_bytes.get(gpu.device) and not is_paused):
                    continue
                self._gpu_bytes[gpu.device] = nbytes
                with suppress(OSError):  # the disk is full
                    if meter := self._meter(gpu.device):
                        meter.add(nbytes, time.monotonic_ns() - began_ns, not is_paused)

    def _store_untouched(self, trace: Trace) -> None:
        """What `np.zeros` has reserved is not resident, so it explains none of the growth."""
        book, pools = ledger(trace), trace.table(POOLS)
        is_local = ((pools["worker"] == "") & (pools["memory"] == "host")).to_numpy()
        seqs = np.flatnonzero((book.delta_bytes >= LEAST_BLOCK_BYTES) & (book.partner < 0))
        seqs = seqs[is_local[book.pool_of_lane[book.lane_id[seqs]]]]
        seqs = np.sort(seqs[np.argsort(book.delta_bytes[seqs])[-MAX_BLOCKS:]])
        for seq, address in zip(seqs, trace.events.take("address", seqs).tolist(), strict=True):
            nbytes = untouched_bytes(address, int(book.delta_bytes[seq]))
            if nbytes >= LEAST_BLOCK_BYTES / 2:
                self.session.append(UNTOUCHED_BLOCKS, time_ns=book.time_ns[seq], nbytes=nbytes)

    def _store_callees(self, trace: Trace) -> None:
        samples = trace.table(PROCESS_SAMPLES)
        samples = samples[(samples["worker"] == "") & (samples["filename"] != "")]
        for filename, lineno in samples[["filename", "lineno"]].value_counts().index[:MAX_LINES]:
            for name in syntax.called_names(trace, filename, range(lineno, lineno + 1)):
                if package := package_of_name(name[1], self.session.namespace):
                    row = {"filename": filename, "lineno": lineno, "callee": name[1]}
                    self.session.append(LINE_CALLEES, **row, package=package)
