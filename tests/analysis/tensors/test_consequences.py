"""Which NaN or inf is an alarm: the one that reached a result."""

import numpy as np
import pytest

import gpudebug
from gpudebug.errors import NonFiniteError
from gpudebug.recording import Recording
from tests.support.findings import alarms, only
from tests.support.notes import notes
from tests.support.traced_calls import checked, traced

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BAD = "import logging, types\ndef bad(): return np.sqrt(-np.ones(2))\nhistory = []"


@pytest.mark.parametrize(
    ("source", "result"),
    [
        ("y = bad() + 1", "`y`"),
        ("y = {'a': [1, bad()]}", "`y['a'][1]`"),
        ("y = types.SimpleNamespace(w=bad())", "`y.w`"),
        ("history.append(float(bad().sum()))", "`history[0]`"),
        ("total = 0.0\ntotal += bad().sum().item() * 2", "`total`"),
        ("y = np.array([x * 2 for x in bad().tolist()])", "`y`"),
        ("y = np.zeros(2, 'f8,i4'); y['f0'] = bad()", "`y`"),
        ("y = np.empty(1, object); y[0] = bad()", "`y[0]`"),
        ("class Y:\n    w = bad()", "`Y.w`"),
        ("class Y:\n    __slots__ = ('_w',)\ny = Y(); y._w = bad()", "`y`"),
        ("import pandas; pandas.Series(bad()).to_csv()", "`pandas.Series(bad()).to_csv`"),
        ("print(bad())", "`print` on"),
        ("print(*[1, bad().max()])", "`print` on"),
        ("print(f'loss {bad().mean():.3f}')", "`print` on"),
        ("logging.getLogger('x').debug('%s', bad().mean())", "`logging.getLogger('x').debug` on"),
        ("np.save(__import__('io').BytesIO(), bad())", "`np.save` on"),
    ],
)
def test_the_finding_names_the_result(source, result):
    rec = checked(source, BAD)
    assert alarms(rec) == [("error", "nan")]
    assert f"from a negative input. It reached {result}" in only(rec, "nan").message


@pytest.mark.parametrize(
    "source",
    [
        "x = np.arange(3.0)\ny = np.where(x == 0, 1, np.sin(x) / x)",
        "y = bad()\ny[np.isnan(y)] = 0",
        "y = bad()\ny = np.nan_to_num(y)\nprint(y, 'no nan here')",
        "y = np.log(np.arange(3.0))[1:]",
        "y = np.exp(np.log(np.arange(3.0)))",
        "y = bad()\ndel y\nbest, missing = float('inf'), np.nan",
        "mask = np.log(np.tril(np.ones((3, 3))))\ns = mask + 1\np = np.exp(s) / np.exp(s).sum()",
    ],
)
def test_one_that_was_discarded_is_a_note_and_is_still_the_first(source):
    rec = checked(source, BAD)
    assert alarms(rec) == []
    assert rec.findings.query("kind in ('nan', 'inf')")["severity"].tolist() == ["note"]
    assert rec.first_nonfinite().op in ("truediv", "sqrt", "log")
    with pytest.raises(NonFiniteError):
        checked(source, BAD, stop_on_nan=True)


def test_a_python_number_that_has_nothing_to_do_with_it_is_no_result():
    source = (
        "best = float('inf')\nok = [v for v in np.arange(3.0) if np.isfinite(float(np.log(v)))]"
    )
    assert alarms(checked(source, "scores = [0.3, float('nan'), float('inf')]")) == []


@pytest.mark.parametrize(
    ("use", "said"), [("w = v * v", "`w` is inf"), ("print(v * v)", "was given is inf")]
)
def test_what_pythons_own_arithmetic_makes_is_a_warning(use, said):
    rec = checked(f"v = float(np.array([1e200])[0])\n{use}")
    assert alarms(rec) == [("warning", "inf")] and said in only(rec, "inf").message
    assert only(rec, "inf").lineno == 2 and "No NaN" not in rec.report()


def test_a_library_that_refuses_what_a_callback_gave_it():
    library = "def sample(f):\n    if f(-1.0) != f(-1.0):\n        raise ValueError('it gave NaN')"
    before = f"exec({library!r})"
    with np.errstate(all="ignore"):
        run = traced("sample(lambda t: np.log(t) - 1)", before, tensors=True)
    assert "the call that raised ValueError" in only(Recording(run.trace), "nan").message


def test_more_than_usual_from_one_call_has_an_origin_of_its_own():
    source = """
    x, out = np.arange(3.0), np.zeros((10, 3))
    for i in range(10):
        d = x - (i == 7) * np.array([0, 1, 0])
        out[i] = np.where(x > 0, np.sin(d) / d, 1)
    """
    assert checked(source).first_nonfinite().step == 7


