"""Each cause of a failed allocation, told apart from the others."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import gpudebug
from gpudebug.analysis.diagnosis import verdict
from gpudebug.analysis.findings import Severity
from gpudebug.capture.probes import diagnosis
from gpudebug.heap import search
from gpudebug.store.tables.diagnosis import CHECKS
from gpudebug.store.tables.memory import LANES, RESERVED
from gpudebug.store.tables.segments import DEVICE_FREE
from gpudebug.views.text import finding_text
from tests.support import rmm_on_host
from tests.support.findings import alarms, kinds, only
from tests.support.notes import notes
from tests.support.traces import GPU, make_trace

MIB = 1 << 20


@contextlib.contextmanager
def failing(error=MemoryError):
    with pytest.raises(error), gpudebug.record() as rec:
        yield rec


def told(source):
    if isinstance(source, gpudebug.Recording):
        assert not notes(source, "fault")
        source = source._trace
    return "\n".join(map(finding_text, verdict.findings(source)))


def line_of(rec, source):
    return rec.by_line().set_index("source")["lineno"][source]


def test_live_data_is_told_by_line_and_survives_saving(device, tmp_path):
    def forward():
        hidden = device(600)
        attention = device(300)
        return hidden, attention, device(200)

    with failing() as rec:
        forward()
    text, first = told(rec), line_of(rec, "hidden = device(600)")
    assert text.splitlines()[:2] == [
        f"Out of memory on line {first + 2}: asked for 200.0 MiB, 124.0 MiB free.",
        "  It is 76.0 MiB short: 900.0 MiB is live data, "
        f"600.0 MiB from line {first} and 300.0 MiB from line {first + 1}.",
    ]
    assert "Next: work in smaller pieces" in text  # the failing line uses both variables
    assert rec.report().startswith(text)
    assert told(gpudebug.load(rec.save(tmp_path / "run.gpudebug"))) == text


def test_a_request_larger_than_the_device(device):
    with failing() as rec:
        device(2048)
    assert "It can never fit: the request is larger than the device (1.0 GiB)." in told(rec)


def test_a_pool_limit(device, pool):
    pool.set_limit(100 * MIB)
    with failing() as rec:
        print(device(60), device(60))
    assert "asked for 60.0 MiB, 40.0 MiB free under a limit of 100.0 MiB" in told(rec)
    assert "the pool limit of 100.0 MiB, of which 60.0 MiB is taken; cuda:0 has 964.0" in told(rec)


def test_a_limit_is_not_blamed_when_the_device_is_full_too(device, pool):
    pool.set_limit(1000 * MIB)
    with failing() as rec:
        print(device(700), device(700))
    assert "is live data" in told(rec) and "pool limit" not in told(rec)


def test_blocks_cached_for_other_streams(cp, device):
    pins, streams = [], [cp.cuda.Stream() for _ in range(3)]
    for stream in streams:
        with stream:
            device(300)
            pins.append(device(1))
    with failing() as rec:
        device(200)
    assert "It should fit: 897.0 MiB is cached for 3 other streams" in told(rec)


def test_views_that_keep_their_bases(device):
    rows = [device(400)[:1024] for _ in range(2)]
    with failing() as rec:
        device(400)
    assert "It should fit: views that show 2.0 KiB keep 800.0 MiB alive." in told(rec)
    del rows


def test_a_second_pool_of_cupys_that_sits_idle(cp, device):
    other = cp.cuda.MemoryPool()
    other.malloc(800 * MIB)
    with failing() as rec:
        device(400)
    assert "CuPy's pool holds 800.0 MiB idle" in told(rec)
    assert "Next: gpudebug.release()" in told(rec)
    assert gpudebug.release().returned_bytes == 800 * MIB


def test_an_allocation_past_the_pool_fails_while_the_pool_is_idle(cp, device):
    device(800)
    with failing(cp.cuda.runtime.CUDARuntimeError) as rec:
        cp.cuda.Memory(400 * MIB)
    assert "It should fit: CuPy's pool holds 800.0 MiB idle" in told(rec)


def test_a_crumb_of_cache_is_no_cause(device):
    device(4)
    kept = [device(1), device(1019)]
    with failing() as rec:
        device(4)
    assert "is live data" in told(rec)
    del kept


def test_the_driver_keeps_its_last_pages(cp, device):
    def refuse(nbytes):
        raise cp.cuda.runtime.CUDARuntimeError(2)

    kept = device(1022)
    with failing() as rec, cp.cuda.using_allocator(cp.cuda.MemoryPool(refuse).malloc):
        device(1)
    assert "The device is full: 1022.0 MiB is live data" in told(rec)
    del kept


def test_without_nvml_it_does_not_guess_whose_memory_it_is(cp, device):
    foreign = cp.cuda.runtime.malloc(900 * MIB)
    with failing() as rec:
        device(200)
    cp.cuda.runtime.free(foreign)
    assert "900.0 MiB is outside any pool, in this process or another." in told(rec)


def test_a_failure_with_room_to_spare_is_not_explained_away(cp, device):
    def refuse(nbytes):
        raise cp.cuda.runtime.CUDARuntimeError(2)

    with failing() as rec, cp.cuda.using_allocator(cp.cuda.MemoryPool(refuse).malloc):
        device(1)
    assert "The evidence cannot tell why: cuda:0 seemed to have room." in told(rec)


def test_a_failure_that_the_code_survived(device):
    with gpudebug.record() as rec:
        spillable = device(800)
        try:
            device(400)
        except MemoryError:
            del spillable
            device(400)
    (finding,) = verdict.findings(rec._trace)
    assert finding.severity == Severity.WARNING
    assert "which the code caught and survived: asked for 400.0 MiB, 224.0" in finding.headline
    assert "800.0 MiB is live data" in finding.details[0]  # as it was then, not at the end
    assert "A later request of this size succeeded." in finding.details


@pytest.mark.parametrize(("error", "verdicts"), [(KeyError, 1), (MemoryError, 2)])
def test_a_later_error_does_not_make_a_survived_failure_fatal(device, error, verdicts):
    with failing(error) as rec:
        with contextlib.suppress(MemoryError):
            device(2048)
        raise error
    found = verdict.findings(rec._trace)
    assert len(found) == verdicts and "caught and survived" in found[-1].headline


def test_an_error_raised_from_the_failure_is_fatal(device):
    with failing(RuntimeError) as rec:
        try:
            device(2048)
        except MemoryError as error:
            raise RuntimeError("the step failed") from error
    assert [finding.severity for finding in verdict.findings(rec._trace)] == [Severity.ERROR]


def test_many_failures_get_few_searches_and_the_last_is_judged(device):
    rmm = pytest.importorskip("rmm")
    limited = rmm.mr.LimitingResourceAdaptor(rmm_on_host.base_resource(), 10 * MIB)
    rmm.mr.set_per_device_resource(0, limited)
    try:
        with failing() as rec:
            column = rmm.DeviceBuffer(size=8 * MIB)
            for _ in range(200):
                with contextlib.suppress(MemoryError):
                    rmm.DeviceBuffer(size=3 * MIB)
            rmm.DeviceBuffer(size=4 * MIB)
    finally:
        rmm.mr.set_per_device_resource(0, rmm.mr.CudaMemoryResource())
    assert len(rec._trace.table(CHECKS)) < 10
    assert "asked for 4.0 MiB, 2.0 MiB free under a limit of 10.0 MiB" in told(rec)
    assert "201 requests failed here; the code survived the earlier ones." in told(rec)
    del column


def test_an_error_from_an_allocator_that_is_not_traced(device):
    device(900)
    with failing(RuntimeError) as rec:
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory trying to allocate 524288000 bytes.")
    assert "asked for 500.0 MiB" in told(rec) and "CuPy's pool holds 900.0 MiB idle" in told(rec)
    with failing(RuntimeError) as rec:
        raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")
    assert "cannot tell the cause. Meanwhile CuPy's pool holds 900.0 MiB idle." in told(rec)


def test_more_than_the_host_has():
    with failing() as rec:
        np.empty(1 << 50, "u1")
    assert told(rec).startswith("Out of host memory on line")
    assert "larger than the host's memory" in told(rec)


def test_a_limit_on_the_process():
    script = """if True:
        import resource, psutil, numpy as np, gpudebug
        try:
            with gpudebug.record() as rec:
                limit = psutil.Process().memory_info().vms + (1500 << 20)
                resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
                a = np.empty(800 << 20, "u1")
                b = np.empty(800 << 20, "u1")
        except MemoryError:
            print(rec.report())
    """
    text = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "The cause is the process's memory limit of" in text and "fault" not in text


@pytest.mark.parametrize(
    "error",
    [
        KeyError("out_of_memory"),
        KeyError("CUDA out of memory"),
        AssertionError("we ran out of memory"),
        FileNotFoundError(2, "No such file", "bad_alloc.log"),
        RuntimeError("there is no column 'out of memory'"),
        RuntimeError("set retry_when_out_of_memory first"),
    ],
    ids=repr,
)
def test_an_error_that_only_repeats_the_words_gets_no_verdict(error):
    with failing(type(error)) as rec:
        raise error
    assert alarms(rec) == [("error", "exception")]


def raise_from(error):
    raise RuntimeError("out of memory in step 3") from error


def raise_group(error):
    raise ExceptionGroup("steps", [error])


@pytest.mark.parametrize("wrap", [raise_from, raise_group, None])
@pytest.mark.parametrize("request_", [lambda: np.empty(1 << 50, "u1"), lambda: bytearray(1 << 50)])
def test_a_wrapped_error_gets_one_verdict(wrap, request_):
    with failing(Exception) as rec:
        try:
            request_()
        except MemoryError as error:
            if wrap:
                wrap(error)
            raise ValueError("the step failed") from None
    assert alarms(rec) == [("error", "out_of_memory")]
    assert (
        only(rec, "out_of_memory", "Out of host memory").lineno == request_.__code__.co_firstlineno
    )


def test_a_bug_in_the_handler_is_an_error_of_its_own():
    with failing(KeyError) as rec:
        try:
            np.empty(1 << 50, "u1")
        except MemoryError:
            {}["fallback"]
    assert alarms(rec) == [("error", "exception"), ("warning", "out_of_memory")]


def test_a_failure_that_was_survived_is_not_blamed_for_a_later_one():
    with failing() as rec:
        with contextlib.suppress(MemoryError):
            np.empty(1 << 50, "u1")
        lineno = sys._getframe().f_lineno + 1
        bytearray(1 << 51)
    assert alarms(rec) == [("error", "out_of_memory"), ("warning", "out_of_memory")]
    assert rec.findings["lineno"][:2].tolist() == [lineno, lineno - 2]


def test_a_failure_in_a_thread_pool_is_told_at_the_line_that_it_reached():
    with failing() as rec, ThreadPoolExecutor(1) as threads:
        lineno = sys._getframe().f_lineno + 1
        threads.submit(np.ones, 1 << 50, "u1").result()
    found = only(rec, "out_of_memory", "asked for 1.0 PiB")
    assert (found.filename, found.lineno) == (__file__, lineno)


@pytest.mark.parametrize("size_known", [False, True])
def test_a_device_that_is_full_of_what_no_pool_has(cp, device, host_cuda, size_known):
    device(2)
    foreign = cp.cuda.runtime.malloc(1016 * MIB)
    with failing(Exception) as rec:
        (cp.cuda.Memory if size_known else cp.cuda.runtime.malloc)(7 * MIB)
    cp.cuda.runtime.free(foreign)
    found = only(rec, "out_of_memory", "1016.0 MiB is outside any pool")
    assert "cannot tell" not in found.message and "release" not in found.next_step


def test_temporaries_count_when_the_failure_could_not_be_examined(device, pool, monkeypatch):
    monkeypatch.setattr(diagnosis, "FREE_CHECKS", 0)
    monkeypatch.setattr(diagnosis, "TIME_SHARE", 0)
    with failing() as rec:
        with contextlib.suppress(MemoryError):
            device(2048)
        print(device(600), device(600))
    message = only(rec, "out_of_memory", "600.0 MiB is live data").message
    assert "600.0 MiB in use + 0 B cached" in message and "temporary arrays held 600.0" in message


@pytest.mark.parametrize("examined", [True, False])
def test_rmm_temporaries_count_as_live_at_the_failure(cp, device, monkeypatch, examined):
    rmm = pytest.importorskip("rmm")
    if not examined:
        monkeypatch.setattr(diagnosis, "FREE_CHECKS", 0)
        monkeypatch.setattr(diagnosis, "TIME_SHARE", 0)

    def take(nbytes, stream):
        try:
            return cp.cuda.runtime.malloc(nbytes)
        except cp.cuda.runtime.CUDARuntimeError:
            raise MemoryError("out of memory") from None

    rmm_on_host.base_resource()
    driver = rmm.mr.CallbackMemoryResource(take, lambda at, *_: cp.cuda.runtime.free(at))
    rmm.mr.set_per_device_resource(0, driver)
    try:
        with failing() as rec:
            with contextlib.suppress(MemoryError):
                rmm.DeviceBuffer(size=2048 * MIB)
            print(rmm.DeviceBuffer(size=600 * MIB), rmm.DeviceBuffer(size=600 * MIB))
    finally:
        rmm.mr.set_per_device_resource(0, rmm.mr.CudaMemoryResource())
    message = only(rec, "out_of_memory", "600.0 MiB is live data").message
    assert "asked for 600.0 MiB, 424.0 MiB free" in message
    assert "temporary arrays held 600.0 MiB" in message


def test_the_size_of_a_request_that_arrow_refused():
    with failing() as rec:
        pa.allocate_buffer(1 << 50)
    assert "asked for 1.0 PiB" in only(rec, "out_of_memory", "Out of host memory").message


UNDER_A_LIMIT = """
import resource, psutil, numpy as np, gpudebug
with gpudebug.record() as rec:
    np.ones(9)
