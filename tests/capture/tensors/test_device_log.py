"""Batches, copies and the rules of a real GPU. Results are worked out by NumPy and uploaded."""

import itertools
import threading

import numpy as np
import pytest

import gpudebug
from gpudebug.capture import session
from gpudebug.capture.calls.observer import ObservedCall, Operand
from gpudebug.capture.muting import muted
from gpudebug.capture.probes.tensors import TensorProbe
from gpudebug.capture.tensors import log, workspace
from gpudebug.errors import NonFiniteError
from gpudebug.store.calls import Form, Site, Target
from tests.support import cuda_on_host
from tests.support.notes import notes


class Calls:
    """Plays the tracer's part."""

    def __init__(self, cp):
        self.cp, self.ids, self.call_ids, self.versions = (
            cp,
            itertools.count(),
            itertools.count(),
            {},
        )

    def new(self, values):
        array = self.cp.asarray(values)
        self.versions[id(array)] = [next(self.ids), 0]
        return array

    def operand(self, array, written=False):
        object_id, version = self.versions[id(array)]
        return Operand(array, object_id, object_id, version, written)

    def run(self, name, inputs, result, in_place=False):
        observer = session.active[-1].probe(TensorProbe).observer
        operands = [self.operand(each, in_place and each is inputs[0]) for each in inputs]
        call_id = next(self.call_ids)
        site, target = Site("cell", call_id + 1), Target(Form.OPERATOR, name)
        call = ObservedCall(call_id, target, site, operands, None, list(inputs), {}, True)
        with muted():
            observer.before(call)
        if in_place:
            output = inputs[0]
            output.set(result)
            self.versions[id(output)][1] += 1
        else:
            output = result if isinstance(result, self.cp.ndarray) else self.new(result)
        call.outputs.append(self.operand(output, in_place))
        with muted():
            observer.after(call)
        return output


@pytest.fixture
def calls(cp, computing, monkeypatch):
    probes = [kind for kind in session.probe_types() if kind.__name__ != "CallsProbe"]
    monkeypatch.setattr(session, "probe_types", lambda: probes)
    monkeypatch.setattr(log, "BATCH_NS", 10**12)
    return Calls(cp)


def floats(*values):
    return np.array(values, np.float32)


def made(machine, name):
    return sum(called == name for called, _ in machine.calls)


def test_the_first_nan_keeps_its_tensors_though_they_are_gone_by_the_fetch(calls):
    with gpudebug.record(tensors=True) as rec:
        x = calls.run("sub", [calls.new(floats(3, 1, 4))], floats(1, -1, 2))
        calls.run("log", [x], floats(0, np.nan, 0.5), in_place=True)
        calls.run("mul", [x], floats(0, np.nan, 1), in_place=True)
        assert len(rec.tensors) == 0
    row = rec.first_nonfinite()
    assert (row.op, row.device, row.first_index, row.input_values) == ("log", "cuda:0", (1,), (-1,))
    np.testing.assert_array_equal(rec.tensor(row.name - 1), floats(1, -1, 2))
    np.testing.assert_array_equal(rec.tensor(row.name), floats(0, np.nan, 0.5))
    assert rec.tensors["max"].tolist() == [4, 2, 2, 0.5, 0.5, 1]
    assert not notes(rec, "fault", "dropped")


