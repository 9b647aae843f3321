"""On a real cluster of processes. Tasks are local functions, so workers need not import this."""

import logging
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import gpudebug
from gpudebug.analysis.memory.cluster import worker_peaks
from gpudebug.errors import UsageError
from gpudebug.store.tables.cluster import WORKERS
from gpudebug.store.tables.context import NOTES
from tests.support import cuda_on_host
from tests.support.findings import command_in, only

pytestmark = pytest.mark.examples

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")

MIB = 1 << 20
LOCAL = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    "silence_logs": logging.CRITICAL,
}
WAIT_FOR_VITALS_OF_B = """\
import threading
from gpudebug.capture.vitals import registry
heard = threading.Event()
def listen(vital):
    if vital.worker == "b":
        heard.set()
registry.subscribe(listen)
try:
    assert heard.wait(timeout=60)
finally:
    registry.unsubscribe(listen)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Each worker has a cache of its own, as if on a machine of its own."""
    scratch = tmp_path_factory.mktemp("workers")
    with distributed.LocalCluster(n_workers=0, local_directory=str(scratch), **LOCAL) as cluster:
        cluster.scratch = scratch
        add_workers(cluster, "a", "b")
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        yield client
        assert plugins_left(client) == []


def add_workers(cluster, *names, **options):
    for name in names:
        own = {"nthreads": 2, "env": {"GPUDEBUG_CACHE_DIR": str(cluster.scratch / name)}}
        spec = cluster.new_spec
        cluster.worker_spec[name] = spec | {"options": spec["options"] | own | options}
    cluster.sync(cluster._correct_state)


def remove_worker(cluster, name):
    del cluster.worker_spec[name]
    cluster.sync(cluster._correct_state)


def plugins_left(client):
    scheduler = client.cluster.scheduler
    on_workers = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
    names = [*scheduler.plugins, *scheduler.worker_plugins, *(n for on in on_workers for n in on)]
    return [name for name in names if name.startswith("gpudebug")]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def allocate(client, worker, task, nbytes):
    def make():
        return np.ones(nbytes, np.uint8)

    future = client.submit(make, key=f"{task}-{time.monotonic_ns()}", workers=[worker])
    assert future.exception() is None
    return future


def set_up_cupy(client):
    client.run(lambda: bool(cuda_on_host.install_unless_real()))


def big_blocks(rec):
    blocks = rec.blocks.query("nbytes >= @MIB").sort_values("alloc_time_ns")
    return blocks[["worker", "task", "nbytes"]].to_numpy().tolist()


def states(rec):
    return dict(rec._trace.table(WORKERS)[["worker", "state"]].to_numpy().tolist())


def notes(rec, *kinds):
    return rec._trace.table(NOTES).query("kind in @kinds")["text"].tolist()


@contextmanager
def recorded(client):
    with gpudebug.record(dask=client) as rec:
        yield rec
    assert notes(rec, "fault") == []


def test_workers_are_merged_on_one_clock_with_their_tasks(client, cluster, tmp_path):
    def speak():
        gpudebug.set_vital("Job", "step", 7)
        gpudebug.get_logger("JOB").error("from a task")

    with recorded(client) as rec:
        kept = [allocate(client, "a", "load", 8 * MIB)]
        np.ones(MIB, np.uint8)
        kept += [allocate(client, "b", "load", 2 * MIB), allocate(client, "a", "scale", 3 * MIB)]
        client.submit(speak, workers=["b"]).result()
    for recording in (rec, gpudebug.load(rec.save(tmp_path / "cluster.gpudebug"))):
        assert big_blocks(recording) == [
            ["a", "load", 8 * MIB],
            ["", "", MIB],
            ["b", "load", 2 * MIB],
            ["a", "scale", 3 * MIB],
        ]
        assert states(recording) == {"a": "whole", "b": "whole"}
    assert rec.events["call_id"].isna().all() and rec.events["time_ns"].is_monotonic_increasing
    top = rec.by_line().query("worker == 'a'").iloc[0]
    assert top["source"] == "return np.ones(nbytes, np.uint8)"
    assert rec.logs[["worker", "message"]].to_numpy().tolist() == [["b", "from a task"]]
    assert rec.vitals.query("name == 'Job'")[["worker", "value"]].to_numpy().tolist() == [["b", 7]]
    report = rec.report()
    assert "11.0 MiB on worker a (host), 8.0 MiB of it made in task load" in report
    assert "Task scale was the last to add to it" in report
    assert notes(rec, "dropped") == [] and "Dask client is active" not in report
    assert list(cluster.scratch.glob("*/recordings/*")) == []


