"""NaN in containers, in libraries and in the functions that libraries call."""

import pytest

from gpudebug.recording import Recording
from tests.support.findings import alarms, only
from tests.support.real_libraries import DATA, METRIC, MIXED, OWN_CLASSES, SCIPY
from tests.support.traced_calls import checked, traced

pytestmark = pytest.mark.examples


@pytest.mark.parametrize(
    ("expression", "op", "where", "there"),
    [
        ("np.log(sst)", "log", "time=2020-01-02, lat=20.5", "sst was -1.0"),
        ("sst.T / (sst.isel(time=1) + 1)", "truediv", "lat=20.5, time=2020-01-01", "was 0.0"),
        ("np.sqrt(sst.to_dataset(name='t'))", "sqrt", "lat=20.5 of 't'", "was -1.0"),
        ("s / s", "truediv", "index='b'", "s was 0.0"),
        ("s.div(s[::-1])", "truediv", "index='b'", "s[::-1] was 0.0"),
        ("s + s[:3]", "add", "index='d'", "labels that are not in both"),
        ("1 / df[['b', 'n']]", "truediv", "index=1, column='n'", "a division by zero"),
        ("1 / s.astype('Float64').where(s < 5)", "truediv", "index='b'", "was 0.0"),
        ("A * 10", "mul", "[1, 0]", "an overflow"),
        ("A.tocsc() * 10", "mul", "[1, 0]", "an overflow"),
        ("A.tocoo() * 10", "mul", "[1, 0]", "an overflow"),
        ("A.todia() * 10", "mul", "[1, 0]", "an overflow"),
        ("np.ma.array([np.nan, 1e308], mask=[1, 0]) * 10", "mul", "[1]", "an overflow"),
    ],
)
def test_the_call_on_a_container_is_blamed_by_its_labels(expression, op, where, there):
    rec = checked(f"y = {expression}\nz = y.copy()\nprint(z)", DATA)
    (finding,) = rec.findings.query("severity != 'note'").itertuples()
    assert (finding.severity, finding.op, finding.lineno) == ("error", op, 1)
    assert f"`{expression}`" in finding.message
    assert where in finding.message.partition("first at ")[2] and there in finding.message


@pytest.mark.parametrize(
    "source",
    [
        "df['r'] = df.a / df.n",
        "df.loc[:, 'b'] = df.a / df.n",
        "df['a'] /= df['n']",
        "df.insert(0, 'r', df.a / df.n)",
        "df = df.assign(r=lambda t: t.a / t.n).sort_values('b').merge(df, on='key')",
    ],
)
def test_a_column_that_is_added_to_a_table_is_followed(source):
    rec = checked(source, DATA)
    assert alarms(rec) == [("error", "nan")]
    assert "from 0 / 0. It reached `df`" in only(rec, "nan").message


@pytest.mark.parametrize(
    "expression",
    [
        "s.shift(1)",
        "s.diff().diff() * 2",
        "s.rolling(2).mean().pct_change()",
        "sst.where(sst.lat < 15).groupby('time.month').mean()",
        "sst.where(sst.lat < 15).resample(time='MS').mean()",
        "s.rolling(2).mean()",
        "s.reindex(list('axb'))",
        "sst.where(sst > 0).mean('time')",
        "pd.concat([df, df[['b']]])",
        "pd.Series([1.5, None], index=days)",
        "pd.DataFrame({'a': s.values[:2], 'b': [None, 2]})",
        "pd.json_normalize([{'a': 1}, {'b': 2}], max_level=0)",
        "pd.read_csv(__import__('io').StringIO('a,b\\n1,\\n2,3')).describe().loc['mean']",
        "np.ma.log(np.array([1.0, -1.0]))",
    ],
)
def test_gaps_in_labelled_data_are_no_alarm(expression):
    assert alarms(checked(f"y = {expression}", DATA)) == []


@pytest.mark.parametrize("expression", ["df.groupby('key').std()", "s.shift(1).sum(skipna=False)"])
def test_a_computed_nan_is_no_gap(expression):
    assert alarms(checked(f"y = {expression}", DATA)) == [("error", "nan")]


GAPPY = """
import pandas as pd
df = pd.DataFrame({'x': [1, np.nan, 3, 4], 'y': [1.0, 2, -3, 5], 'k': list('aabc')})
"""


