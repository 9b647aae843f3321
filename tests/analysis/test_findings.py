"""`rec.findings` is what the report says."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpudebug
from gpudebug import Recording
from gpudebug.analysis.findings import Kind
from gpudebug.capture.probes.unseen import UnseenProbe
from gpudebug.store.tables.context import NOTES
from gpudebug.views.findings import FINDINGS
from tests.support.findings import alarms, only
from tests.support.traces import make_trace

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/fixtures/recordings"
EVENTS = [("+", 1, 5000, 1)]


def normalise(x):
    return x / x.sum()


def ended_by(name, message, status="error"):
    error = {"type": name, "message": message, "filename": "In[1]", "lineno": 2}
    return Recording(make_trace(EVENTS, source="a\nb", status=status, error=error))


@pytest.fixture(params=["version_1", "demo_on_h200", "rmm", "npz", "nothing", "died", "new"])
def rec(request, tmp_path):
    match request.param:
        case "rmm":
            return gpudebug.load(Recording(make_trace(EVENTS)).export(tmp_path / "log.csv")[0])
        case "npz":
            np.savez(tmp_path / "a.npz", logits=np.array([1, np.inf]))
            return gpudebug.load(tmp_path / "a.npz")
        case "nothing":
            return Recording(make_trace([], pools=[]))
        case "died":
            return Recording(make_trace(EVENTS, status="unfinished", title="\udcff\x1b.py"))
        case "new":
            with gpudebug.record(tensors=True) as made, np.errstate(all="ignore"):
                normalise(np.zeros(2))
            return made
    return gpudebug.load(RELEASED / f"{request.param}.gpudebug")


def test_the_table_says_exactly_what_the_report_says(rec):
    table = rec.findings
    is_covered = table["kind"].isin(["calls", "coverage"])  # these share a line
    covered = table["message"][is_covered].str.split("\n")
    said = [*"\n".join(table["message"][~is_covered]).split("\n"), " ".join(covered.str[0])]
    said = [*filter(None, said), *(line for lines in covered for line in lines[1:])]
    said += [f"Next: {step}" for step in table["next_step"] if step]
    report = rec.report().encode(errors="backslashreplace").decode()
    assert sorted(said) == sorted(filter(None, report.split("\n")))
    assert table["severity"].map({"error": 0, "warning": 1, "note": 2}).is_monotonic_increasing
    assert table.dtypes.equals(FINDINGS.frame(FINDINGS.build([])).dtypes)
    assert list(table) == [
        *("severity", "kind", "message", "next_step", "filename", "lineno", "op", "call_id", "step")
    ]


def test_released_recordings_have_findings_with_their_places():
    rec = gpudebug.load(RELEASED / "version_1.gpudebug")
    errors = rec.findings.query("severity == 'error'")
    assert errors[["kind", "filename", "lineno", "op"]].values.tolist() == [
        ["out_of_memory", "In[3]", 7, "cupy.empty"],
        ["nan", "In[3]", 6, "truediv"],
    ]
    assert rec.calls["op"][errors["call_id"]].tolist() == errors["op"].tolist()
    assert errors["step"].isna().all() and only(rec, "exception").severity == "note"
    growth = only(gpudebug.load(RELEASED / "demo_on_h200.gpudebug"), "growth")
    assert (growth.severity, growth.lineno, growth.op) == ("warning", 26, "")
    assert pd.isna(growth.call_id) and growth.next_step.startswith("keep a .copy()")


@pytest.mark.parametrize("options", [{}, {"tensors": True}, {"api": True, "max_calls": 1}])
def test_a_healthy_run_has_only_notes(options):
    with gpudebug.record(**options) as rec:
        normalise(np.ones(8))
    assert alarms(rec) == [] and "coverage" in set(rec.findings["kind"])
    if "max_calls" in options:
        assert only(rec, "not_checked", "--max-calls").severity == "note"


def test_stopping_at_a_nan_is_one_error():
    stops = pytest.raises(gpudebug.NonFiniteError)
    with stops, gpudebug.record(stop_on_nan=True) as rec, np.errstate(all="ignore"):
        normalise(np.zeros(2))
    assert alarms(rec) == [("error", "nan")]
    assert only(rec, "nan").lineno == normalise.__code__.co_firstlineno + 1


@pytest.mark.parametrize(
    ("name", "message", "kind"),
    [
        ("KeyError", "'cuda'", "exception"),
        ("KeyError", "'cudaErrorIllegalAddress'", "exception"),
        ("SystemExit", "4", "exception"),
        ("CUDARuntimeError", "cudaErrorIllegalAddress: an illegal memory access", "cuda_error"),
        ("CUDADriverError", "CUDA_ERROR_LAUNCH_FAILED: unspecified launch failure", "cuda_error"),
        ("RuntimeError", "CUDA error: device-side assert triggered\nMore advice.", "cuda_error"),
        ("CUBLASError", "CUBLAS_STATUS_EXECUTION_FAILED", "cuda_error"),
        ("CUDARuntimeError", "cudaErrorMemoryAllocation: out of memory", "out_of_memory"),
    ],
)
def test_what_ended_the_code_is_one_error(name, message, kind):
    rec = ended_by(name, message)
    assert alarms(rec) == [("error", kind)]
    assert rec.findings.iloc[0][["filename", "lineno"]].tolist() == ["In[1]", 2]


def test_a_cuda_error_names_the_call_that_raised_it(cp):
    def choose_a_gpu():
        cp.cuda.Device(99).use()

    with pytest.raises(cp.cuda.runtime.CUDARuntimeError), gpudebug.record(api=True) as rec:
        choose_a_gpu()
    error = only(rec, "cuda_error", "cudaErrorInvalidDevice")
    assert "earlier line" not in error.message and not error.next_step
    assert error.op == "use" and rec.calls["op"][error.call_id] == error.op, rec.calls


@pytest.mark.parametrize("named_as_cause", [False, True])
def test_a_cuda_error_is_found_beneath_the_one_that_wraps_it(cp, named_as_cause):
    with pytest.raises(ValueError), gpudebug.record() as rec:
        try:
            cp.cuda.Device(99).use()
        except RuntimeError as error:
            if named_as_cause:
                raise ValueError("no such GPU") from error
            raise ValueError("no such GPU")  # noqa: B904
    assert alarms(rec) == [("error", "cuda_error"), ("error", "exception")]
    assert "cudaErrorInvalidDevice" in only(rec, "cuda_error").message


@pytest.mark.parametrize("caught", [False, True])
def test_an_exception_names_the_call_that_raised_it_and_no_other(caught):
    def invert():
        try:
            np.linalg.inv(np.zeros((2, 2)))
        except np.linalg.LinAlgError:
            if not caught:
                raise
        raise np.linalg.LinAlgError("Singular matrix")

    with pytest.raises(np.linalg.LinAlgError), gpudebug.record(api=True) as rec:
        invert()
    error = only(rec, "exception")
    if caught:
        assert error.op == "" and pd.isna(error.call_id)
    else:
        assert error.op == rec.calls["op"][error.call_id] == "numpy.linalg.inv"


@pytest.mark.parametrize(
    ("values", "expected"),
    [([np.nan, np.nan], [("warning", "nan")]), ([np.nan, 1.0], []), ([np.inf], [])],
)
def test_a_vital_that_is_nan_throughout_is_a_warning(values, expected):
    with gpudebug.record() as rec:
        for value in values:
            gpudebug.set_vital("Train", "loss", value)
    assert alarms(rec) == expected


def test_an_interrupt_is_a_warning_and_a_dead_process_an_error():
    assert alarms(ended_by("KeyboardInterrupt", "", "interrupted")) == [("warning", "interrupted")]
    assert alarms(Recording(make_trace(EVENTS, status="unfinished"))) == [("error", "crash")]


@pytest.mark.parametrize("meta", [{"dropped_events": 7}, {"write_error": "No space left"}])
def test_lost_events_are_a_warning(meta):
    assert alarms(Recording(make_trace(EVENTS, **meta))) == [("warning", "lost_data")]


def test_a_fault_of_ours_is_a_warning(monkeypatch):
    monkeypatch.setattr(UnseenProbe, "stop", lambda *_: 1 / 0)
    with gpudebug.record() as rec:
        pass
    assert alarms(rec) == [("warning", "internal_error")]
    assert "ZeroDivisionError" in rec.findings["message"][0]


@pytest.mark.parametrize(("note", "kind"), [("unseen", "not_checked"), ("of_the_future", "info")])
def test_other_notes_are_notes(note, kind):
    tables = {NOTES.name: NOTES.build([{"kind": note, "text": "Text."}] * 2)}
    found = only(Recording(make_trace(EVENTS, tables=tables)), kind)
    assert (found.severity, found.message, found.filename) == ("note", "Text.", "")
    assert pd.isna(found.lineno)


def test_the_reference_lists_each_kind_once():
    table = (ROOT / "docs/reference.md").read_text().split("| Kind |")[1].split("\n\n")[0]
    first_cells = " ".join(row.split("|")[1] for row in table.splitlines()[2:])
    assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(Kind)
