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
ROUNDS = 4


def tracing():
    import distributed
    from dask import array

    def workload(side, chunk):
        x = array.random.default_rng(0).random((side, side), chunks=chunk)
        return lambda: ((x + x.T - x.mean(axis=0)) ** 2).std().compute()

    def cpu_seconds():
        return time.process_time() + sum(client.run(time.process_time).values())

    def timed(compute, times):
        cpu, start = cpu_seconds(), time.perf_counter()
        compute()
        times.append((time.perf_counter() - start, cpu_seconds() - cpu))

    with distributed.Client(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.ERROR,
    ) as client:
        for name, side, chunk in (("8 MB chunks", 10_000, 1000), ("80 kB chunks", 1200, 100)):
            compute, bare, traced, whole = workload(side, chunk), [], [], []
            for _ in range(ROUNDS):
                timed(compute, bare)
                start = time.perf_counter()
                with gpudebug.record(dask=client):
                    timed(compute, traced)
                whole.append(time.perf_counter() - start)
            (wall, cpu), (bare_wall, bare_cpu) = np.min(traced, axis=0), np.min(bare, axis=0)
            print_row(f"dask.array, {name}, traced", wall, "bare", bare_wall, "s", at_most=1.1)
            print_row("  CPU time of all processes", cpu, "bare", bare_cpu, "s", at_most=1.1)
            print_row("  with starting, collecting and merging", min(whole), "bare", bare_wall, "s")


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
    sizes = (20_000, 80_000)
    with tempfile.TemporaryDirectory() as folder:
        traces = [client_trace(Path(folder), size) for size in sizes]
        seconds = best_seconds(*(lambda t=trace: merge_and_read(t) for trace in traces), rounds=3)
    few, many = (each / (size * WORKERS) * 1e9 for each, size in zip(seconds, sizes, strict=True))
    small, large = (f"{size * WORKERS / 1e6:g}M events" for size in sizes)
    print_row(f"merging {WORKERS} workers, {large}", many, small, few, "ns/event", at_most=1.25)


if __name__ == "__main__":
    merging()
    tracing()
