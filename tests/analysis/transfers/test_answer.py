"""When transfers draw a warning, a note or nothing."""

import pytest

from gpudebug.errors import FormatError
from gpudebug.recording import Recording
from gpudebug.store import ranks
from gpudebug.store.merge import merge_traces
from gpudebug.store.tables.transfers import TRANSFERS
from tests.support.findings import alarms, kinds, only
from tests.support.transfer_traces import transfer_trace

LOOP = "for i in range(n):\n    "
MIB = 1 << 20


def recording(source, *series):
    return Recording(transfer_trace(source, *series))


@pytest.mark.parametrize(
    ("source", "stack", "kind", "nbytes", "advice"),
    [
        (LOOP + "if x[0] < 1: break", [2], "to_host", 1, "choose on the GPU with `cupy.where`"),
        ("\nwhile error > 1e-6:\n    step()", [2], "to_host", 1, "every so many passes"),
        (LOOP + "total += float(x[i])", [2], "to_host", 8, "read them once"),
        ("\nvalues = [v.item() for v in x]", [2], "to_host", 8, "read them once"),
        (LOOP + "print(x)", [2], "to_host", 800, "print every so many"),
        (LOOP + "y = x[mask]", [2], "to_host", 4, "a mask selects"),
        (LOOP + "y = cp.unique(x)", [2, "cupy/a.py:unique"], "to_host", 4, "`unique` reads"),
        (LOOP + "y = cp.asarray(h)", [2], "to_device", 800, "before the loop"),
        (LOOP + "out.append(x.get())", [2], "to_host", 800, "once, after the loop"),
        (LOOP + "stream.synchronize()", [2], "wait", 0, "wait once"),
        ("\nlargest = max(x)", [2], "to_host", 1, "Python's `max`"),
        ("def f(x):\n    return float(x)\n" + LOOP + "f(x)", [4, 2], "to_host", 8, "read them"),
        ("def f(x):\n    return float(x)\nfit(f)", [3, "a.py:fit", 2], "to_host", 8, "read them"),
    ],
)
def test_a_loop_that_waits_is_named_with_advice(source, stack, kind, nbytes, advice):
    finding = only(recording(source, (stack, kind, 200, nbytes, 2)), "transfer")
    assert (finding.severity, finding.filename, finding.lineno) == ("warning", "In[1]", 2)
    assert "made 200 " in finding.message and "400 ms, 40% of the run's" in finding.message
    assert advice in finding.next_step


@pytest.mark.parametrize(
    ("source", "stack", "kind", "count", "wait_ms"),
    [
        (LOOP + "float(x)", [2], "to_host", 200, 0.1),  # a small share
        ("\nx.get()", [2], "to_host", 1, 900),  # no loop
        (LOOP + "float(x)", [2], "to_host", 10, 99),  # the GPU is the limit
        ("\ncg(a, b)", [2, "cupyx/a.py:cg"], "to_host", 200, 2),
        (LOOP + "sync()\n    end = time.perf_counter()", [2], "wait", 200, 2),
        (LOOP + "benchmark(f)", [2, "/cupyx/profiler/_time.py:benchmark"], "wait", 200, 2),
        ("", [], "wait", 200, 2),
    ],
)
def test_other_waits_are_a_note(source, stack, kind, count, wait_ms):
    rec = recording(source, ([1], "to_device", 1, 8, 0), (stack, kind, count, 8, wait_ms))
    assert alarms(rec) == [] and str(count) in only(rec, "transfer").message


def test_a_few_small_transfers_are_not_mentioned():
    assert "transfer" not in kinds(recording("x.get()", ([1], "to_host", 1, 800, 0.1)))
    large = only(recording("x.get()", ([1], "to_host", 1, 8 * MIB, 1)), "transfer")
    assert "1 copy to the host (8.0 MiB)" in large.message


def test_the_first_wait_of_a_loop_is_for_earlier_work():
    table = transfer_trace("", ([2], "to_host", 50, 8, 0.01)).table(TRANSFERS).copy()
    table.loc[0, ["wait_ns", "longest_ns"]] = 800_000_000
    trace = transfer_trace(LOOP + "float(x)", ([2], "to_host", 50, 8, 0.01))
    trace.tables[TRANSFERS.name] = TRANSFERS.build(table)
    assert alarms(Recording(trace)) == [] and "800 ms" in Recording(trace).report()


def test_lines_of_a_round_trip_add_up():
    source = LOOP + "h = x.get()\n    x = cp.asarray(smooth(h))"
    rec = recording(source, ([2], "to_host", 100, MIB, 0.8), ([3], "to_device", 100, MIB, 0.7))
    finding = only(rec, "transfer", "All lines in loops were blocked for 150 ms")
    assert finding.severity == "warning" and "keep the data on the GPU" in finding.next_step
    assert rec.transfers[["lineno", "nbytes", "wait_ns"]].to_numpy().tolist() == [
        [2, 100 * MIB, 80e6],
        [3, 100 * MIB, 70e6],
    ]


def test_each_rank_has_its_rows_and_its_warning():
    traces = {
        rank: transfer_trace(LOOP + "loss.item()", ([2], "to_host", 200, 4, wait_ms), rank=rank)
        for rank, wait_ms in enumerate([0.1, 2])
    }
    rec = Recording(ranks.merge(traces, lead=0))
    assert rec.transfers[["worker", "wait_ns"]].to_numpy().tolist() == [
        ["rank 1", 400e6],
        ["rank 0", 20e6],
    ]
    assert only(rec, "transfer", "in a loop").message.startswith("Rank 1: In[1] line 2 made 200")


def test_workers_wait_side_by_side_so_each_is_judged_alone():
    def cluster(*waits_ms):
        task = ["threading.py:Thread._bootstrap", "worker.py:run", 2]
        source = "def task(x):\n    return float(x)"
        parts = [transfer_trace(source, (task, "to_host", 100, 8, each)) for each in waits_ms]
        return Recording(merge_traces(parts, [0, 0], ["a", "b"]))

    assert alarms(cluster(0.8, 0.8)) == []
    assert only(cluster(0.8, 3), "transfer").message.startswith(
        "On worker b, In[1] line 2 made 100"
    )


@pytest.mark.parametrize("damage", [{"stack_id": 99}, {"count": -1}])
def test_a_damaged_table_is_refused(damage):
    trace = transfer_trace("x.get()", ([1], "to_host", 1, 8, 1))
    trace.tables[TRANSFERS.name] = TRANSFERS.build([{"kind": "wait", **damage}])
    with pytest.raises(FormatError, match="impossible"):
        _ = Recording(trace).transfers
