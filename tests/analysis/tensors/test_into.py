"""`--into`, which checks the calls inside a library."""

import importlib

import pytest

import gpudebug
from gpudebug.errors import UsageError
from gpudebug.store.filenames import is_user_file
from tests.support.findings import alarms, only
from tests.support.real_libraries import DATA, METRIC, MIXED, OWN_CLASSES, SCIPY
from tests.support.traced_calls import checked

pytestmark = pytest.mark.examples


def test_with_into_it_is_the_line_where_the_library_fills_it_in():
    source = "y = optimize.curve_fit(lambda x, a, b: a * x + 0 * b, w, w + [0, 1, 0])"
    finding = only(checked(source, SCIPY, into="scipy.optimize"), "inf", "It reached `y[1]`")
    assert finding.severity == "error" and finding.filename.endswith("_minpack_py.py")


def test_a_table_that_is_still_being_built():
    assert alarms(checked("y = s * 2", DATA, into="pandas.core.series")) == []


def test_into_shows_the_line_inside_the_library():
    finding = only(checked("print(error(zeros, zeros))", METRIC, into="skimage.metrics"), "nan")
    assert finding.filename.endswith("simple_metrics.py") and "denom was 0.0" in finding.message
    assert not is_user_file(finding.filename)


@pytest.mark.parametrize("imported", ["before", "in the cell"])
def test_into_gives_an_installed_package_its_calls_and_its_nan(lab, imported):
    source = "import labkit\ny = labkit.Model()(np.ones(2))"
    rec = checked(source, "import labkit" * (imported == "before"), into="labkit")
    finding = only(rec, "nan")
    assert (finding.filename, finding.lineno) == (str(lab / "core.py"), 6)
    assert {"sub", "numpy.sqrt"} <= set(rec.calls["op"]) | {f"numpy.{op}" for op in rec.calls["op"]}
    assert "--into labkit" in only(checked(source), "nan").next_step


def test_into_gives_it_its_lines_and_its_growth(lab):
    labkit = importlib.import_module("labkit")
    with gpudebug.record(into="labkit") as rec:
        labkit.leak()
    assert rec.by_line().iloc[0]["source"] == "kept.append(np.ones(100_000))"
    assert only(rec, "growth").filename == str(lab / "core.py")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("scikit-image", "Did you mean skimage"),
        ("skimage.nothing", "no such package"),
        ("", "no such package"),
        ("json", "gpudebug itself runs on"),
        ("numpy.linalg._umath_linalg", "compiled"),
    ],
)
def test_into_refuses_what_it_cannot_enter(name, cause):
    with pytest.raises(UsageError, match=cause), gpudebug.record(into=name):
        pass


@pytest.mark.parametrize("expression", ["s.pct_change()", "s / s.shift()"])
def test_into_a_part_of_a_library_loses_nothing_that_its_other_parts_make(expression):
    rec = checked(f"y = {expression}", MIXED, into="pandas.core.generic")
    assert alarms(rec) == [("error", "inf")] and "a division by zero" in only(rec, "inf").message
    assert "came in" not in rec.report() and "did not succeed" not in rec.report()


def test_into_gives_one_alarm_for_one_nan():
    rec = checked("y = (s * (s < 2)).pct_change()", MIXED, into="pandas.core.generic")
    assert alarms(rec) == [("error", "nan")] and "from 0 / 0" in rec.findings["message"][0]


def test_into_keeps_the_alarm_for_a_nan_that_is_only_shown(lab):
    rec = checked("print(labkit.Table(np.zeros(2)))", "import labkit", into="labkit")
    assert alarms(rec) == [("error", "nan")] and "`x.sum() / x.sum()`" in only(rec, "nan").message


def test_into_blames_the_compiled_call_and_not_the_fill_that_it_writes_over():
    source = "some = df.groupby('g').w.std()\nevery = df.groupby('h').w.sem()"
    rec = checked(source, OWN_CLASSES, into="pandas.core.groupby")
    errors = rec.findings.query("severity == 'error'")["message"]
    assert len(errors) and all(message.startswith("First NaN: `func(") for message in errors)


def test_into_takes_no_gap_that_a_window_leaves_for_data():
    rec = checked("y = np.sum(s.rolling(2).mean().values)", DATA, into="pandas")
    assert alarms(rec) == [("error", "nan")] and "came in" not in rec.report()


def test_into_takes_no_converted_fill_value_for_data():
    assert alarms(checked("y = (s + 1).shift()", MIXED, into="pandas.core.dtypes")) == []
