"""A kernel really faults here, and the stand-in reports it at the next wait, as a card does."""

import pytest

from gpudebug import Recording
from gpudebug.capture.calls import special_calls
from gpudebug.cuda_errors import STICKY, sticky_in, sticky_raised
from tests.support.findings import alarms, only
from tests.support.traced_calls import traced

pytestmark = pytest.mark.usefixtures("computing")

BEFORE = """
import cupy as cp
scale = cp.RawKernel('''
extern "C" __global__ void scale(float* x, float factor, long long stride) {
    x[threadIdx.x * stride] *= factor;
}''', "scale")
x = cp.asarray(np.ones(32, np.float32))
near, far = (x, np.float32(2), np.int64(1)), (x, np.float32(2), np.int64(1 << 50))
"""
FAULT = "scale((1,), (32,), near)\nscale((1,), (32,), far)\nunrelated = np.ones(3) + 1\n"
CAUGHT = "try:\n    x.get()\nexcept RuntimeError:\n    pass\n"


@pytest.fixture
def run(cp, host_cuda):
    def run(source, **options):
        try:
            return traced(source, BEFORE, **options)
        finally:
            host_cuda.reset()

    return run


def test_each_code_is_known_by_what_the_libraries_say(cp):
    for code, sticky in STICKY.items():
        error = cp.cuda.runtime.CUDARuntimeError(code)
        name, _, text = str(error).partition(": ")
        assert name == sticky.name
        assert sticky_raised(error) == sticky_in(str(error)) == sticky
        assert sticky_in(f"CUDA error: {text}") == sticky  # as PyTorch words it
    assert not sticky_raised(cp.cuda.runtime.CUDARuntimeError(2))
    assert not sticky_in("ValueError: misaligned address")


@pytest.mark.parametrize(
    ("ending", "options", "said", "raises"),
    [
        ("x.get()", {}, "line 4", "CUDARuntimeError"),
        ("x.get()", {"tensors": True}, "line 4", "CUDARuntimeError"),
        (CAUGHT, {}, "line 5", "NoneType"),
        ("", {}, "No traced call raised", "NoneType"),
    ],
)
def test_the_report_leads_with_the_kernel(run, ending, options, said, raises):
    done = run(FAULT + ending, **options)
    assert type(done.error).__name__ == raises and "unrelated" in done.namespace
    rec = Recording(done.trace)
    first = rec.findings.iloc[0]
    assert (first.kind, first.op, first.lineno) == ("cuda_error", "scale", 2)
    assert done.log.calls[first.call_id].site.lineno == 2
    assert "made an illegal access: CUDA error 700" in first.message and said in first.message
    assert alarms(rec).count(("error", "cuda_error")) == 1
    assert ("error", "exception") not in alarms(rec)


def test_the_kernel_is_named_when_its_outputs_are_too_large_to_save(run, monkeypatch):
    monkeypatch.setattr(special_calls, "MOST_OUTPUT_BYTES", 0)
    assert only(Recording(run(FAULT).trace), "cuda_error").op == "scale"


def test_another_error_after_the_fault_is_reported_too(run):
    rec = Recording(run(f"{FAULT}{CAUGHT}{{}}[0]").trace)
    assert alarms(rec) == [("error", "cuda_error"), ("error", "exception")]


@pytest.mark.parametrize("ending", ["scale((1,), (32,), near)", "y = x"])
def test_a_sound_kernel_is_not_blamed_for_earlier_work(run, ending):
    source = f"scale((1,), (32,), near)\nexec('scale((1,), (32,), far)')\n{ending}"
    assert only(Recording(run(source).trace), "cuda_error").op != "scale"


@pytest.mark.parametrize("ending", ["x.get()", CAUGHT, ""])
def test_a_replay_that_meets_another_code_is_the_same_failure(
    run, export, host_cuda, monkeypatch, ending
):
    def as_717(machine, code):
        vars(machine)["delayed_error"] = code and 717

    delayed = property(lambda machine: vars(machine)["delayed_error"], as_717)
    monkeypatch.setattr(type(host_cuda), "delayed_error", delayed, raising=False)
    trace = run(FAULT + ending).trace
    written = export(trace, synchronize=True, reduce=True)
    culprit = only(Recording(trace), "cuda_error", "error 717").call_id
    assert (written.verdict.status, written.verdict.call_id) == ("same failure", culprit)
    assert "error 700" in written.verdict.text and "error 717" in written.verdict.text
    assert "unrelated" not in written.path.read_text()


@pytest.mark.parametrize("synchronize", [True, False])
def test_a_fault_that_does_not_repeat_gets_the_full_runs_verdict(
    cp, host_cuda, export, synchronize
):
    source = "scale((1,), (32,), near)\nunrelated = np.ones(3)\nhost.delayed_error = 702\nx.get()"
    trace = traced(source, BEFORE, {"host": host_cuda}).trace
    host_cuda.reset()
    written = export(trace, synchronize=synchronize, reduce=True)
    assert written.verdict.status == "differs" and "not reduced" in written.summary
    assert "unrelated" in written.path.read_text()
