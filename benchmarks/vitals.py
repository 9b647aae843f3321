"""What sampling costs a busy cell, and what vitals and logging cost while they are off."""

import os
import time
import timeit

import gpudebug
from benchmarks.harness import best_seconds, print_row
from gpudebug.capture.vitals.monitor import Monitor
from gpudebug.heap import nvml
from gpudebug.views.vitals import vitals_html

STEPS = 40_000_000
CALLS = 200_000


def busy_cell():
    """Pure Python, so whatever another thread does with the GIL is taken from it."""
    total = 0
    for step in range(STEPS):
        total += step & 7


def sampled_cell(shares, show):
    monitor = Monitor(sample=True)
    monitor.follow(show)
    process, thread = time.process_time(), time.thread_time()
    busy_cell()
    shares.append((time.process_time() - process, time.thread_time() - thread))
    monitor.stop()


def sampling():
    sampler, panel = [], []
    bare, sampled = best_seconds(busy_cell, lambda: sampled_cell(sampler, lambda board: None))
    gpus = len(nvml.gpus())
    print_row(f"busy cell, sampled ({gpus} GPUs)", sampled, "bare", bare, "s", at_most=1.01)
    sampled_cell(panel, vitals_html)
    # Wall time varies by more than 1% on most machines. CPU time within one run does not.
    for what, shares in (("sampler", sampler), ("sampler and sparklines", panel)):
        process, thread = map(sum, zip(*shares, strict=True))
        print_row(f"CPU time, cell with {what}", process, "cell alone", thread, "s", at_most=1.01)


def while_off():
    look_ups = "os.environ.get('GPUDEBUG_VITAL') or os.environ.get('TORCH_VITAL')"
    names = {"set_vital": gpudebug.set_vital, "os": os}
    timers = [timeit.Timer(code, globals=names) for code in ("set_vital('a', 'b', 1.0)", look_ups)]
    seconds = best_seconds(*(lambda timer=timer: timer.timeit(CALLS) for timer in timers))
    ours, peer = (each / CALLS * 1e9 for each in seconds)
    print_row("set_vital while off", ours, "its two look-ups", peer, "ns", at_most=1.25)


def main():
    if gpudebug.vitals_enabled():
        raise SystemExit("Unset GPUDEBUG_VITAL and TORCH_VITAL: this measures vitals while off.")
    while_off()
    sampling()


if __name__ == "__main__":
    main()
