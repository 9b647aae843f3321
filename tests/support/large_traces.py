"""Seeded traces of any size, with many lines, lanes and workers."""

import numpy as np

from gpudebug.store.events import Action, Events
from gpudebug.store.tables.context import SOURCES
from gpudebug.store.tables.logs import LEVELS, LOGS
from gpudebug.store.tables.memory import LANES, POOLS, RESERVED, STACKS
from gpudebug.store.trace import Trace
from tests.support.traces import GPU

LINES = 20
STREAMS = [0, 2**64 - 1]
SPIKE_BYTES = 3 << 30


def random_trace(blocks, seed=0, workers=0, failures=0, logs=0, spike=False):
    """About two events a block. Some blocks stay, some are older, and any thread may free one.

    With `spike`, one block of SPIKE_BYTES from the last line is freed by the very next event.
    """
    rng = np.random.default_rng(seed)
    pools = max(workers, 1)
    born = np.cumsum(rng.exponential(1000, blocks) * np.where(rng.random(blocks) < 0.002, 300, 1))
    line = rng.integers(0, LINES - 1, blocks, np.int32)
    lifetime = rng.exponential(1, blocks) * np.where(line < 3, born[-1] / 6, 2000 * (1 + line))
    nbytes = 512 * rng.integers(1, 2 ** (1 + line % 11) + 1)
    lane = rng.integers(0, 4 * pools, blocks, np.int32)
    if spike:
        at = blocks * 2 // 3
        line[at], nbytes[at], lifetime[at] = LINES - 1, SPIKE_BYTES, 1e-3
    made, freed = np.arange(min(3, blocks // 2), blocks), np.flatnonzero(born + lifetime < born[-1])
    failed = rng.integers(0, blocks, failures)
    block = np.concatenate([made, freed, failed])
    when = np.concatenate([born[made], (born + lifetime)[freed], born[failed]])
    action = np.repeat(np.array(list(Action), np.uint8), [len(made), len(freed), failures])
    order = np.argsort(when, kind="stable")
    block, action, time_ns = block[order], action[order], when[order].astype(np.int64)
    other_thread = (action == Action.FREE) & (block % 3 == 0)

    events = Events.from_arrays(
        time_ns=time_ns,
        action=action,
        address=(block + 1) * 512,
        nbytes=nbytes[block],
        lane_id=lane[block] ^ other_thread,
        stack_id=line[block],
    )
    names = [f"worker-{index}" if workers else "" for index in range(pools)]
    lanes = [
        {
            "pool_id": pool,
            "stream": stream,
            "thread": thread,
            "task": f"task-{thread}" * bool(workers),
        }
        for pool in range(pools)
        for stream in STREAMS
        for thread in (1, 2)
    ]
    frames = [
        {
            "caller_id": -1,
            "filename": "In[1]",
            "lineno": n + 1,
            "function": "<module>",
            "user": True,
        }
        for n in range(LINES)
    ]
    source = "\n".join(f"x{n} = work({n})" for n in range(1, LINES + 1))
    reserved = [
        {"seq": seq, "time_ns": time_ns[seq], "pool_id": 0, "reserved_bytes": blocks * 600 * step}
        for step, seq in enumerate(range(0, len(events), len(events) // 4 + 1), 1)
    ]
    records = [
        {"time_ns": int(at), "level": LEVELS[n % 5], "submodule": "SIM", "message": "é" * 300}
        for n, at in enumerate(np.sort(rng.uniform(0, born[-1], logs)))
    ]
    tables = {
        POOLS.name: POOLS.build([{**GPU, "worker": name} for name in names]),
        LANES.name: LANES.build(lanes),
        STACKS.name: STACKS.build(frames),
        SOURCES.name: SOURCES.build([{"filename": "In[1]", "text": source}]),
        RESERVED.name: RESERVED.build(reserved),
        LOGS.name: LOGS.build(records),
    }
    return Trace({"status": "ok", "title": "In[1]", "filename": "In[1]"}, events, tables)
