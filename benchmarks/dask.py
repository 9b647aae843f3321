"""What tracing costs a dask.array workload, and how merging 64 workers' recordings grows."""

import logging
import tempfile
import time
from pathlib import Path

import numpy as np

import gpudebug
from benchmarks.harness import best_seconds, print_row
from gpudebug.store import archive, cluster
from gpudebug.store.events import COLUMNS, Action, Events
from gpudebug.store.tables.memory import LANES, POOLS
from gpudebug.store.trace import Trace, map_file

WORKERS = 64


def tracing():
    import distributed
    from dask import array

    def workload(side, chunk):
        x = array.random.default_rng(0).random((side, side), chunks=chunk)
        return lambda: ((x + x.T - x.mean(axis=0)) ** 2).std().compute()

    def traced(compute, inside):
        with gpudebug.record(dask=client):
            start = time.perf_counter()
            compute()
            inside.append(time.perf_counter() - start)

    with distributed.Client(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.ERROR,
    ) as client:
        for name, compute in {
            "8 MB chunks": workload(16_000, 1000),
            "80 kB chunks": workload(2400, 100),
        }.items():
            inside = []
            bare, whole = best_seconds(compute, lambda c=compute, i=inside: traced(c, i), rounds=4)
            print_row(f"dask.array, {name}, traced", min(inside), "bare", bare, "s", at_most=1.1)
            print_row(
                "  with starting, collecting and merging", whole, "bare", bare, "s", at_most=1.1
            )


def client_trace(folder, events_each):
    """A client's recording to which every worker's has just arrived."""
    random, blobs, rows = np.random.default_rng(0), {}, []
    for number in range(WORKERS):
        events = Events.from_arrays(
            time_ns=np.cumsum(random.integers(1, 2000, events_each)),
            action=np.tile([Action.ALLOCATE, Action.FREE], events_each // 2),
            address=np.repeat(random.integers(1, 500, events_each // 2) << 12, 2),
            nbytes=np.repeat(random.integers(1, 64, events_each // 2) << 9, 2),
        )
        tables = {
            POOLS.name: POOLS.build(
                [{"device": "cuda:0", "allocator": "cupy", "memory": "device"}]
            ),
            LANES.name: LANES.build([{"pool_id": 0, "task": "sum"}]),
        }
        path = archive.save(Trace({}, events, tables), folder / f"{events_each}-{number}")
        blob = f"{cluster.BLOB_FOLDER}{number}"
        blobs[blob] = lambda path=path: map_file(path)
        rows.append({"worker": str(number), "blob": blob, "offset_ns": number, "state": "whole"})
    updates = {cluster.WORKER_UPDATES.name: cluster.WORKER_UPDATES.build(rows)}
    return Trace({}, tables=updates, blobs=blobs)


def merge_and_read(trace):
    events = cluster.merge(trace).events
    for name in COLUMNS:
        events.read(name)


def merging():
    sizes = (25_000, 200_000)
    with tempfile.TemporaryDirectory() as folder:
        traces = [client_trace(Path(folder), size) for size in sizes]
        seconds = best_seconds(*(lambda t=trace: merge_and_read(t) for trace in traces), rounds=3)
    few, many = (each / (size * WORKERS) * 1e9 for each, size in zip(seconds, sizes, strict=True))
    small, large = (f"{size * WORKERS / 1e6:g}M events" for size in sizes)
    print_row(f"merging {WORKERS} workers, {large}", many, small, few, "ns/event", at_most=1.25)


if __name__ == "__main__":
    merging()
    tracing()
