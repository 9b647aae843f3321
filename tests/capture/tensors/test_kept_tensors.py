"""What is recorded of each call, and what it costs."""

import numpy as np
import pytest

from gpudebug.analysis.tensors.nonfinite import calls
from gpudebug.capture.calls import _taps
from gpudebug.capture.tensors import log, meter
from gpudebug.recording import Recording
from tests.support.findings import only
from tests.support.notes import notes
from tests.support.traced_calls import traced

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
THREE_LINES = "a = np.arange(4.0)\nb = np.exp(a)\nc = b - a"


def run(source, **options):
    result = traced(source, before="import numpy as np", tensors=True, **options)
    assert result.error is None
    rec = Recording(result.trace)
    assert not notes(rec, "fault")
    return rec


@pytest.fixture(params=["c", "python"])
def passes(request, monkeypatch):
    """Runs a cell, and counts the passes over arrays that C or else Python makes."""
    sizes, real = [], calls.host_statistics
    monkeypatch.setattr(calls, "host_statistics", lambda a: sizes.append(a.ndim) or real(a))

    def count(source):
        start = _taps.passes()
        rec = run(source, keep_every=10**6 * (request.param == "python"))
        return rec, _taps.passes() - start + sum(map(bool, sizes))

    return count


def test_a_row_per_input_and_output():
    rec = run("a = np.array([3.0, 0.0, -4.0])\nfor _ in range(2):\n    s = (a * a).sum()")
    table = rec.tensors
    rows = list(zip(table["op"], table["io"], table["slot"], table["step"], strict=True))
    assert rows[:6] == [
        *[("array", "output", 0, 0), ("mul", "input", 0, 0), ("mul", "input", 1, 0)],
        *[("mul", "output", 0, 0), ("sum", "input", 0, 0), ("sum", "output", 0, 0)],
    ]
    assert rows[-1] == ("sum", "output", 0, 1)
    first = table.iloc[0]
    assert first[["min", "max", "l2_norm", "zero_count", "lineno"]].tolist() == [-4, 3, 5, 1, 1]
    assert (table.iloc[-1]["shape"], table.iloc[-1]["mean"]) == ((), 25)
    assert set(table["call_id"]) <= set(rec.calls["call_id"])
    assert not table["kept"].any()


def test_one_pass_per_version(passes):
    rec, count = passes("a = np.ones(5)\nfor _ in range(9):\n    a.max()\na[:2] += 1\na.max()")
    assert count <= 6  # ones, a[:2] before and after, a again; two at the end
    assert rec.tensors.query("op == 'max' and io == 'input'")["max"].tolist() == [1] * 9 + [2]


def test_indexing_a_large_array_that_keeps_changing_does_not_measure_it_each_time(passes):
    rec, _ = passes("a = np.ones((200, 1000))\nfor i in range(1, 30):\n    a[i] = a[i - 1] * 2")
    whole = rec.tensors.query("op == 'getitem' and io == 'input'")
    assert whole["max"].notna().sum() == 1 + meter.RATIONED_PASSES
    assert whole["note"].iloc[-1].startswith("not measured again")


@pytest.mark.parametrize(
    ("options", "ops"),
    [
        ({"keep": "exp"}, {"exp"}),
        ({"keep": ["np.Exp", "subtract"]}, {"exp", "sub"}),
        ({"keep_line": 3}, {"sub"}),
        ({"keep_every": 2}, {"arange", "sub"}),
        ({"keep_all": True}, {"arange", "exp", "sub"}),
    ],
)
def test_selecting_calls(options, ops):
    rec = run(THREE_LINES, **options)
    whole_calls = rec.tensors.groupby("op")["kept"].all()
    assert set(whole_calls.index[whole_calls]) == ops
    a = np.arange(4.0)
    expected = [a, a, np.exp(a), np.exp(a), a, np.exp(a) - a]
    for label in rec.tensors.query("kept").index:
        np.testing.assert_array_equal(rec.tensor(label), expected[label])


def test_a_choice_that_matches_nothing_is_reported():
    report = run(THREE_LINES, keep="epx", keep_line=9).report()
    assert "--keep epx matched no call" in report
    assert "--keep-line 9 matched no call" in report


def test_the_budget_holds_and_leaves_room_for_the_first_nan(cache_dir):
    source = "a = np.ones(10_000)\nfor i in range(30):\n    a = a + 1\nb = np.log(-a)"
    rec = run(source, keep_all=True, tensor_budget="1MB")
    on_disk = sum(path.stat().st_size for path in cache_dir.rglob("*.dump"))
    assert 700_000 < on_disk <= 1_000_000
    assert np.isnan(rec.tensor(rec.first_nonfinite().name)).all()
    assert only(rec, "lost_data", "--tensor-budget").severity == "warning"


def test_a_selected_input_too_large_to_copy_is_kept_before_it_is_overwritten(monkeypatch):
    monkeypatch.setattr(meter, "MAX_HOST_COPY_BYTES", 0)
    rec = run("a = np.ones(3)\na += 1\na /= 0", keep_line=2)
    assert [rec.tensor(label)[0] for label in (1, 2)] == [1, 2]
    rec = run("a = np.ones(3)\na /= 0", keep="exp")
    assert rec.first_nonfinite().input_values == (None,)
    assert "overwrote" in rec.tensors["note"][1]


def test_a_long_loop_is_sampled_but_its_nan_is_found(monkeypatch):
    monkeypatch.setattr(log, "FULL_CALLS", 200)
    monkeypatch.setattr(log, "STRETCH_CALLS", 10)
    rec = run("a = np.ones(1)\nfor i in range(3000):\n    b = a / (2777 - i)")
    assert rec.tensors["call_id"].nunique() < 350
    assert rec.first_nonfinite().step == 2777
    assert only(rec, "not_checked", "only a sample").severity == "note"


def test_arrays_without_numbers_and_odd_arrays_are_harmless():
    rec = run(
        "a = np.array(['a', 'b']) == 'a'\n"
        "b = np.array([None, 1]).astype(float)\n"
        "c = np.ma.masked_invalid(b) + 1\n"
        "d = np.zeros(2, [('x', 'f4')])\nd['x'] = 1\n"
        "e = np.zeros((0, 3)).sum(0)\n"
        "f = np.arange(3).astype('>f4')[::-1] * 1j\n"
        "g = np.zeros(2); g.flat[0] = 1",
        keep_all=True,
    )
    assert "came in with an input" in rec.first_nonfinite().explanation