def test_task_keys_are_the_same_as_without_a_recording(client):
    def task():
        return 1

    bare = client.submit(task).key
    with recorded(client):
        assert client.submit(task).key == bare


def test_tasks_that_run_at_once_on_one_worker_are_told_apart(client):
    def churn(nbytes):
        in_step = vars(distributed.get_worker()).setdefault("in_step", threading.Barrier(2))
        for _ in range(50):
            np.empty(nbytes, np.uint8)
            in_step.wait(timeout=60)

    with recorded(client) as rec:
        sizes = {"left": 1111, "right": 2222}
        client.gather([client.submit(churn, n, key=k, workers=["a"]) for k, n in sizes.items()])
    blocks = rec.blocks.query("worker == 'a' and nbytes in (1111, 2222)")
    counts = blocks.groupby(["task", "nbytes"], observed=True).size().to_dict()
    assert counts == {("left", 1111): 50, ("right", 2222): 50}


def test_a_recording_comes_back_in_pieces_from_a_host_whose_clock_is_wrong(client):
    def distort(hours, piece_bytes):
        from gpudebug.capture.cluster import agent

        true_time = time.__dict__.setdefault("true_time_ns", time.time_ns)
        time.time_ns = lambda: true_time() + hours * 3600 * 10**9
        agent.PIECE_BYTES = piece_bytes

    (address,) = (a for a, w in client.cluster.scheduler.workers.items() if w.name == "b")
    client.run(distort, 5, 3000, workers=[address])
    try:
        with recorded(client) as rec:
            np.ones(MIB, np.uint8)
            allocate(client, "b", "load", 2 * MIB)
            np.ones(3 * MIB, np.uint8)
    finally:
        client.run(distort, 0, 4 * MIB, workers=[address])
    made = rec.blocks.set_index("nbytes")["alloc_time_ns"]
    error_ns = rec._trace.table(WORKERS).set_index("worker")["clock_error_ns"]["b"]
    assert made[MIB] - error_ns < made[2 * MIB] < made[3 * MIB] + error_ns
    assert error_ns < 10**10


def test_vitals_arrive_while_it_runs(client):
    with recorded(client) as rec:
        client.submit(lambda: gpudebug.set_vital("Job", "loss", 0.5), workers=["a"]).result()
        wait_until(lambda: {"a", "b"} <= set(rec.vitals.query("attr == 'rss_bytes'")["worker"]))
        wait_until(lambda: rec.vitals.query("name == 'Job'")["worker"].tolist() == ["a"])
    assert rec.vitals.query("name == 'Job'")["value"].tolist() == [0.5]


def test_workers_that_join_later_and_retire_early_are_recorded(client, cluster):
    with recorded(client) as rec:
        add_workers(cluster, "late")
        allocate(client, "late", "load", 4 * MIB).release()
        remove_worker(cluster, "late")
    assert big_blocks(rec) == [["late", "load", 4 * MIB]]
    assert states(rec) == {"a": "whole", "b": "whole", "late": "whole"}


def test_a_killed_workers_log_is_collected_when_it_restarts(client):
    def explode():
        ballast = np.ones(6 * MIB, np.uint8)
        os.kill(os.getpid(), signal.SIGKILL)
        return ballast

    with recorded(client) as rec:
        allocate(client, "a", "load", 2 * MIB)
        doomed = client.submit(explode, key="explode-1", workers=["b"])
        wait_until(lambda: len(client.nthreads()) == 1)
        doomed.cancel()
    assert big_blocks(rec) == [["a", "load", 2 * MIB], ["b", "explode", 6 * MIB]]
    assert states(rec) == {"a": "whole", "b": "killed", "b (restart 1)": "whole"}
    died = rec.report().partition("Worker b (")[2]
    assert "It held 6.0 MiB on host" in died and "in task explode" in died