@pytest.mark.parametrize(
    "expression", ["df[['x', 'y']].apply(np.log)", "df.groupby('k').y.std()", "df.eval('y ** 0.5')"]
)
def test_a_missing_value_in_another_column_does_not_take_the_blame(expression):
    assert ("error", "nan") in alarms(checked(f"y = {expression}", GAPPY))


@pytest.mark.parametrize(
    "expression",
    [
        "stats.norm.ppf(1.5)",
        "stats.pearsonr([1, 1, 1], [1, 2, 3])",
        "interpolate.interp1d(w, w, bounds_error=False)(w + 1)",
        "optimize.curve_fit(lambda x, a, b: a * x + 0 * b, w, w + [0, 1, 0])",
    ],
)
def test_a_nan_that_a_library_gives_for_finite_numbers_is_its_own(expression):
    (finding,) = (
        checked(f"y = {expression}", SCIPY).findings.query("severity != 'note'").itertuples()
    )
    assert finding.severity == "error" and "--into scipy." in finding.next_step


def test_a_masked_array_whose_shape_was_set():
    source = "x = np.ma.array(np.arange(4.0), mask=[1, 1, 0, 0]); x.shape = (2, 2); y = x + 1"
    assert alarms(checked(source)) == []


def test_gaps_explain_only_their_own_rows():
    assert checked("y = df.eval('(y - 2) / (y + 3) * 0')", GAPPY).first_nonfinite().first_index == (
        2,
    )
    assert alarms(checked("y = df.eval('c = x * y')", GAPPY)) == []


def test_an_anomaly_under_a_land_mask():
    before = """import pandas as pd, xarray as xr
d = np.random.default_rng(0).random((730, 20)); d[:, 0] = np.nan
sst = xr.DataArray(d, dims=('time', 'x'), coords={'time': pd.date_range('2000', periods=730)})"""
    source = "y = sst.groupby('time.month') - sst.groupby('time.month').mean()"
    assert alarms(checked(source, before)) == []


def test_a_model_that_spoils_a_fit_comes_before_the_fit():
    rec = checked("y = optimize.curve_fit(lambda x, a, b: a * np.log(x - b), w - 0.5, w)", SCIPY)
    assert rec.first_nonfinite().op == "log" and "a=1.0, b=1.0" in only(rec, "nan").message


def test_a_nan_that_a_library_makes_and_refuses():
    before = "from sklearn import pipeline as p, preprocessing as t, linear_model as m"
    source = "p.make_pipeline(t.FunctionTransformer(np.log), m.Ridge()).fit([[1], [-1]], [1, 2])"
    with pytest.warns(RuntimeWarning):
        rec = Recording(traced(source, before, tensors=True).trace)
    finding = only(rec, "nan", "which then raised ValueError")
    assert "_function_transformer.py line" in finding.message
    assert "--into sklearn" in finding.next_step


@pytest.mark.parametrize("copy", ["x.copy()", "x.view(Column).copy()"])
def test_a_nan_that_an_object_of_a_library_copies(copy):
    library = "import numpy\nclass Column(numpy.ndarray): pass\n"
    library += f"class Table:\n    def add(self, x):\n        self._columns = [{copy}]"
    space = {"__name__": "scipy.tables"}
    exec(compile(library, "/site-packages/scipy/tables.py", "exec"), space)
    rec = checked("t = Table(); t.add(np.log(-np.ones(2)))", namespace={"Table": space["Table"]})
    assert alarms(rec) == [("error", "nan")] and rec.first_nonfinite().op == "log"


def test_a_library_is_blamed_with_its_own_line_even_if_the_warning_is_filtered_out():
    finding = only(checked("print(error(zeros, zeros))", METRIC), "nan")
    assert (finding.severity, finding.op, finding.lineno) == ("error", "normalized_root_mse", 1)
    assert (
        "skimage/metrics/simple_metrics.py line" in finding.message and "/ denom" in finding.message
    )
    assert "--into skimage" in finding.next_step


