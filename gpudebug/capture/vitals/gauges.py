"""Samples the GPUs, the pools, the process and the host, with no CUDA call.

It does not use psutil, which calls the builtin `open`: a test that has mocked that would get our
calls from the background.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from gpudebug import libraries
from gpudebug.capture.vitals import registry as vitals
from gpudebug.heap import nvml, process
from gpudebug.log import get_logger

INTERVAL_S = 0.5
MAX_INTERVAL_S = 10.0
CPU_SHARE = 0.005  # where a sample is dear (many GPUs, a pool of a million blocks), take fewer
SHORTEST_CPU_WINDOW_S = 0.05  # the kernel counts CPU time in ticks

Reading = tuple[str, str, object]  # name, attr, and the value or None


class Sampler:
    """Publishes its readings to the registry's listeners. Its owner supplies the thread."""

    def __init__(self) -> None:
        self._cpu_before = _cpu_clocks()
        self._due = 0.0
        self._cost_s = 0.0

    def sample_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.sample()

    def sample(self, hurried: bool = False) -> None:
        """A `hurried` one is extra, and leaves out throttling: NVML takes 10 ms a GPU over it."""
        began, cpu_began = time.monotonic(), time.thread_time()
        for gauge in (_gpus, _pools, self._memory, self._cpu, *([] if hurried else [_throttling])):
            _publish(gauge)
        vitals.notice_cuda(ask_driver=False)
        if hurried:
            return
        # The lesser of two, so that one slow sample, such as the first, changes nothing.
        previous_cost_s, self._cost_s = self._cost_s, time.thread_time() - cpu_began
        affordable_s = min(previous_cost_s, self._cost_s) / CPU_SHARE
        self._due = began + min(max(INTERVAL_S, affordable_s), MAX_INTERVAL_S)

    def _memory(self) -> Iterator[Reading]:
        yield "process", "rss_bytes", process.sizes_in(process.STATUS).get(b"VmRSS")
        host = process.sizes_in("/proc/meminfo")
        total, available = host.get(b"MemTotal"), host.get(b"MemAvailable")
        yield "host", "memory_used_bytes", total and available and total - available
        yield "host", "memory_total_bytes", total

    def _cpu(self) -> Iterator[Reading]:
        now = _cpu_clocks()
        wall, own, idle, total = (new - old for new, old in zip(now, self._cpu_before, strict=True))
        yield "process", "cpu_percent", round(100 * own / wall, 1) if wall > 0.005 else None
        if wall >= SHORTEST_CPU_WINDOW_S:
            self._cpu_before = now
            busy = round(max(0.0, 100 * (1 - idle / total)), 1) if total > 0 else None
            yield "host", "utilization_percent", busy


def _publish(gauge: Callable[[], Iterator[Reading]]) -> None:
    try:
        for name, attr, value in gauge():
            if value is not None:
                text, kind = vitals.describe(value, attr)
                vitals.publish(vitals.Vital(name, attr, text, kind, sampled=True))
    except (OSError, RuntimeError) as error:  # no /proc; an allocator with no counts
        get_logger("VITALS").debug("A reading is not available: %s", error)


def _cpu_clocks() -> tuple[float, float, float, float]:
    """Seconds: wall time, this process's CPU time, and the host's idle and total CPU time."""
    try:
        # user, nice, system, idle, iowait, irq, softirq, steal
        ticks = Path("/proc/stat").read_bytes().partition(b"\n")[0].split()[1:9]
        times = [int(count) / os.sysconf("SC_CLK_TCK") for count in ticks]
        idle, total = sum(times[3:5]), sum(times)
    except OSError:
        idle = total = 0.0
    return time.monotonic(), time.process_time(), idle, total


def _gpus() -> Iterator[Reading]:
    for gpu in nvml.gpus():
        memory, power = nvml.memory(gpu), nvml.power_w(gpu)
        yield gpu.device, "utilization_percent", nvml.utilization_percent(gpu)
        yield gpu.device, "memory_used_bytes", memory and memory.used_bytes
        yield gpu.device, "memory_total_bytes", memory and memory.total_bytes
        yield gpu.device, "temperature_c", nvml.temperature_c(gpu)
        yield gpu.device, "power_w", power and round(power, 1)


def _throttling() -> Iterator[Reading]:
    for gpu in nvml.gpus():
        if (reasons := nvml.throttle_reasons(gpu)) is not None:
            yield gpu.device, "throttle_reasons", ", ".join(reasons) or "none"


def _pools() -> Iterator[Reading]:
    used: Counter[str] = Counter()
    reserved: Counter[str] = Counter()
    for adapter in libraries.adapters():
        for pool in adapter.counters():
            used[pool.device] += pool.used_bytes
            reserved[pool.device] += pool.reserved_bytes
    for device in used:
        yield device, "pool_used_bytes", used[device]
        yield device, "pool_reserved_bytes", reserved[device]
