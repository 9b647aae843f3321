"""Follows the memory of child processes, such as the workers of joblib."""

import time
from contextlib import suppress

from gpudebug.capture.probe import Probe
from gpudebug.heap import children
from gpudebug.store.tables.process import CHILD_PROCESSES

CPU_SHARE = 0.005
LEAST_BYTES = 8 << 20  # for a child to be listed, and for an older one to have grown
LEAST_CPU_S = 0.05  # for an older one to have worked; in a long recording, LEAST_CPU_SHARE of it
LEAST_CPU_SHARE = 0.05
REWRITE_SHARE = 0.1  # by which a size must change before it is written again


class ChildrenProbe(Probe):
    """A child that was there before and sat idle is none of this code's business."""

    def start(self) -> None:
        options = self.session.options
        self._is_on = options.allocations and not options.dask  # whose workers have recordings
        self._older: dict[int, children.Child] = {}
        self._rows: dict[int, tuple[str, int, int]] = {}  # as last written: name, peak and end
        self._due_s = 0.0
        if self._is_on:
            with suppress(OSError):  # no /proc
                self._older = {child.pid: child for child in children.descendants()}

    def poll(self) -> None:
        if time.monotonic() >= self._due_s:
            began_s = time.thread_time()
            self._look(REWRITE_SHARE)
            self._due_s = time.monotonic() + (time.thread_time() - began_s) / CPU_SHARE

    def flush(self) -> None:
        self._look(0)

    def stop(self, error: BaseException | None) -> None:
        self._look(0)

    def _look(self, tolerated_share: float) -> None:
        if not self._is_on or self.session.is_crowded(CHILD_PROCESSES):
            return
        with suppress(OSError):
            now = {
                c.pid: children.own_bytes(c.pid) for c in children.descendants() if self._is_in(c)
            }
            for pid, nbytes in (dict.fromkeys(self._rows, 0) | now).items():
                self._update(pid, nbytes, tolerated_share)

    def _is_in(self, child: children.Child) -> bool:
        if child.pid in self._rows or not (then := self._older.get(child.pid)):
            return child.resident_bytes >= LEAST_BYTES
        least_cpu_s = max(LEAST_CPU_S, LEAST_CPU_SHARE * self.session.now_ns() / 1e9)
        has_grown = child.resident_bytes - then.resident_bytes >= LEAST_BYTES
        return has_grown or child.cpu_s - then.cpu_s >= least_cpu_s

    def _update(self, pid: int, nbytes: int, tolerated_share: float) -> None:
        name, peak, end = self._rows.get(pid, ("", 0, 0))
        if max(peak, nbytes) < LEAST_BYTES or abs(nbytes - end) <= tolerated_share * end:
            return
        name, peak = name or children.name_of(pid), max(peak, nbytes)
        self._rows[pid] = (name, peak, nbytes)
        self.session.append(CHILD_PROCESSES, pid=pid, name=name, peak_bytes=peak, end_bytes=nbytes)
        if not nbytes:
            del self._rows[pid]