def test_a_frozen_worker_costs_only_its_own_recording(client, cluster):
    pid = client.submit(os.getpid, workers=["b"]).result()
    with dask.config.set({"distributed.comm.timeouts.connect": "4s"}):
        try:
            with recorded(client) as rec:
                allocate(client, "a", "load", 2 * MIB)
                wait_until(lambda: "b" in set(rec.vitals["worker"]))
                os.kill(pid, signal.SIGSTOP)
        finally:
            os.kill(pid, signal.SIGCONT)
    assert (states(rec), big_blocks(rec)) == ({"a": "whole", "b": "lost"}, [["a", "load", 2 * MIB]])
    (note,) = notes(rec, "dropped")
    assert "worker b is missing" in note and "did not answer within 4 s" in note
    assert "b" in set(rec.vitals["worker"])
    wait_until(lambda: plugins_left(client) == [])


def test_a_worker_without_gpudebug_starts_works_and_is_named(client, cluster):
    with recorded(client) as rec:
        add_workers(cluster, "bare", preload=["import sys\nsys.modules['gpudebug'] = None"])
        assert allocate(client, "bare", "load", MIB).status == "finished"
    remove_worker(cluster, "bare")
    (note,) = (text for text in notes(rec, "unseen") if "Dask" in text)
    assert note.startswith("Dask worker bare is not traced") and "Install gpudebug" in note
    assert states(rec) == {"a": "whole", "b": "whole"}


def test_if_no_worker_can_record_the_code_does_not_run(client, monkeypatch):
    monkeypatch.setattr("gpudebug.capture.cluster.collector.VERSION", "99")
    refused = pytest.raises(UsageError, match=r"it has gpudebug .* Install gpudebug 99")
    with refused, gpudebug.record(dask=client):
        pytest.fail("it ran")


def test_an_untraced_client_is_mentioned_and_a_wrong_one_refused(client, cluster):
    with gpudebug.record() as rec:
        pass
    assert (
        only(rec, "not_checked", "A Dask client is active, and its workers are not traced").severity
        == "note"
    )
    with pytest.raises(UsageError, match="not a LocalCluster"), gpudebug.record(dask=cluster):
        pass


def test_workers_stop_recording_when_the_client_goes(client, cluster):
    other = distributed.Client(cluster, set_as_default=False)
    with recorded(other) as rec:
        assert plugins_left(client)
        other.close()
    assert [text.endswith("client was closed first.") for text in notes(rec, "dropped")] == [
        True
    ] * 2
    wait_until(lambda: plugins_left(client) == [])
    running = client.run(lambda: len(sys.modules["gpudebug.capture.session"].active))
    assert set(running.values()) == {0}


def test_recordings_nest(client):
    with recorded(client) as outer:
        allocate(client, "a", "first", MIB)
        with recorded(client) as inner:
            allocate(client, "a", "first", 2 * MIB)
        allocate(client, "a", "last", 3 * MIB)
    assert big_blocks(inner) == [["a", "first", 2 * MIB]]
    assert [task for _, task, _ in big_blocks(outer)] == ["first", "first", "last"]


def test_workers_in_this_process_are_counted_once():
    threads = distributed.Client(processes=False, n_workers=2, set_as_default=False, **LOCAL)
    with threads, recorded(threads) as rec:
        allocate(threads, 0, "load", 2 * MIB)
    assert [nbytes for _, _, nbytes in big_blocks(rec)] == [2 * MIB]


def test_the_magic_names_the_cell_that_a_task_came_from(client, cluster, kernel):
    kernel.ok(f"import distributed; client = distributed.Client({cluster.scheduler_address!r})")
    try:
        defined = kernel.ok("def spread():\n    return np.ones(5 << 20, 'u1').sum()")
        reply = kernel.ok("%%trace_alloc --dask client -o rec\nclient.submit(spread).result()")
        assert f"in task spread, In[{defined.count}] line 2" in reply.text
        assert "5 << 20" in kernel.eval("rec.by_line().query('worker != \"\"').source.sum()")
        assert "Worker b" in kernel.ok(f"%%vitals --dask client\n{WAIT_FOR_VITALS_OF_B}").text
    finally:
        kernel.ok("client.close()")


