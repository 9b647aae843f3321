"""Reading and analysing an RMM log, beside pandas: `python -m benchmarks.rmm_log [ROWS]`."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import gpudebug
from benchmarks.harness import best_seconds, print_row
from gpudebug import progress
from gpudebug.formats.rmm import _rows
from gpudebug.store.events import Action

LIVE_BLOCKS = 50_000


def write_log(path: Path, rows: int) -> None:
    """Four threads and three streams; blocks are freed in another order than they were made."""
    random = np.random.default_rng(0)
    lanes = [
        (b"%d," % (4100 + i % 4), b",%s\n" % [b"0", b"0x2", b"0x55d0c0de1230"][i % 3])
        for i in range(12)
    ]
    with path.open("wb") as file:
        file.write(b"Thread,Time,Action,Pointer,Size,Stream\n")
        for first in range(0, rows, 2 * LIVE_BLOCKS):
            sizes = (2 ** random.uniform(4, 24, LIVE_BLOCKS)).astype(np.int64)
            addresses = 0x7F00_0000_0000 + np.cumsum(sizes + 255 & ~255)
            order = np.append(np.arange(LIVE_BLOCKS), random.permutation(LIVE_BLOCKS))
            columns = [
                36_000_000_000 + 7 * (first + np.arange(len(order))),
                np.repeat([Action.ALLOCATE, Action.FREE], LIVE_BLOCKS),
                addresses[order],
                sizes[order],
                random.integers(len(lanes), size=len(order)),
            ]
            events = np.stack(columns, axis=1).astype(np.uint64)[: rows - first]
            file.write(_rows.format(events, lanes))


def with_gpudebug(path: Path) -> None:
    recording = gpudebug.load(path)
    recording.summary()
    recording.by_line()


def with_pandas(path: Path) -> None:
    """Only parsing: the quickest way found for each column."""
    table = pd.read_csv(path, dtype={"Stream": str})
    np.array([int(pointer, 16) for pointer in table["Pointer"].tolist()], np.uint64)
    pd.to_datetime("1970-01-01T" + table["Time"], format="ISO8601")


def main() -> None:
    rows = int(float(sys.argv[1])) if len(sys.argv) > 1 else 10_000_000
    progress.DELAY_S = float("inf")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log.csv"
        write_log(path, rows)
        ours, theirs = best_seconds(
            lambda: with_gpudebug(path), lambda: with_pandas(path), rounds=2
        )
    peer = "pandas.read_csv with pointers and times"
    print_row(f"Read and analyse {rows:,} RMM rows", ours, peer, theirs, "s", at_most=1 / 4)


if __name__ == "__main__":
    main()
