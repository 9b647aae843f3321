"""Whether export time is linear in the calls, and how many docstring examples replay exactly."""

import dataclasses
import tempfile
import time
from pathlib import Path

from benchmarks.harness import print_row
from gpudebug.replay.export import export_replay
from tests.support import docstrings
from tests.support.traced_calls import traced

LOOP = """
import numpy as np
x = np.ones(4)
for _ in range({rounds}):
    y = np.sin(x) * 2
    y[0] = 1
    x = y + x
"""


def microseconds_per_call(calls: int, path: Path) -> float:
    """Includes decoding the call log."""
    trace = traced(LOOP.format(rounds=calls // 4)).trace
    trace = dataclasses.replace(trace)  # without what was decoded already
    start = time.process_time()
    written = export_replay(trace, path)
    return (time.process_time() - start) / written.calls * 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path in (folder / "replay.py", folder / "replay.ipynb"):
            small, large = (microseconds_per_call(n, path) for n in (100_000, 1_000_000))
            what = f"Export of 1,000,000 calls as {path.suffix}"
            print_row(what, large, "100,000 calls", small, "µs a call", at_most=1.5)

        tally = docstrings.replay_examples(folder)
    exact, compared = len(tally.exact), len(tally.exact) + len(tally.wrong)
    print_row("Examples that replay bit for bit", exact, "of", compared, "examples", at_least=1)
    clean = exact - len(tally.with_snapshots)
    print_row("Of those, with no snapshot", clean, "of", exact, "examples", at_least=0.95)
    print(
        f"Not counted: {len(tally.uninitialised)} that show uninitialised memory, and "
        f"{len(tally.unusable)} that fail untraced or have no result to compare."
    )


if __name__ == "__main__":
    main()