@pytest.mark.parametrize(
    ("call", "arguments", "result"),
    [
        ("integrate.odeint(lambda y, t: rhs(t, y), [1.0], [0, 5])", "<lambda>(y=[-", "`y`"),
        ("integrate.solve_ivp(rhs, [0, 5], [1.0])", "rhs(t=0.", "which did not succeed"),
        ("integrate.quad(rhs, -1, 1, args=(-4.0,))", "y=-4.0)", "`y[0]`"),
        ("np.vectorize(rhs)(0, [1, -3])", "rhs(t=0, y=-3)", "`y`"),
        ("s.map(lambda v: rhs(0, v - 1))", "<lambda>(v=0.0)", "`y`"),
    ],
)
def test_a_function_that_a_library_calls_is_checked(call, arguments, result):
    before = f"{DATA}from scipy import integrate\ndef rhs(t, y): return -np.sqrt(y) - 1"
    finding = only(checked(f"y = {call}", before), "nan")
    assert (finding.severity, finding.op) == ("error", "sqrt")
    assert arguments in finding.message.partition("had called")[2]
    assert result in finding.message.splitlines()[0]


def test_an_object_that_answers_any_attribute_is_harmless():
    if not hasattr(pytest.importorskip("pandas"), "col"):
        pytest.skip("needs pandas 3")
    assert alarms(checked("y = df.assign(c=pd.col('a') * 2)", DATA)) == []


def test_a_nan_that_a_solver_steps_back_from_is_a_note():
    source = "y = minimize(lambda x: x[0] - np.log(x[0]), [9.0], method='Nelder-Mead').x"
    rec = checked(source, "from scipy.optimize import minimize")
    assert alarms(rec) == [] and "had called <lambda>(x=[-" in only(rec, "nan").message


def test_an_estimator_is_blamed_for_what_it_has_fitted():
    before = "from sklearn.decomposition import PCA"
    rec = checked("model = PCA().fit(np.ones((3, 2)))", before)
    assert only(rec, "nan").op == "fit" and "`model.explained_variance_ratio_`" in rec.report()


def test_worker_processes_and_arrays_that_cannot_be_read_are_named():
    source = """
    subprocess.run([sys.executable, "-c", "sum(range(3_000_000))"])
    lazy = dask.array.ones(3) / 0
    """
    text = checked(source, "import subprocess, sys, dask.array").report()
    assert "Not checked for NaN or inf: worker processes." in text
    assert "Not checked for NaN or inf: Dask's arrays." in text


MISSING = """
import pandas as pd, dask.array as da
from scipy import signal, stats
x = np.array([[1, 5.0, 3], [2, 5, np.nan], [4, 5, 1], [3, 5, 9]])
df = pd.DataFrame({"a": [1.0, 2, 3, 7], "b": [4.0, 1, 0, 2], "one": 1.0, "k": list("xyxz")})
"""


@pytest.mark.parametrize(
    "expression",
    [
        "stats.zscore(x, nan_policy='omit')",
        "stats.zscore(x.T, axis=1, nan_policy='omit')",
        "stats.skew(x, nan_policy='omit')",
        "df[['a', 'one']].corr()",
        "df.groupby('k').agg(name=('k', 'first'), spread=('a', 'std'))",
        "np.log(da.from_array(np.array([1.0, -1]), chunks=1)).compute(scheduler='threads')",
    ],
)
def test_a_new_nan_is_told_without_a_warning_in_the_cells_thread(expression):
    rec = checked(f"y = {expression}", MISSING)
    assert alarms(rec) == [("error", "nan")]
    assert rec.findings["message"][0].startswith(f"First NaN: `{expression[:40]}")


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("df.describe(include='all')", "put NaN where it had no value"),
        ("df[['one']].reindex([0, 9, 1, 2])", "put NaN where it had no value"),
        ("df.k.map({'x': 1.0})", "put NaN where it had no value"),
        ("pd.to_numeric(df.k, errors='coerce')", "put NaN where it had no value"),
        ("pd.Series(['x', None]).map({'x': 1.0})", "came in with"),
        ("(da.from_array(x, chunks=1) * 2).compute()", "came in with"),
    ],
)
def test_blank_cells_and_missing_values_are_a_note(expression, said):
    assert said in only(rec := checked(f"y = {expression}", MISSING), "nan").message
    assert alarms(rec) == []


