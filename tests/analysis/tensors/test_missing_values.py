"""A new NaN among the gaps of labelled data, and in a table's rows of objects."""

import numpy as np
import pytest

from tests.support.findings import alarms
from tests.support.real_libraries import DATA
from tests.support.traced_calls import checked

pytestmark = pytest.mark.examples

MASKED = f"""{DATA}
t = pd.DataFrame({{'m': [np.nan] * 4, 'c': 1.0, 'w': [1.0, 2, 3, 5], 'i': [1, 2, 0, 0]}})
x = xr.DataArray([[np.nan, 1, 1], [np.nan, 1, 2], [np.nan, 1, 4]], dims=('time', 'lat'))
g = pd.DataFrame({{"key": list('aaabbb'), 'v': [1, np.nan, 2, 5, 0, 0], 'w': [3.0, 1, 4, 1, 5, 9]}})
seasons = x.assign_coords(season=('time', [1, 1, 2])).groupby('season')
z = xr.DataArray([0, 2.0])
"""


@pytest.mark.parametrize(
    ("expression", "where"),
    [
        ("pd.Series([1.0, 2, 0, 0]).pct_change()", "index=3. Those before it are only missing"),
        ("pd.Series([0, 0, 0, 0], dtype='f4').pct_change()", "index=1"),
        ("pd.Series([0, 0, 1, 2]).pct_change(-1)", "index=0. The inputs"),
        ("pd.Series([1, np.nan, 1, 2, 4, 5, 6, 0, 0]).pct_change()", "index=8"),
        ("t.pct_change()", "index=3, column='i'"),
        ("t[['w', 'i']].astype(float).pct_change()", "index=3, column='i'"),
        ("t.groupby('c').i.pct_change()", "index=3"),
        ("xr.corr(x, x, dim='time')", "lat[1]"),
        ("t[['m', 'c', 'w']].corrwith(t.w)", "index='c'"),
        ("t.corr()", "index='c', column='c'. Those before it may be"),
        ("g.groupby('key').v.pct_change()", "index=5"),
        ("g.groupby(list('aaaaab')).w.agg(['mean', 'std'])", "index='b', column='std'"),
        ("g.groupby(list('aaaaab'))[['w']].describe()", "index='b'"),
        ("np.log(x - 3)", "time[0], lat[1]. Those before it were in an operand already"),
        ("(seasons - seasons.mean()).groupby('season') / seasons.std()", "time[0], lat[1]"),
    ],
)
def test_a_new_nan_is_told_from_the_gaps_beside_it(expression, where):
    errors = checked(f"y = {expression}", MASKED).findings.query("severity == 'error'")
    (message,) = errors.message
    assert f"`{expression}`" in message and f"first at {where}" in message


@pytest.mark.parametrize(
    "expression",
    [
        "t[['m', 'c', 'w']].pct_change()",
        "t.w.rolling(3, center=True).cov(t.c)",
        "t.std()",
        "x.mean('time')",
        "x.T.std('time')",
        "x.rolling(time=2).mean()",
        "x.weighted(x.fillna(0)).mean('time')",
        "t.assign(key='k').iloc[0]",
        "t[['w', 'i']].rolling(3).cov()",
        "t[['w', 'i']].ewm(span=3).corr()",
        "g.groupby('key').w.rolling(2).mean()",
        "g.groupby('key').w.diff()",
        "g.describe(include='all')",
        "(z / z).where(z > 0)",
        "(t.i / t.i).mask(t.i == 0)",
        "t.assign(r=t.i / t.i).iloc[0]",
        "t.assign(r=t.i / t.i, key='k').loc[1]",
    ],
)
def test_gaps_alone_are_no_alarm(expression):
    assert alarms(checked(f"y = {expression}\nprint(y)", MASKED)) == []


def test_dividing_is_as_it_was_during_a_recording_and_after_it():
    source = """
with np.errstate(invalid='raise'):
    try: np.zeros(2) / 0
    except FloatingPointError: pass
    else: raise AssertionError
assert (np.float32([1, 3]) / np.float32(2)).tolist() == [0.5, 1.5]
"""
    for _ in range(2):
        assert alarms(checked(source)) == []
    with pytest.warns(RuntimeWarning, match="invalid value"):
        assert np.isnan(np.zeros(1) / 0)


@pytest.mark.parametrize(
    ("source", "reached"),
    [
        ("y = {}.iloc[1]", "`y`"),
        ("print({}.iloc[1])", "`print`"),
        ("y = {}.values", "`y[1, 4]`"),
        ("y = {}.T", "`y`"),
        ("y = {}.values[:, 4:].astype(float)", "`y`"),
        ("y = {}.iloc[1]['c'] * 2", "`y`"),
        ("y = {}.loc[df.a == 0, 'c']", "`y`"),
        ("[print(row) for _, row in {}.iterrows()]", "`print`"),
    ],
)
def test_nan_is_followed_into_objects(source, reached):
    rec = checked(source.format("df.assign(c=df.a / df.a)"), DATA)
    (message,) = rec.findings.query("severity != 'note'").message
    assert "First NaN: `df.a / df.a`" in message and f"It reached {reached}" in message


