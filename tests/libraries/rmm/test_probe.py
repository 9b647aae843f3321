import ctypes
import gc
import random
import threading
import weakref

import pandas as pd
import pytest

import gpudebug
from tests.support import cuda_on_host
from tests.support.findings import only
from tests.support.rmm_on_host import base_resource
from tests.support.subprocesses import run_python

rmm = pytest.importorskip("rmm")
pytest.importorskip("rmm.statistics")
pytestmark = pytest.mark.cupy  # so that `make test-gpu` runs them too

TOO_MUCH = 1 << 42


@pytest.fixture
def base():
    resource = base_resource()
    previous = rmm.mr.get_current_device_resource()
    rmm.mr.set_current_device_resource(resource)
    yield resource
    rmm.mr.set_current_device_resource(previous)


def rmm_row(rec):
    summary = rec.summary()
    (row,) = summary[summary["allocator"] == "rmm"].itertuples()
    return row


@pytest.mark.parametrize("seed", range(3))
def test_accounting_matches_rmms_own_statistics_and_log(base, tmp_path, seed):
    logger = rmm.mr.LoggingResourceAdaptor(base, str(tmp_path / "log.csv"))
    statistics = rmm.mr.StatisticsResourceAdaptor(logger)
    rmm.mr.set_current_device_resource(statistics)
    choices, live = random.Random(seed), []
    with gpudebug.record() as rec:
        for _ in range(300):
            if live and choices.random() < 0.45:
                live.pop(choices.randrange(len(live)))
            else:
                live.append(rmm.DeviceBuffer(size=choices.randint(1, 100_000)))
    row, counts = rmm_row(rec), statistics.allocation_counts
    assert (row.device, row.peak_bytes, row.end_bytes, row.allocations) == (
        "cuda:0",
        counts.peak_bytes,
        counts.current_bytes,
        counts.total_count,
    )
    logger.flush()
    theirs = pd.read_csv(logger.get_file_name())
    ours = rec.events.query("allocator == 'rmm'")
    assert list(ours["action"]) == list(theirs["Action"])
    assert list(ours["address"]) == [int(pointer, 16) for pointer in theirs["Pointer"]]
    assert "live.append(rmm.DeviceBuffer" in rec.by_line().iloc[0]["source"]


def test_the_resource_is_restored_and_live_buffers_outlast_the_recording(base):
    statistics = rmm.mr.StatisticsResourceAdaptor(base)
    rmm.mr.set_current_device_resource(statistics)
    getter = rmm.mr.get_current_device_resource
    older = rmm.DeviceBuffer(size=100)
    with gpudebug.record() as rec:
        assert rmm.mr.get_current_device_resource() is statistics
        survivor = rmm.DeviceBuffer(size=1000)
        del older
    assert rmm.mr.get_current_device_resource is getter and getter() is statistics
    gc.collect()
    assert statistics.allocation_counts.current_bytes == 1000
    del survivor
    assert statistics.allocation_counts.current_bytes == 0
    assert (rmm_row(rec).end_bytes, rmm_row(rec).frees) == (1000, 0)
    assert (
        only(rec, "not_checked", "RMM buffers from before the recording are not counted").severity
        == "note"
    )


def test_a_replaced_resource_is_not_kept_alive(base):
    class Marked(rmm.mr.StatisticsResourceAdaptor):
        pass

    rmm.mr.set_current_device_resource(Marked(base))
    marked = weakref.ref(rmm.mr.get_current_device_resource())
    with gpudebug.record():
        buffer = rmm.DeviceBuffer(size=8)
    rmm.mr.set_current_device_resource(base)
    assert marked() is not None
    del buffer
    assert marked() is None


def test_a_failure_is_recorded_and_raised_as_without_tracing(base):
    with pytest.raises(MemoryError) as untraced:
        rmm.DeviceBuffer(size=TOO_MUCH)
    with gpudebug.record() as rec, pytest.raises(MemoryError) as traced:
        rmm.DeviceBuffer(size=TOO_MUCH)
    assert (traced.type, str(traced.value)) == (untraced.type, str(untraced.value))
    (failure,) = rec.events.query("action == 'failure'").itertuples()
    assert (failure.nbytes, failure.source) == (TOO_MUCH, "rmm.DeviceBuffer(size=TOO_MUCH)")


@pytest.mark.parametrize("enabled_before", [False, True])
def test_rmm_statistics_keep_working(base, enabled_before):
    if enabled_before:
        rmm.statistics.enable_statistics()
    with gpudebug.record() as rec:
        with rmm.statistics.statistics():
            buffer = rmm.DeviceBuffer(size=4096)
            assert rmm.statistics.get_statistics().current_bytes == 4096
        del buffer
        assert (rmm.statistics.get_statistics() is not None) == enabled_before
    row = rmm_row(rec)
    assert (row.allocations, row.frees, row.peak_bytes) == (1, 1, 4096)