def test_what_spreads_inside_a_library_may_have_been_made_there():
    for call, is_unsure in {"signal.lfilter([1, 1], 1, x, 0)": True, "x @ x.T": False}.items():
        rec = checked(f"y = {call}", MISSING)
        assert alarms(rec) == [("warning", "nan")]
        assert ("unless that call made" in only(rec, "nan").message) == is_unsure


@pytest.mark.parametrize(
    ("source", "severity", "outcome"),
    [
        ("print(labkit.Table(np.zeros(2)))", "warning", "and `print` on"),
        ("print('fit:', labkit.Table(np.zeros(2)).cells[0][1])", "warning", "shows NaN"),
        ("labkit.Table(np.zeros(2), strict=True)", "warning", "which then raised ValueError"),
        ("table = labkit.Table(np.zeros(2))\nprint('done')", "note", "none was seen to come out"),
    ],
)
def test_nan_that_a_library_only_shows_or_raises_for(lab, source, severity, outcome):
    with pytest.warns(RuntimeWarning):
        rec = Recording(traced(source, "import labkit", tensors=True).trace)
    (finding,) = rec.findings[rec.findings["message"].str.contains("made inside")].itertuples()
    assert finding.severity == severity and outcome in finding.message
    assert "score = x.sum() / x.sum()" in finding.message and "--into labkit" in finding.next_step
    assert ("No NaN or inf" in rec.report()) == (severity == "note")


@pytest.mark.parametrize(
    "source",
    [
        "y = pd.Series(m).map(lambda v: v + 273.15)",
        "y = s.shift().apply(lambda v: v * 2)",
        "y = np.vectorize(lambda v: v * 2)(m)",
        "y = pd.DataFrame({'m': m, 'q': x / x}).fillna({'q': 1})",
        "y = pd.DataFrame({'m': m, 'q': x / x}).dropna(subset='q')",
        "y = pd.DataFrame({'m': m, 'q': x / x}); y.loc[1, 'q'] = 1",
        "y = np.where(x == 0, m, m * x / x)",
        "y = (m * (x / x))[x != 0]",
        "y = np.where(x > 0, np.sqrt(x), np.nan)",
        "y = np.where(x < 0, np.nan, np.sqrt(x))",
        "print(s.shift().tolist(), m.tolist(), pd.DataFrame({'m': m}).to_dict('records'))",
        "y = optimize.linprog([1, 1], A_ub=[[-1, -2]], b_ub=[-2])",
        "y = s.rolling(3, center=True).mean().idxmax(), np.sqrt(s - 1).argmax()",
    ],
)
def test_what_only_carries_or_repairs_them_is_no_alarm(source):
    assert alarms(checked(source, MIXED)) == []


@pytest.mark.parametrize(
    ("source", "blamed"),
    [
        ("y = pd.DataFrame({'m': m, 'q': x / x}).fillna({'m': 1})", "x / x"),
        ("y = pd.DataFrame({'m': m, 'q': x / x}).dropna(subset='m')", "x / x"),
        ("y = np.where(x < 1, np.sqrt(x), np.nan)", "np.sqrt(x)"),
        ("y = (m * (x / x))[x >= 0]", "x / x"),
        ("y = np.argmax(np.sqrt(x))", "np.sqrt(x)"),
        ("y = lazy.map_blocks(lambda b: np.sqrt(b), dtype=float).compute()", "np.sqrt(b)"),
        ("y = np.asarray(np.sqrt(lazy))", "np.asarray(np.sqrt(lazy))"),
        ("y = np.sqrt(xr.DataArray(lazy)).values", "np.sqrt(xr.DataArray(lazy)).values"),
        ("y = pd.Series(m).map(lambda v: v * 1e308 * 0)", "<lambda>(...)"),
        (
            "t = s.clip(0, 1)[[1, 0, 2, 3, 3]].reset_index(drop=True)\ny = t.rolling(2).corr(t)",
            "t.rolling(2).corr(t)",
        ),
        ("t = Mine([0.0, 1])\ny = t / t", "t / t"),
    ],
)
def test_a_new_nan_among_them_is_an_error(source, blamed):
    finding = next(checked(source, MIXED).findings.itertuples())
    assert finding.severity == "error" and finding.message.startswith(f"First NaN: `{blamed}`")


