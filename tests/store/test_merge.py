import numpy as np
import pandas as pd
import pytest

from gpudebug.analysis.memory import blocks, usage
from gpudebug.store.events import Action, Events
from gpudebug.store.merge import merge_traces
from gpudebug.store.schema import Schema
from gpudebug.store.tables.context import NOTES, SOURCES
from gpudebug.store.tables.memory import LANES, OLDER_BLOCKS, POOLS, RESERVED, STACKS
from gpudebug.store.trace import Trace

MARKS = Schema("marks", seq="int64", time_ns="int64", end_time_ns="Int64", worker="str")


def part(name, times, extra=None):
    """Alternately allocates and frees, on the innermost of two frames in `name`.py."""
    count = len(times)
    events = Events.from_arrays(
        time_ns=times,
        action=[Action.ALLOCATE, Action.FREE][: min(count, 2)] * (count // 2),
        address=np.full(count, 4096),
        nbytes=np.arange(count) // 2 + 1,
        stack_id=[1, -1] * (count // 2),
    )
    frame = {"filename": f"{name}.py", "user": True}
    rows = {
        POOLS: [{"device": "cuda:0", "allocator": name, "memory": "device"}],
        LANES: [{"pool_id": 0, "thread": count}],
        STACKS: [{"caller_id": -1, "lineno": 1, **frame}, {"caller_id": 0, "lineno": 2, **frame}],
        OLDER_BLOCKS: [{"lane_id": 0, "address": 8, "nbytes": 100, "stack_id": 0}],
        **(extra or {}),
    }
    tables = {schema.name: schema.build(table) for schema, table in rows.items()}
    return Trace({"title": name, "duration_ns": max(times, default=0)}, events, tables)


@pytest.mark.parametrize("seed", range(3))
def test_each_part_keeps_its_own_results(seed):
    random = np.random.default_rng(seed)
    names = [f"p{index}" for index in range(5)]
    parts = [
        part(name, sorted(random.integers(0, 50, 2 * random.integers(0, 20)).tolist()))
        for name in names
    ]
    offsets = random.integers(0, 30, len(parts))

    merged = merge_traces(parts, offsets, names)

    events = blocks.events_table(merged)
    assert events["time_ns"].is_monotonic_increasing
    columns = ["action", "nbytes", "thread", "filename", "lineno"]
    for name, own, offset in zip(names, parts, offsets, strict=True):
        mine, alone = events[events["worker"] == name], blocks.events_table(own)
        assert mine[columns].to_numpy().tolist() == alone[columns].to_numpy().tolist()
        assert mine["time_ns"].tolist() == (alone["time_ns"] + offset).tolist()
    expected = pd.concat([usage.by_line(own) for own in parts]).drop(columns="worker")
    assert usage.by_line(merged).drop(columns="worker").values.tolist() == expected.values.tolist()
    assert merged.events.read("stack_id", 7, 31).tolist() == (
        merged.events.read("stack_id")[7:31].tolist()
    )


def test_rows_stay_between_their_events_and_go_by_time_among_the_others():
    steps = [(0, 0), (1, 22), (1, 40), (2, 45)]
    reserved = [{"seq": seq, "time_ns": time_ns, "pool_id": 0} for seq, time_ns in steps]
    first, second = part("a", [5, 20, 30, 40, 42, 50]), part("b", [10, 40], {RESERVED: reserved})

    rows = merge_traces([first, second], [0, 0]).table(RESERVED)

    # Merged: a5 b10 a20 a30 a40 b40 a42 a50
    assert rows["seq"].tolist() == [0, 3, 5, 7]
    assert rows["pool_id"].tolist() == [1] * 4


def test_other_tables_are_shifted_labelled_and_not_repeated():
    def extra(text):
        return {
            MARKS: [{"seq": -1, "time_ns": 1, "end_time_ns": None}, {"seq": 0, "end_time_ns": 4}],
            NOTES: [{"kind": "info", "text": "Same."}],
            SOURCES: [{"filename": "In[1]", "text": text}],
        }

    client, worker = part("a", [], extra("client")), part("b", [1, 2], extra("worker"))
    client.blobs = {"saved": lambda: np.ones(2, np.uint8)}

    merged = merge_traces([client, worker], [0, 100], ["", "w1"])

    marks = merged.table(MARKS)
    assert marks["worker"].tolist() == ["", "", "w1", "w1"]
    assert marks["end_time_ns"].fillna(-1).tolist() == [-1, 4, -1, 104]
    assert marks["seq"].tolist() == [-1, 0, -1, 0]
    assert merged.table(NOTES)["text"].tolist() == ["Same."]
    assert merged.table(SOURCES)["text"].tolist() == ["client"]
    assert merged.meta == {"title": "a", "duration_ns": 102}
    assert merged.blob("saved").tolist() == [1, 1]