def test_tensors_too_large_to_copy_are_read_while_they_are_there(calls):
    values = np.ones(workspace.TOTAL_BYTES // 4, np.float32)
    result = values.copy()
    values[-5], result[-5] = -2, np.nan
    with gpudebug.record(tensors=True) as rec:
        calls.run("sqrt", [calls.new(values)], result)
    row = rec.first_nonfinite()
    assert (row.first_index, row.input_values) == ((len(values) - 5,), (-2,))
    np.testing.assert_array_equal(rec.tensor(row.name), result)


def test_stop_on_nan_does_not_wait_for_a_batch(calls):
    with gpudebug.record(stop_on_nan=True), pytest.raises(NonFiniteError, match="input 0 was -1"):
        calls.run("log", [calls.new(floats(-1))], floats(np.nan))


def test_one_pass_per_version_and_few_waits(calls, host_cuda):
    with gpudebug.record(tensors=True) as rec:
        x = calls.new(floats(1, 2))
        for _ in range(2 * log.BATCH_CALLS):
            calls.run("add", [x, x], floats(2, 4))
    assert made(host_cuda, "launchKernel") == 1 + 2 * log.BATCH_CALLS
    assert made(host_cuda, "streamSynchronize") <= 5
    assert len(rec.tensors) == 6 * log.BATCH_CALLS


def test_scratch_memory_is_bounded_unrecorded_and_given_back(calls, host_cuda, pool):
    x = calls.new(floats(1))
    blocks = set(host_cuda.blocks)
    with gpudebug.record(tensors=True, keep_all=True) as rec:
        calls.run("neg", [x], x)
        ours = [size for at, (_, size, *_) in host_cuda.blocks.items() if at not in blocks]
    assert sorted(ours) == [4 * 2**20, 32 * 2**20]
    assert set(host_cuda.blocks) == blocks
    assert (len(rec.events), pool.total_bytes()) == (0, 512)


@pytest.mark.parametrize(("free_mib", "measured"), [(8, True), (1, False)])
def test_a_full_device(calls, host_cuda, free_mib, measured):
    x, y = calls.new(floats(-1)), calls.new(floats(np.nan))
    host_cuda.capacity[0] = host_cuda.used() + free_mib * 2**20
    with gpudebug.record(tensors=True) as rec:
        calls.run("log", [x], y)
    assert rec.tensors["nan_count"].notna().all() == measured
    if measured:
        assert rec.first_nonfinite().input_values == (-1,)
    else:
        assert "no room" in notes(rec, "dropped")[0]


def test_nothing_goes_into_a_graph(calls, cp, host_cuda):
    x, y, z = (calls.new(floats(1)) for _ in range(3))
    with gpudebug.record(tensors=True) as rec, cp.cuda.Stream(non_blocking=True) as stream:
        calls.run("neg", [x], y)
        stream.begin_capture()
        for _ in range(log.BATCH_CALLS + 1):
            calls.run("neg", [y], z)
        stream.end_capture()
    assert host_cuda.captured == []
    assert rec.tensors["max"].notna().tolist()[:4] == [True, True, False, False]
    assert "capturing" in rec.tensors["note"].iloc[-1]
    assert not notes(rec, "fault", "dropped")


def test_nothing_is_freed_while_a_capture_outlasts_the_recording(calls, cp, host_cuda):
    x, y = calls.new(floats(1)), calls.new(floats(2))
    with cp.cuda.Stream(non_blocking=True) as stream:
        with gpudebug.record(tensors=True) as rec:
            calls.run("neg", [x], y)
            rec.flush()
            stream.begin_capture()
            held = host_cuda.used()
        assert host_cuda.used() == held
        stream.end_capture()


def test_no_call_follows_a_sticky_error_and_fetched_statistics_stay(calls, host_cuda):
    x, y = calls.new(floats(1)), calls.new(floats(2))
    with gpudebug.record(tensors=True) as rec:
        calls.run("neg", [x], y)
        rec.flush()
        host_cuda.sticky_error = cuda_on_host.ILLEGAL_ADDRESS
        calls.run("neg", [y], x)
        host_cuda.calls.clear()
        calls.run("neg", [x], y)
    assert not host_cuda.calls
    assert rec.tensors["max"].tolist()[:2] == [1, 2]
    assert "cudaErrorIllegalAddress" in notes(rec, "dropped")[0]


def test_a_cell_that_ends_in_a_sticky_error_is_not_fetched(calls, cp, host_cuda):
    x, y = calls.new(floats(1)), calls.new(floats(2))
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError), gpudebug.record(tensors=True) as rec:
        calls.run("neg", [x], y)
        host_cuda.calls.clear()
        raise cp.cuda.runtime.CUDARuntimeError(cuda_on_host.ILLEGAL_ADDRESS)
    assert not host_cuda.calls
    assert len(rec.tensors) == 2


def test_an_array_is_read_after_its_last_writer(calls, cp, host_cuda):
    with gpudebug.record(tensors=True):
        with cp.cuda.Stream(non_blocking=True):
            x = calls.run("ones", [], floats(1))
            calls.run("neg", [x], floats(-1))
            assert made(host_cuda, "streamWaitEvent") == 0
        calls.run("neg", [x], floats(-1))
    assert made(host_cuda, "streamWaitEvent") == 1


def test_only_the_arrays_device_and_the_users_thread_are_used(calls, cp, host_cuda):
    cp.cuda.runtime.setDevice(1)
    try:
        with gpudebug.record(tensors=True) as rec:
            calls.run("neg", [calls.new(floats(1))], floats(-1))
        assert host_cuda.contexts == {1}
        assert {thread for _, thread in host_cuda.calls} == {threading.get_ident()}
    finally:
        cp.cuda.runtime.setDevice(0)
    assert set(rec.tensors["device"]) == {"cuda:1"}