def test_a_resource_set_by_the_code_is_followed_and_stays(base):
    with gpudebug.record() as rec:
        limited = rmm.mr.LimitingResourceAdaptor(rmm.mr.get_current_device_resource(), 1 << 20)
        rmm.mr.set_current_device_resource(limited)
        rmm.DeviceBuffer(size=512)
    assert rmm.mr.get_current_device_resource() is limited
    assert limited.get_upstream() is base
    assert rmm_row(rec).allocations == 1


def test_a_setter_imported_earlier_is_noticed(base):
    setter, other = rmm.mr.set_current_device_resource, base_resource()
    with gpudebug.record() as rec:
        setter(other)
    assert rmm.mr.get_current_device_resource() is other
    assert (
        only(
            rec, "not_checked", "RMM on cuda:0 was not traced after its resource was replaced"
        ).severity
        == "note"
    )


def test_threads_and_nested_recordings(base):
    with gpudebug.record() as outer:
        with gpudebug.record() as inner:
            thread = threading.Thread(target=lambda: rmm.DeviceBuffer(size=256))
            thread.start()
            thread.join()
        rmm.DeviceBuffer(size=256)
    assert (rmm_row(inner).allocations, rmm_row(outer).allocations) == (1, 2)
    assert set(inner.events.query("allocator == 'rmm'")["thread"]) == {thread.native_id}


@pytest.mark.parametrize("pooled", [False, True])
def test_cupy_through_rmm_counts_each_block_once(cp, base, pooled):
    def from_rmm(nbytes):
        buffer = rmm.DeviceBuffer(size=nbytes)
        return cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(buffer.ptr, nbytes, buffer, 0), 0)

    on_top = cp.cuda.MemoryPool(from_rmm)
    cp.cuda.set_allocator(on_top.malloc if pooled else from_rmm)
    with gpudebug.record() as rec:
        cp.empty(1024, "u1")
    on_top.free_all_blocks()
    (device,) = rec.summary("device").query("device == 'cuda:0'").itertuples()
    assert (device.allocations, device.peak_bytes, device.end_bytes) == (1, 1024, 0)


def test_a_free_while_an_exception_unwinds_keeps_the_exception(base):
    """As when C++ drops a column or a tensor, since it does not set Python's error aside."""
    unwinding = cuda_on_host.compile_library("""
        #include <Python.h>
        void call_during(PyObject *error, PyObject *function, PyObject *args) {
            PyErr_SetNone(error);
            Py_XDECREF(PyObject_Call(function, args, NULL));
        }
    """)
    with gpudebug.record() as rec:
        tapped = rmm.pylibrmm.memory_resource.get_current_device_resource()
        block = (tapped.allocate(256), 256, rmm.pylibrmm.stream.DEFAULT_STREAM)
        with pytest.raises(ZeroDivisionError):
            arguments = (ZeroDivisionError, tapped.tap.deallocate, block)
            unwinding.call_during(*map(ctypes.py_object, arguments))
    assert (rmm_row(rec).frees, rmm_row(rec).end_bytes) == (1, 0)


def test_importing_rmm_inside_the_recording():
    printed = run_python("""
        import gpudebug
        from tests.support.rmm_on_host import base_resource
        with gpudebug.record() as rec:
            import rmm
            rmm.mr.set_current_device_resource(base_resource())
            kept = rmm.DeviceBuffer(size=2048)
        print(rec.summary().query("allocator == 'rmm'").end_bytes.item())
    """)
    assert printed == "2048"


@pytest.mark.gpu
def test_reinitialize_with_a_pool_under_cupy_and_torch():
    printed = run_python("""
        import cupy, gpudebug, rmm, torch
        from rmm.allocators.cupy import rmm_cupy_allocator
        from rmm.allocators.torch import rmm_torch_allocator
        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
        cupy.cuda.set_allocator(rmm_cupy_allocator)
        with gpudebug.record() as rec:
            rmm.reinitialize(pool_allocator=True, initial_pool_size=1 << 26)
            a = cupy.ones(1 << 20, "u1")
            with cupy.cuda.Stream() as stream:
                b = cupy.ones(1 << 21, "u1")
            t = torch.ones(1 << 22, dtype=torch.uint8, device="cuda")
        (row,) = rec.summary().query("device == 'cuda:0'").itertuples()
        assert stream.ptr in set(rec.events["stream"]) and "fault" not in rec.report(), rec.report()
        ones = int(a.sum()) + t.sum().item()
        print(row.allocator, row.end_bytes >> 20, row.reserved_bytes >> 20, ones >> 20)
    """)
    assert printed == "rmm 7 64 5"