@pytest.mark.parametrize(
    "table",
    ["xr.DataArray(d, dims=('t', 'x')).std('t', ddof=1)", "pd.DataFrame(d, columns=[7, 8]).std()"],
)
def test_a_reduction_of_a_square_is_not_taken_for_a_window(table):
    rec = checked(f"y = {table}", f"{MIXED}d = np.array([[1, 3], [2, np.nan]])")
    assert alarms(rec) == [("warning", "nan")]


@pytest.mark.parametrize(
    ("expression", "into", "package"),
    [
        ("Column([1.0]).std()", (), "pandas"),
        ("Reducer().fit(np.ones((3, 2)))", (), "sklearn"),
        ("df.groupby('g').w.std()", "pandas.api", "pandas"),
        ("df.groupby('g').w.std()", "pandas.core.groupby.generic", ""),
    ],
)
def test_a_librarys_method_is_blamed_whoever_owns_the_class(expression, into, package):
    rec = checked(f"y = {expression}", OWN_CLASSES, into=into)
    assert alarms(rec) == [("error", "nan")]
    finding = next(rec.findings.itertuples())
    assert finding.op in ("std", "fit") and (
        not package or f"--into {package}" in finding.next_step
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [("y = (s * 0).corr(s)", [("error", "nan")]), ("if (s * 0).corr(s) > 0: y = s.sum()", [])],
)
def test_a_variable_that_gets_the_same_nan_object_again(source, expected):
    rec = checked(source, f"{DATA}y = np.nan")
    assert alarms(rec) == expected


@pytest.mark.parametrize("call", ["t.apply(np.log)", "t.eval('b = (a + 1) / (a + 1)')"])
def test_arithmetic_that_a_table_is_asked_to_apply_leaves_no_mere_gap(call):
    rec = checked(f"y = {call}", "import pandas as pd; t = pd.DataFrame({'a': [-1.0, 1]})")
    assert alarms(rec) == [("error", "nan")]


def test_an_array_that_is_given_as_the_output_is_no_input():
    before = "from scipy import ndimage; y, big = np.zeros(3, 'f4'), np.full(3, 3e38, 'f4')"
    finding = only(checked("ndimage.convolve1d(big, [1, 1], output=y)", before), "inf")
    assert (finding.severity, finding.op) == ("error", "convolve1d")


MASKED_BESIDE = """
import pandas as pd, xarray as xr
sst, rain = np.array([[np.nan, 1, 2]] * 2), np.array([[0.0, 1, 2]] * 2)
ds = xr.Dataset({"sst": (("t", "x"), sst), "rain": (("t", "x"), rain)})
df = pd.DataFrame({"sst": sst[0].astype("f4"), "rain": rain[0]})
long = pd.DataFrame({"a": [1, 1, 2, 2, 2], "b": [0, 0, 1, 1, 2], "v": [0.1, 0.4, 2.2, 3.5, 7.0]})
"""


@pytest.mark.parametrize("expression", ["np.log(ds - 0.5)", "ds / ds", "df / df"])
def test_a_mask_in_one_variable_hides_no_nan_in_another(expression):
    rec = checked(f"y = ({expression}).rain.values", MASKED_BESIDE)
    assert alarms(rec) == [("error", "nan")] and "'rain'" in rec.findings["message"][0]


@pytest.mark.parametrize(
    "expression",
    [
        "ds * ds.sst",
        "ds.where(ds.sst > 0)",
        "ds.mean('t')",
        "df.mul(df.sst, axis=0)",
        "long.pivot_table(index='a', columns='b', values='v')",
        "long.pivot_table(index='a', columns='b', aggfunc=['mean', 'median'])",
        "pd.crosstab(long.a, long.b, long.v, aggfunc='mean')",
    ],
)
def test_masks_and_absent_pairs_of_keys_are_no_alarm(expression):
    assert alarms(checked(f"y = {expression}", MASKED_BESIDE)) == []


def test_a_nan_made_of_a_cross_table_is_no_gap():
    before = f"{MASKED_BESIDE}wide = long.pivot_table('v', 'a', 'b').fillna(0) * [1, 1, 0]"
    assert alarms(checked("y = wide.corr()", before)) == [("error", "nan")]


def test_a_gap_that_is_kept_is_not_said_to_reach_no_result():
    report = checked("kept = long.shift()\nbad = np.log(-rain - 1)", MASKED_BESIDE).report()
    assert "a gap  `kept`" in report