def test_a_harmless_one_does_not_hide_the_one_that_matters():
    rec = checked(
        "x = np.arange(3.0)\nsinc = np.where(x == 0, 1, np.sin(x) / x)\ny = np.log(sinc - 1)"
    )
    assert (rec.first_nonfinite().op, only(rec, "nan").lineno) == ("log", 3)
    assert "`np.sin(x) / x`" in only(rec, "nan").message  # among the others


def test_of_two_calls_of_one_function_the_one_that_matters_is_shown():
    source = """
    def ratio(a, b): return a / b
    for _ in range(40):
        safe = np.nan_to_num(ratio(np.zeros(2), np.zeros(2)))
    y = ratio(np.array([1.0, 0, 2]), np.array([1.0, 0, 1]))
    """
    rec = checked(source)
    row = rec.first_nonfinite()
    assert (row.step, row.first_index) == (40, (1,))
    assert rec.tensor(row.name - 2).tolist() == [1, 0, 2]


def test_a_loop_that_makes_it_anew_on_each_turn_is_blamed_on_the_first():
    rec = checked("for i in range(50):\n    y = np.sqrt(np.full(2, 9.5 - i))")
    assert (rec.first_nonfinite().step, alarms(rec)) == (10, [("error", "nan")])


MISSING = "x = np.array([[1, np.nan, 3, 4], [5, 6, 7, np.nan]])"


@pytest.mark.parametrize(
    "source",
    [
        "y = np.sqrt(x * 2 + 1) - np.nanmean(x)",
        "y = x[0] + x[1]",
        "y = [v * 2 + 1 for v in x.ravel()]",
        "y = np.isinf(x / np.array([0, 1, 1, 1.0])); z = np.nan_to_num(x / 0, posinf=0) * x",
        "y = np.sort(np.concatenate([x, x]).ravel())[-5:].copy()",
        "y = x[[0], [1]]; z = x[0, 1]; print(x.T)",
        "y = np.repeat(x, 3, axis=0).astype('f4')",
    ],
)
def test_missing_values_that_pass_through_are_a_note(source):
    rec = checked(source, MISSING)
    assert alarms(rec) == [] and only(rec, "nan").severity == "note"


@pytest.mark.parametrize(
    "source",
    [
        "y = x.mean()",
        "y = x.T @ x",
        "y = np.convolve(x[0], [1, 2])",
        "y = np.cumsum(x[0])",
        "y = 0.0\nfor v in x[0]:\n    y = 0.9 * y + v",
        "y = np.ones(9); y[0] = x[0, 1]\nfor i in range(8):\n    y[i + 1] = y[i] * 0.9 + 1",
        "y = x.ravel()[:7] * 1\nfor _ in range(9):\n    y = (np.roll(y, 1) + np.roll(y, -1)) / 2",
        "y = np.ones(40); y[20] = x[0, 1]\nfor _ in range(9):\n    y[1:-1] = (y[2:] + y[:-2]) / 2",
    ],
)
def test_missing_values_that_spread_are_a_warning(source):
    rec = checked(source, MISSING)
    assert alarms(rec) == [("warning", "nan")]
    assert (
        "It reached `y`" in only(rec, "nan").message and "It spread in" in only(rec, "nan").message
    )


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("loss = ((log_targets - 1) ** 2).mean()", "inf"),
        ("loss = np.where(np.eye(2) > 0, 0, -np.inf).sum()", "inf"),
        ("loss = np.log(np.eye(3)).mean(axis=1)", "inf"),
        ("w = np.ones((3, 3)); w[0, 0] = np.nan\nloss = np.ones((2, 3)) @ w", "nan"),
    ],
)
def test_a_mask_or_a_fill_that_spreads_to_a_result_is_an_error(source, kind):
    rec = checked(source, "log_targets = np.array([0, -np.inf, -1])")
    assert alarms(rec) == [("error", kind)] and "It reached `loss`" in only(rec, kind).message
    assert rec.first_nonfinite().lineno == 1


def test_shortest_paths_may_start_from_inf():
    source = """
    d = np.full((5, 5), np.inf); np.fill_diagonal(d, 0); d[0, 1] = d[1, 2] = 1
    for k in range(5):
        d = np.minimum(d, d[:, k, None] + d[k])
    """
    assert alarms(checked(source)) == []


def test_what_a_failing_call_was_given_is_a_result():
    run = traced("np.linalg.eigvals(np.log(-np.ones((2, 2))))", tensors=True)
    assert (
        "It reached the call that raised LinAlgError" in only(Recording(run.trace), "nan").message
    )


def test_what_a_recorded_function_returns_is_a_result():
    def compute():
        return np.sqrt(-np.ones(2))

    def work():
        with gpudebug.record(tensors=True):
            return compute()

    work()
    assert alarms(gpudebug.last()) == [("error", "nan")]


def test_a_variable_that_unchecked_code_spoiled_is_not_called_clean():
    rec = checked("exec('y = np.sqrt(-np.ones(2))')")
    assert "`y` holds NaN or inf that no checked call made" in rec.report()
    assert "No NaN" not in rec.report()


