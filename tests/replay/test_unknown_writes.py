"""Reducing keeps the writes that no list foretold, and checks its target in full."""

from dataclasses import replace

import numpy as np
import pytest

from gpudebug.replay import export as exporting
from gpudebug.replay.survey import Survey
from gpudebug.store.calls import Release, read_calls
from tests.support.traced_calls import traced

BEFORE = "from scipy.linalg import blas\nimport scipy.linalg"
# Item 77 is in no sample of 32, and 1,000,000 items are past what is hashed while tracing.
WRITES = {
    "dscal": "blas.dscal(5.0, y)",
    "daxpy": "blas.daxpy(np.ones(len(y)), y)",
    "a falsy flag": "np.nan_to_num(y, copy=0)",
    "a positional flag": "y[70:80].byteswap(1)",
    "scratch space": "np.median(y[70:80], overwrite_input=np.True_)",
    "an unbound method": "np.ndarray.__ipow__(y[77:79], 2)",
}


def cell(write, size=4000):
    return [
        f"y = np.arange({size}.0)[::-1].copy()",
        "y[77] = np.nan",
        "other = np.ones(3) * 2",
        write,
        "total = np.cumsum(np.isnan(y)) + y",
        "y[:] = 0",
    ]


def expected(lines):
    namespace = {"np": np}
    exec("\n".join([BEFORE, *lines]), namespace)
    return namespace["total"]


@pytest.mark.parametrize("name", WRITES)
def test_a_variable(replay, name):
    lines = cell(WRITES[name], 100_000)
    done = replay("\n".join(lines), BEFORE, reduce="total")
    assert done.variables()["total"].tobytes() == expected(lines).tobytes()
    assert "other" not in done.code


@pytest.mark.parametrize("by", ["name", "call id"])
def test_a_local_variable_is_checked_in_full(export, by):
    lines = cell("np.nan_to_num(y, copy=0)")
    trace = traced("def f():\n    " + "\n    ".join(lines) + "\nf()").trace
    target = "total" if by == "name" else read_calls(trace).calls[-2].id
    written = export(trace, reduce=target)
    assert written.verdict.status == "same results" and "1 final array" in written.verdict.text
    assert "nan_to_num" in written.path.read_text()


def test_a_target_with_no_checksum_is_compared_with_a_run_of_all_the_calls(replay):
    source = "y = np.ones(4000)\ny[77] = np.nan\nnp.nan_to_num(y, copy=0)\nnp.sin(y)\ny += 1"
    done = replay(source, reduce=3)
    assert "nan_to_num" in done.code and "compare_object(" in done.code
    assert "its value in a run of all the calls" in done.written.summary


def test_a_target_that_could_only_be_sampled_is_named(replay, monkeypatch):
    monkeypatch.setattr(exporting, "survey", lambda *_: Survey())
    done = replay("y = np.ones(4000)\nnp.sin(y)\ny += 1", reduce=1, expect="same in part")
    assert done.verdict.unchecked == ("the result of call 1",)


def test_one_wrong_item_in_a_local_variable_is_found(export):
    trace = traced("def f():\n    x = np.ones(4000)\n    x[77] = 2\nf()").trace
    log = read_calls(trace)
    assert any(type(step) is Release and step.crc32 for step in log.steps)
    log.calls[1].args = (*log.calls[1].args[:2], 3)
    assert export(trace, reduce="x").verdict.status == "differs"


def test_a_write_after_the_target_is_not_taken_for_a_difference(replay):
    source = "y = np.full(50, np.nan)\nz = y + 1\nnp.nan_to_num(y, copy=0)"
    assert "nan_to_num" not in replay(source, reduce="z").code


def test_a_failure_gets_the_inputs_that_it_had(replay):
    source = "y = np.ones(900)\ny[77] = np.nan\nnp.nan_to_num(y, copy=0)\nnp.ones(2)\ny.reshape(7)"
    done = replay(source, reduce=True, expect="same failure")
    assert "nan_to_num" in done.code and done.written.calls == 4


def test_starting_later(replay):
    lines = cell("np.nan_to_num(y, copy=0)")
    done = replay("\n".join(lines), start_at=7)
    assert done.variables()["total"].tobytes() == expected(lines).tobytes()


@pytest.mark.cupy
def test_on_a_device(replay, cp, computing):
    source = "y = cp.asarray([1.0, np.nan])\ncp.nan_to_num(y, copy=0)\ncp.empty(2)\nz = y.copy()"
    done = replay(source, "import cupy as cp", reduce="z")
    assert "nan_to_num" in done.code and "empty" not in done.code


def test_a_recording_that_cannot_vouch_for_an_object_says_so(export):
    trace = traced("m = np.ma.masked_less([1, 2], 2)\np = np.polynomial.Polynomial([1, 2])").trace
    log = read_calls(trace)
    log.finals[:] = [replace(final, checksum=None) for final in log.finals]
    log.unchecked = None  # as in a recording from before objects were compared
    assert export(trace).verdict.unchecked == ("the mask of m", "p")
