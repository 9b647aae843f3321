from gpudebug.analysis.memory.cluster import findings, worker_peaks
from gpudebug.store.tables.cluster import WORKERS
from gpudebug.store.tables.memory import LANES
from tests.support.traces import GPU, make_trace


def cluster_trace(events, lanes, **pool):
    """`lanes` are (worker, task), and an event's fifth item picks one."""
    workers = list(dict.fromkeys(worker for worker, _ in lanes))
    rows = [{"pool_id": workers.index(worker), "task": task} for worker, task in lanes]
    tables = {
        LANES.name: LANES.build(rows),
        WORKERS.name: WORKERS.build([{"worker": name, "state": "whole"} for name in workers]),
    }
    pools = [GPU | pool | {"worker": name} for name in workers]
    return make_trace(events, pools, source="x\ny\nz", tables=tables)


def test_a_peak_goes_to_the_task_that_made_most_of_it_not_to_the_buffer_that_tipped_it():
    lanes = [("a", "load"), ("a", "scale"), ("a", ""), ("b", "load")]
    events = [
        *[("+", 9, 500, 1, 1), ("-", 9, 500, 1, 1)],  # gone before the peak
        *[("+", 1, 100, 1, 0), ("+", 2, 300, 2, 0), ("+", 3, 350, 3, 1), ("+", 4, 1, 3, 2)],
        *[("-", 2, 300, 2, 2), ("+", 5, 200, 3, 1), ("+", 1, 70, 1, 3)],
    ]
    trace = cluster_trace(events, lanes)
    columns = ["worker", "peak_bytes", "task", "task_bytes", "line", "last_task"]
    assert worker_peaks(trace)[columns].to_numpy().tolist() == [
        ["a", 751, "load", 400, "In[1] line 2", "scale"],
        ["b", 70, "load", 70, "In[1] line 1", "load"],
    ]
    assert findings(trace)[0].headline == (
        "The highest peak of 2 workers: 751 B on worker a (cuda:0), "
        "400 B of it made in task load, In[1] line 2."
    )


def test_idle_workers():
    assert findings(cluster_trace([], [("a", "")])) == []
    (finding,) = findings(cluster_trace([], [("a", "")], start_bytes=10))
    assert finding.headline.endswith("10 B on worker a (cuda:0), held from the start.")


def test_of_many_workers_the_highest_are_listed_and_the_rest_summed_up():
    events = [("+", 1, 10 + number, 1, number) for number in range(64)]
    (finding,) = findings(cluster_trace(events, [(str(number), "sum") for number in range(64)]))
    assert finding.table["Worker"].tolist() == [str(number) for number in range(63, 55, -1)]
    assert finding.details == ["The 56 not listed peaked at 10 B to 65 B."]