rec.findings
a = np.ones(200 << 17)
limit = psutil.Process().memory_info().vms + (400 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

def temporaries():
    cycle = [np.ones(10 << 17)]
    cycle.append(cycle)
    del cycle
    np.sin(a) * np.cos(a)

def untraced():
    np.sin(a), bytearray(300 << 20)

def only_just():
    np.empty(limit - psutil.Process().memory_info().vms + (4 << 20), "u1")

def to_the_last_byte():
    for size in (1 << 24, 1 << 16, 1 << 8):
        try:
            while True:
                kept.append(np.empty(size, "u1"))
        except MemoryError:
            if size == 1 << 8:
                raise

kept = []
for work in (temporaries, untraced, only_just, to_the_last_byte):
    try:
        with gpudebug.record() as rec:
            work()
    except MemoryError:
        kept.clear()
        rec.save(f"{work.__name__}.gpudebug")
"""


def test_under_a_limit_on_the_process(tmp_path):
    (tmp_path / "limited.py").write_text(UNDER_A_LIMIT)
    subprocess.run([sys.executable, "limited.py"], cwd=tmp_path, check=True)
    only_just, temporaries, untraced, last_byte = (
        gpudebug.load(tmp_path / f"{name}.gpudebug")
        for name in ("only_just", "temporaries", "untraced", "to_the_last_byte")
    )
    found = only(temporaries, "out_of_memory", "The cause is the process's memory limit")
    assert "temporary arrays held 200.0 MiB" in found.message
    assert "set aside" in only(only_just, "out_of_memory").message
    assert "room" not in only(untraced, "out_of_memory").message
    assert "kept" in only(last_byte, "out_of_memory", "the process's memory limit").message
    assert alarms(last_byte)[0] == ("error", "out_of_memory")
    assert "internal_error" not in kinds(last_byte)


AFTER_A_TRACED_CELL = """
import resource, sys, psutil, numpy as np, IPython
shell = IPython.InteractiveShell.instance()
shell.run_line_magic("load_ext", "gpudebug")
limit = psutil.Process().memory_info().vms + (2000 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
shell.run_cell(sys.argv[1]).raise_error()
np.empty(1200 << 20, "u1")
"""


@pytest.mark.parametrize(
    "cell",
    [
        "%%trace_alloc\nimport numpy; numpy.ones(9);",
        "import gpudebug, numpy\nwith gpudebug.record() as rec:\n  numpy.ones(9)\nrec.report();",
    ],
)
def test_a_traced_cell_leaves_most_of_a_limit_to_later_cells(cell, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", AFTER_A_TRACED_CELL, cell], check=True)


def test_a_search_that_runs_out_of_memory_still_leaves_a_verdict(monkeypatch):
    monkeypatch.setattr(search, "searching", lambda *_: bytearray(1 << 50))
    with failing() as rec:
        np.empty(1 << 50, "u1")
    assert "Too little memory was left" in only(rec, "out_of_memory", "never fit").message
    assert alarms(rec) == [("error", "out_of_memory")]


def test_a_healthy_cell_runs_no_search(cp, monkeypatch):
    monkeypatch.setattr(search, "searching", None)
    for _ in range(3):
        with pytest.raises(KeyError), gpudebug.record() as rec:
            for _ in range(20):
                state = cp.empty(2 * MIB, "u1"), np.empty(2 * MIB, "u1")
            raise KeyError(len(state))
        assert told(rec) == "" and rec._trace.table(CHECKS).empty


def log(events, **options):
    return make_trace(events, [GPU | {"allocator": "rmm"}], origin="rmm", status=None, **options)


def test_a_log_does_not_know_the_device():
    text = told(log([("+", 1, 8 * MIB, 1), ("!", 0, MIB, 2)]))
    assert text.startswith("Out of memory on line 2: asked for 1.0 MiB.")
    assert "cannot tell why: 8.0 MiB was live, but how much was free is not recorded" in text


def test_a_log_in_which_more_once_fitted():
    text = told(log([("+", 1, 8 * MIB, 1), ("-", 1, 0, 1), ("!", 0, MIB, 2), ("+", 1, 9, 3)]))
    assert "caught and survived" in text and "Live data alone does not explain it" in text


@pytest.mark.parametrize(("reserved", "cause"), [(20, "fragmentation"), (9, "8.0 MiB is live")])
def test_a_snapshot_knows_what_was_free_and_cached(reserved, cause):
    tables = {
        RESERVED.name: RESERVED.build([{"reserved_bytes": reserved * MIB}]),
        DEVICE_FREE.name: DEVICE_FREE.build([{"seq": 1, "free_bytes": MIB}]),
    }
    pools = [GPU | {"allocator": "torch", "start_bytes": 0}]
    text = told(make_trace([("+", 1, 8 * MIB, 1), ("!", 0, 4 * MIB, 2)], pools, tables=tables))
    assert f"asked for 4.0 MiB, 1.0 MiB free, {reserved - 8}.0 MiB cached" in text and cause in text
    assert "Source" not in text  # it has none of the lines' text


def test_a_failure_on_a_worker_names_it_and_its_task():
    trace = make_trace(
        [("+", 1, 8 * MIB, 1), ("!", 0, MIB, 2)],
        [GPU | {"worker": "w3"}],
        tables={LANES.name: LANES.build([{"task": "join"}])},
        status="error",
        error={"type": "OutOfMemoryError", "message": "", "filename": "In[1]", "lineno": 9},
    )
    assert told(trace).startswith("Out of memory on line 2 in task join on worker w3: asked for")


def test_sample_log_with_failures(samples):
    text = told(gpudebug.load(samples / "rmm" / "rmm_25.10_host.csv"))
    assert "17 requests failed here" in text and "cannot tell" in text


def test_a_real_snapshot_made_under_a_limit():
    text = told(gpudebug.load(Path(__file__).parents[2] / "formats/data/torch_oom.pickle"))
    assert "asked for 700.0 MiB" in text and "had room, so a limit on PyTorch's pool" in text
