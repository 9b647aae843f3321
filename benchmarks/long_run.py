"""A recording that folds, with 200 million events, beside the longest one that does not.

Each runs in a fresh process with the default bound on the disk.
"""

import json
import subprocess
import sys
import time

from benchmarks.harness import print_row
from benchmarks.scale import memory_bytes, reset_peak, workload

UNFOLDED_EVENTS = 20_000_000
FOLDED_EVENTS = 200_000_000
STRETCH_EVENTS = 100_000


def measure(events: int) -> dict[str, float]:
    from gpudebug import record
    from gpudebug.capture.session import active

    with record() as rec:
        workload(1000)
    rec.report()
    before = reset_peak()
    stretches, disk_bytes = [], 0
    with record() as rec:
        for _ in range(events // STRETCH_EVENTS):
            started = time.perf_counter()
            workload(STRETCH_EVENTS)
            stretches.append(time.perf_counter() - started)
            disk_bytes = max(disk_bytes, active[-1].recorder.used_bytes)
        ended = time.perf_counter()
    rec.report()
    report_s = time.perf_counter() - ended
    assert rec.summary()[["allocations", "frees"]].sum().sum() >= events
    assert ("folded" in set(rec.findings["kind"])) == (events == FOLDED_EVENTS)
    return {
        "event_ns": sum(stretches) / events * 1e9,
        "pause_s": max(stretches) - min(stretches),
        "disk_mb": disk_bytes / 1e6,
        "report_s": report_s,
        "memory_mb": (memory_bytes("VmHWM") - before) / 1e6,
    }


def in_fresh_process(events: int) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.long_run", str(events)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    unfolded, folded = in_fresh_process(UNFOLDED_EVENTS), in_fresh_process(FOLDED_EVENTS)
    for what, key, unit in [
        ("Time per event", "event_ns", "ns"),
        ("Longest pause", "pause_s", "s"),
        ("Most on disk", "disk_mb", "MB"),
        ("End to report", "report_s", "s"),
        ("Memory added", "memory_mb", "MB"),
    ]:
        print_row(what, folded[key], "unfolded", unfolded[key], unit)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(measure(int(sys.argv[1]))))