@pytest.mark.parametrize("picked", [".iloc[0]", ".values[0]", "[['key']]"])
def test_objects_without_it_are_no_alarm(picked):
    before = f"{DATA}df['key'] = pd.Series([np.nan, 'y'], dtype=object)"
    assert alarms(checked(f"y = df.assign(c=df.a / df.a){picked}\nprint(y)", before)) == []


@pytest.mark.parametrize("masked", ["where(t.i < 2)", "mask(t.i > 1)", "where(t.i[::-1] < 1)"])
def test_a_nan_that_a_mask_leaves_in_is_still_an_alarm(masked):
    errors = checked(f"y = (t.i / t.i).{masked}", MASKED).findings.query("severity == 'error'")
    assert "First NaN: `t.i / t.i`" in errors.message.item()


def test_a_row_is_blamed_on_the_column_that_is_nan_in_it():
    rec = checked("print(t.assign(p=t.i / t.i, q=(t.w - 1) / (t.w - 1), key='k').iloc[0])", MASKED)
    assert "First NaN: `(t.w - 1) / (t.w - 1)`" in rec.findings.message[0]


TWO_GAPS = f"{DATA}t = pd.DataFrame({{'a': [np.nan, 1, 2], 'b': [1, 2, np.nan], 'c': 1.0}})"


@pytest.mark.parametrize(
    "source",
    [
        "y = t.b.values.sum()",
        "y = np.dot(t['b'] * 2, t.c)",
        "y = t[['b', 'c']].to_numpy().sum()",
        "b = t.b.values; a = t.a.values; y = b.sum()",
    ],
)
def test_the_column_whose_gap_spread_is_named(source):
    (message,) = checked(source, TWO_GAPS).findings.query("severity == 'warning'").message
    assert "the first is at index=2, column='b'" in message


def test_the_gaps_of_other_columns_go_unmentioned():
    assert "No NaN or inf in" in checked("y = t.c.sum()", TWO_GAPS).report()


TABLE = f"""{DATA}
t = pd.DataFrame({{
    'g': list('aabbbccd'), 'x': [1, 2, np.nan, 4, 5, 0, 7, 8], 'y': [2, np.nan, 3, 0, 1, 0, 2, 5],
    'c': np.arange(8.0), 'n': range(8),
}})
a = t.x.to_numpy().copy()
"""


@pytest.mark.parametrize(
    ("expression", "spreads"),
    [
        ("t.x.rolling(5).mean()", True),
        ("t.x.rolling(3).max()", True),
        ("t.x.rolling(5, center=True).mean()", True),
        ("t.x[::-1].rolling(4).mean()", True),
        ("t.x.to_xarray().rolling(index=5).mean()", True),
        ("t.x.expanding(3).mean()", False),
        ("t.x.shift(4)", False),
        ("t.x[2:].rolling(3).mean()", False),
        ("t.c.diff().rolling(5).mean()", False),
    ],
)
def test_a_gap_that_a_windows_blank_end_takes_in_has_spread(expression, spreads):
    assert bool(alarms(checked(f"r = {expression}", TABLE))) == spreads


@pytest.mark.parametrize(
    ("source", "where"),
    [
        ("u = t.copy(); u.loc[u.x > 2, 'y'] = np.nan; s = u.y.values.sum()", "index=3, column='y'"),
        ("u = t.copy(); u.loc[u.x > 4, 'c'] = np.nan; s = u.c.values.sum()", "index=4, column='c'"),
        ("u = t[['x', 'c']]; u.iloc[7, 1] = np.nan; s = u.c.values.sum()", "index=7, column='c'"),
        ("a[a > 4] = np.nan; s = a.sum()", "has 3 NaN, first at [4]"),
        ("a[5] = np.nan; a[:4] *= 2; s = a[4:].sum()", "`a[5] = np.nan`"),
        ("s = np.where(a > 4, np.nan, a).sum()", "first at [4]"),
    ],
)
def test_a_fill_among_the_datas_gaps_is_blamed_where_it_spread(source, where):
    (message,) = checked(source, TABLE).findings.query("severity != 'note'").message
    assert message.startswith("First NaN: a fill or a mask") and where in message


@pytest.mark.parametrize(
    "source",
    [
        "u = t.copy(); u.loc[u.x > 2, 'c'] = np.nan; s = u.x.values.sum()",
        "u = t[['x', 'c']]; u.iloc[7, 1] = np.nan; s = u.x.values.sum()",
        "u = t.copy(); u.loc[u.x > 99, 'x'] = np.nan; s = u.x.values.sum()",
        "a[5] = np.nan; s = a[:4].sum()",
        "a[a > 6] = np.nan; s = a[::-1][3:].sum()",
    ],
)
def test_a_fill_elsewhere_in_the_array_leaves_the_blame_with_the_data(source):
    (message,) = checked(source, TABLE).findings.query("severity != 'note'").message
    assert message.startswith("NaN came in with an input")


