"""Ten million events from capture to report, beside memray on the same loop.

Each measurement runs in a fresh process, so that its peak memory is its own.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import print_row


def workload(events: int) -> None:
    """Arrays of 2 to 3.5 KB from two lines, each alive for 64 passes."""
    sources = [np.ones(256 + 64 * step) for step in range(4)]
    live = [None] * 128
    for step in range(events // 4):
        live[step & 63] = sources[step & 3] + sources[step & 3]
        live[64 + (step & 63)] = -sources[step & 3]


def memory_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(field)).split()[1]) * 1024


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return memory_bytes("VmRSS")


def measure_ours(events: int, folder: Path) -> dict[str, float]:
    from gpudebug import record
    from gpudebug.analysis.timeline.bands import Filters
    from gpudebug.analysis.timeline.chart import Chart
    from gpudebug.analysis.timeline.scopes import find_scope
    from gpudebug.views.picture import picture

    def report(rec):
        """What a notebook gets: the text, the timeline and its picture."""
        rec.report()
        picture(Chart(rec._trace, find_scope(rec._trace), Filters(), None))

    with record() as rec:
        workload(1000)
    report(rec)
    before = reset_peak()
    with record() as rec:
        started = time.perf_counter()
        workload(events)
        ended = time.perf_counter()
        capture_bytes = memory_bytes("VmHWM") - before
    report(rec)
    reported, report_bytes = time.perf_counter(), memory_bytes("VmHWM") - before
    assert rec.summary()[["allocations", "frees"]].sum().sum() >= events
    return {
        "capture_s": ended - started,
        "report_s": reported - ended,
        "capture_bytes": capture_bytes,
        "report_bytes": report_bytes,
        "file_bytes": rec.save(folder / "ours.gpudebug").stat().st_size,
        "dropped": rec._trace.meta["dropped_events"],
    }


def measure_memray(events: int, folder: Path) -> dict[str, float]:
    import memray
    from memray.reporters.table import TableReporter

    path = folder / "memray.bin"
    with memray.Tracker(path):
        workload(events)
        ended = time.perf_counter()
    reader = memray.FileReader(path, report_progress=False)
    TableReporter.from_snapshot(
        reader.get_high_watermark_allocation_records(merge_threads=True),
        memory_records=tuple(reader.get_memory_snapshots()),
        native_traces=False,
    )
    return {"report_s": time.perf_counter() - ended, "file_bytes": path.stat().st_size}


def in_fresh_process(tool: str, events: int) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.scale", tool, str(events)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    events = 10_000_000
    tenth, ours = in_fresh_process("ours", events // 10), in_fresh_process("ours", events)
    peer = in_fresh_process("memray", events)
    print(f"{events:,} events, {ours['dropped']} dropped")
    print_row("RSS added by capture", ours["capture_bytes"] / 1e6, "limit", 64, "MB", at_most=1)
    sizes = ours["file_bytes"] / 1e6, peer["file_bytes"] / 1e6
    print_row("Saved file", sizes[0], "memray", sizes[1], "MB", at_most=1)
    print_row("End to report", ours["report_s"], "memray", peer["report_s"], "s", at_most=0.5)
    print_row(
        "Report's memory per event", ours["report_bytes"] / events, "limit", 50, "B", at_most=1
    )
    for phase in ("capture_s", "report_s"):
        print_row(
            f"{phase[:-2].title()}, 10M events", ours[phase], "1M", tenth[phase], "s", at_most=11
        )


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            measure = {"ours": measure_ours, "memray": measure_memray}[sys.argv[1]]
            print(json.dumps(measure(int(sys.argv[2]), Path(scratch))))
