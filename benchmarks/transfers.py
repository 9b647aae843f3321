"""What recording copies and waits adds to the smallest `get()`, and to a call that makes none."""

import statistics
import time
from collections.abc import Callable

import gpudebug
from benchmarks.harness import print_row
from gpudebug.capture import session
from gpudebug.libraries.cupy.transfers import CupyTransferProbe
from tests.support import cuda_on_host

CALLS, ROUNDS = 1000, 100  # in all, enough to fill the log and merge it


def microseconds(call: Callable[[], object]) -> float:
    start = time.thread_time()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.thread_time() - start) / CALLS


def main() -> None:
    where = "cuda_on_host" if cuda_on_host.install_unless_real() else "a GPU"
    import cupy

    x = cupy.zeros(1, "u1")
    for name, call, goal in [("get()", x.get, 1.1), ("x + x", lambda: x + x, None)]:
        call()
        plain, watched = [], []
        with gpudebug.record():
            probe = CupyTransferProbe(session.active[-1])
            for _ in range(ROUNDS):
                probe.stop(None)
                plain.append(microseconds(call))
                probe.start()
                watched.append(microseconds(call))
        ours, peer = statistics.fmean(watched), statistics.fmean(plain)
        print_row(f"{name} on {where}", ours, "without transfers", peer, "µs", at_most=goal)


if __name__ == "__main__":
    main()