FILLS = {
    "v = np.ones(9)\nv[0] = np.nan\nv[4] = np.nan\nv[8] = np.nan": ["v[:2]", "v[3:6]", "v[7:]"],
    "v = t.assign(d=1.0).copy()\nv.loc[v.n > 5, 'c'] = np.nan\nv.loc[v.n > 3, 'y'] = np.nan\n"
    "v.iloc[0, -1] = np.nan": ["v.c.values", "v.y.values", "v.d.values"],
}


@pytest.mark.parametrize("source", FILLS)
@pytest.mark.parametrize("which", range(3))
def test_of_several_fills_in_one_array_the_one_that_spread_is_blamed(source, which):
    found = checked(f"{source}\ns = {FILLS[source][which]}.sum()", TABLE).findings
    assert found.query("severity != 'note'").lineno.item() == 2 + which


@pytest.mark.parametrize(
    "move", ["v[4] = v[0]", "v[1:] += v[:-1]", "v.sort()", "v[:] = v[::-1]", "v[[4]] = v[[0]]"]
)
def test_a_fill_that_moves_in_its_array_is_not_taken_for_data(move):
    found = checked(f"v = np.ones(6)\nv[0] = np.nan\n{move}\ns = v[1:].sum()").findings
    assert found.query("kind == 'nan'").lineno.tolist() == [2]


@pytest.mark.parametrize(
    "expression", ["t.x", "t.x * 2", "t.x.mean()", "t.groupby('g').x.mean()", "t.copy().x"]
)
def test_a_note_gives_the_gap_of_the_column_that_was_used(expression):
    (message,) = checked(f"r = {expression}", TABLE).findings.query("kind == 'nan'").message
    assert "index=2, column='x'" in message and "'y'" not in message


@pytest.mark.parametrize("expression", ["p.T", "p.melt()", "p.iloc[1]", "p[1:]"])
def test_a_rearranged_table_is_not_taken_for_the_data(expression):
    found = checked(f"r = {expression}", f"{TABLE}p = t[['x', 'y']].copy()").findings
    assert "first at index=1, column='y'" in found.query("kind == 'nan'").message.item()


@pytest.mark.parametrize(
    "rest", [".c.mean()", "[['c', 'n']].sum()", ".agg(m=('c', 'max'))", ".agg({'c': 'max'})"]
)
def test_a_grouping_of_sound_columns_says_nothing_of_the_others(rest):
    assert checked(f"r = t.groupby('g'){rest}", TABLE).findings.query("kind == 'nan'").empty


@pytest.mark.parametrize(
    "expression", ["t.loc[:, 'c'].sum()", "t.rolling(1).c.sum()", "dated.resample('2D').c.mean()"]
)
def test_nor_does_any_other_way_to_a_sound_column(expression):
    before = f"{TABLE}dated = t.set_axis(pd.date_range('2020', periods=8))"
    assert checked(f"r = {expression}", before).findings.query("kind == 'nan'").empty


@pytest.mark.parametrize("named", ["('n', 'std')", "pd.NamedAgg('c', 'std')"])
def test_a_named_aggregation_is_not_excused_by_another_column(named):
    found = checked(f"r = t.groupby('g').agg(sd={named})", TABLE).findings
    (message,) = found.query("kind == 'nan'").message
    assert message.startswith("First NaN: `t.groupby") and "g='d', column='sd'" in message


@pytest.mark.parametrize(
    "fill",
    [
        "u = df[['a', 'n']].copy(); u.loc[u.a > 0, 'a']",
        "u = df[['a', 'n']].copy(); u.iloc[0, 0]",
        "u = sst.copy(); u.loc[{'lat': 10}]",
    ],
)
def test_a_nan_that_is_set_by_label_is_a_fill(fill):
    found = checked(f"{fill} = np.nan\ny = u.values.sum()", DATA).findings
    assert found.message[0].startswith("First NaN: a fill or a mask")


def test_a_mean_that_skips_the_new_nan_is_not_said_to_hold_it():
    rec = checked("y = np.log(x[:, ::2] - 1.5)\nm = y.mean('time')", MASKED)
    assert "It reached `y`." in rec.findings.message[0]


def test_a_reduction_has_the_cause_of_its_ufunc():
    assert (
        "a division by zero"
        in checked("y = np.divide.reduce(np.arange(1.0, -2, -1))").findings.message[0]
    )


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("xr.DataArray(counts, coords={'t': [1, 2]}).diff('t')", "-45 became 211"),
        ("xr.DataArray(counts[None], dims=['y', 't']).diff(dim='t')", "-45 became 211"),
        ("xr.Dataset({'a': ('t', counts + 9), 'b': ('t', counts)}) - 10", "t[1] of 'b'"),
        ("pd.DataFrame({'f': 1.5, 'wide': [1, 2], 'b': counts}) - 10", "index=1, column='b'"),
        ("xr.DataArray(counts.copy()); y[:] = np.array([300, 1])", "300 became 44"),
        ("pd.Series([4e10, 1]).astype('int32')", "40000000000 became"),
    ],
)
def test_wrong_integers_in_containers_are_one_finding(expression, said):
    found = checked(f"y = {expression}", f"{DATA}counts = np.uint8([50, 5])").findings
    assert said in found.query("kind != 'coverage'").message.item()