@pytest.mark.cupy
def test_a_dask_array_gives_the_same_result_and_each_chunk_is_seen_once(client):
    cuda_on_host.install_unless_real()  # dask.array imports CuPy, here and on the workers
    set_up_cupy(client)
    from dask import array

    with recorded(client) as rec:
        total = array.arange(8 * MIB, chunks=MIB, dtype="i4").persist().sum().compute()
    assert total == np.arange(8 * MIB).sum()
    chunks = rec.blocks.query("nbytes == 4 * @MIB and task == 'arange'")
    assert len(chunks) == 8 and set(chunks["worker"]) <= {"a", "b"}


@pytest.mark.cupy
def test_each_worker_has_its_own_transfers(client):
    def read(nbytes):
        import cupy

        return len(cupy.zeros(nbytes, "u1").get())

    set_up_cupy(client)
    with recorded(client) as rec:
        for worker, nbytes in [("a", 10), ("b", 20), ("a", 30)]:
            client.submit(read, nbytes, workers=[worker]).result()
    rows = rec.transfers.sort_values("worker")
    assert rows[["worker", "count", "nbytes"]].to_numpy().tolist() == [["a", 2, 40], ["b", 1, 20]]
    assert rows["source"].str.endswith(".get())").all()


@pytest.mark.cupy
def test_cupy_peaks_and_failures_name_their_worker_and_task(client):
    def fill(nbytes):
        import cupy

        cupy.get_default_memory_pool().set_limit(16 * MIB)
        return cupy.empty(nbytes, "u1").nbytes

    set_up_cupy(client)
    with pytest.raises(MemoryError), recorded(client) as rec:
        client.submit(fill, 4 * MIB, key="small-1", workers=["a"]).result()
        client.submit(fill, 8 * MIB, key="large-1", workers=["b"]).result()
        client.submit(fill, 32 * MIB, key="huge-1", workers=["a"]).result()
    peaks = worker_peaks(rec._trace).query("device == 'cuda:0'")
    assert peaks[["worker", "peak_bytes", "task"]].to_numpy().tolist() == [
        ["b", 8 * MIB, "large"],
        ["a", 4 * MIB, "small"],
    ]
    failures = rec.events.query("action == 'failure'")
    assert failures[["worker", "task"]].to_numpy().tolist() == [["a", "huge"]]
    verdict = rec.report().splitlines()[0]
    assert "worker a" in verdict and "huge" in verdict


def test_the_step_that_releases_a_workers_memory(client):
    def leave_idle():
        import cupy

        cupy.get_default_memory_pool().set_limit(0)
        pool = cuda_on_host.idle_pool = cupy.cuda.MemoryPool()
        pool.malloc(cupy.cuda.runtime.memGetInfo()[0] - 50 * MIB)

    def fill():
        return sys.modules["cupy"].empty(100 * MIB, "u1").nbytes

    set_up_cupy(client)
    client.submit(leave_idle, workers=["a"]).result()
    with pytest.raises(MemoryError), recorded(client) as rec:
        client.submit(fill, workers=["a"], pure=False).result()
    exec(command_in(rec.report()), {})
    assert client.submit(fill, workers=["a"], pure=False).result() == 100 * MIB


def test_a_worker_folds_within_its_share_of_the_disk(client):
    def churn():
        np.empty(3 * MIB, np.uint8)
        for _ in range(30_000):
            np.empty(100, np.uint8)

    with gpudebug.record(dask=client, max_disk_bytes="4MiB") as rec:
        client.submit(churn, workers=["a"], pure=False).result()
    assert only(rec, "folded").severity == "note" and len(rec.events) < 10_000
    lines = rec.by_line().query("worker == 'a' and function.str.endswith('churn')")
    counts = lines[["allocations", "total_bytes"]].values.tolist()
    assert counts == [[1, 3 * MIB], [30_000, 3_000_000]]