LAND = "sst = np.array([np.nan, 1, 2])\ndef ratio(a): return a / a"
EXPECTED = "warm = sst * 2\nshare = np.abs(ratio(np.arange(2.0)))\nmean = share.mean() + sst.mean()"


@pytest.mark.parametrize("choice", [2, "2", "ratio", "truediv", "divide", "a / a"])
def test_ignore_gets_past_what_is_expected_and_no_further(choice):
    rec = checked(EXPECTED, LAND, stop_on_nan=True, ignore=["sst", choice])
    assert alarms(rec) == [] and rec.first_nonfinite() is None and not notes(rec, "info")
    with pytest.raises(NonFiniteError, match=r"np\.log"):
        checked(f"{EXPECTED}\nnp.log(warm - 3)", LAND, stop_on_nan=True, ignore=["sst", choice])


@pytest.mark.parametrize("choice", ["y", "logit", "special.logit", "scipy.special", "scipy"])
def test_ignore_takes_a_variable_a_call_or_a_module(choice):
    source, before = "y = special.logit(np.zeros(2)) + 1\nz = y.sum()", "from scipy import special"
    assert alarms(checked(source, before, ignore=choice)) == []


def test_a_choice_that_matches_nothing_is_reported():
    rec = checked("y = np.log(np.zeros(1))", ignore=["lg", "other.py:1"])
    assert alarms(rec) == [("error", "inf")]
    assert [text.split()[1] for text in notes(rec, "info")] == ["lg", "other.py:1"]


def left_by(body):
    rec = checked(f"def f(v):\n    {body}\ny = f(np.array([-1.0, 1, -2]))")
    assert alarms(rec) == [("error", "nan")]
    return only(rec, "nan")


def test_a_source_that_was_overwritten_is_not_blamed_for_a_later_one():
    finding = left_by("a = np.log(v); a[::2] = 0; a[1] = np.sqrt(v[0]); return a")
    assert finding.op == "sqrt" and "shared an array" not in finding.message


def test_of_two_sources_in_one_array_the_places_tell_which_is_left():
    finding = left_by("return np.where(v == -1, 0, np.log(v + [0, 0, 9]) + np.sqrt(v + 1.5))")
    assert finding.op == "sqrt" and "shared an array" not in finding.message


def test_where_they_do_not_both_are_named():
    message = left_by("return np.concatenate([np.log(v), np.sqrt(v)])[3:].sum()").message
    assert "It shared an array with that of `np.sqrt(v)`" in message and "no result" not in message


def test_the_position_in_the_result_is_given_if_only_some_got_there():
    assert (
        "Only 1 got into `y`, first at [2]."
        in left_by("return np.where(v == -1, 1, np.log(v))").message
    )
    assert "Only" not in left_by("return 2 * np.log(v)").message


@pytest.mark.parametrize(
    "body",
    [
        "a = np.log(v + [0, 0, 9]); return a + np.sqrt(v)",
        "return np.sqrt(np.log(v + [9, 0, 0]) - 2)",
    ],
)
def test_a_later_source_that_covers_an_earlier_one_does_not_take_its_place(body):
    assert (finding := left_by(body)).op == "log" and "no result" not in finding.message


MASKED = """
import xarray as xr
v = np.random.default_rng(0).random((6, 4, 5))
v[:, 0, 0], v[:, 3, 4] = np.nan, 2
labelled = xr.DataArray(v.copy(), dims=("t", "y", "x"))
"""


@pytest.mark.parametrize(
    "source",
    [
        "y = (v - v.mean(0)) / v.std(0)",
        "y = (v - 2) / (2 - v)",
        "y = v - 2; y /= y + y",
        "y = (labelled - 2) / (2 - labelled)",
        "y = (labelled - labelled.mean('t')) / labelled.std('t')",
    ],
)
def test_a_new_one_beside_gaps_that_the_operands_share(source):
    assert (
        "from 0 / 0" in checked(source, MASKED).findings.query("severity == 'error'").message.item()
    )
    with pytest.raises(NonFiniteError, match="0 / 0"):
        checked(source, MASKED, stop_on_nan=True, ignore=["v", "labelled"])


@pytest.mark.parametrize(
    "source",
    ["y = v + v[:, ::-1]", "y = v * v[0, ::-1]", "s = labelled[:, :, :4]; y = s + s.T.roll(x=1)"],
)
def test_gaps_in_different_places_add_up_to_nothing_new(source):
    assert alarms(checked(source, MASKED)) == []


def test_an_order_of_nothing_but_nan_is_a_result():
    source = "def order(x): return np.argsort(np.sqrt(x))\ny = order(np.array({}))"
    assert "no order to give" in only(checked(source.format([-1.0, -2, 3])), "nan").message
    assert alarms(checked(source.format([-1.0, 2, 3]))) == []
