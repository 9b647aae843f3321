import json
from dataclasses import replace

import numpy as np
import pytest

import gpudebug
from gpudebug.widgets.panel import Focus, Pick
from gpudebug.widgets.panels import tensors
from gpudebug.widgets.panels.tensors import TensorsPanel
from gpudebug.widgets.tabs import Tabs
from tests.support.traced_calls import checked

UNEVEN = "from scipy import stats\nt = np.full((5, 4), 2.0); t[0] = 9; t[3, 1] = -3\n"


def grow(x):
    doubled = x * 2
    return np.log(doubled)


@pytest.fixture
def open_panel():
    panels = []

    def make(rec):
        panels.append(TensorsPanel(rec._trace, Focus()))
        return panels[-1]

    yield make
    for panel in panels:
        panel.close()


def test_choosing_a_tensor_sets_the_focus_and_the_panel_follows_it(open_panel):
    x = np.ones(3)
    with gpudebug.record(tensors=True) as rec:
        grow(x)
    panel, rows = open_panel(rec), rec.tensors
    assert panel.focus.picked.call_id is None
    assert "were not kept" in panel.inspector.about["absence"]

    assert list(panel.table.frame["call"]) == ["x * 2"] * 2 + ["np.log(doubled)"] * 2
    panel.table.selected = 2
    assert panel.inspector.about["title"] == "2: input doubled of np.log(doubled)"
    assert panel.inspector.about["source"] == "return np.log(doubled)"
    assert (panel.focus.picked.call_id, panel.focus.picked.line[1]) == tuple(
        rows.loc[2, ["call_id", "lineno"]]
    )

    panel.focus.picked = Pick(call_id=int(rows.loc[0, "call_id"]))
    assert panel.table.selected == panel.plot.selected == 1
    panel.filter.value = "With NaN or inf"
    assert panel.table.frame.empty and panel.plot.plot["count"] == 0
    panel.focus.picked = Pick(line=(rows.loc[3, "filename"], int(rows.loc[3, "lineno"])))
    assert (panel.table.selected, panel.filter.value) == (3, "All tensors")
    panel.focus.picked = Pick(time_ns=int(rows.loc[1, "time_ns"]))
    assert (panel.table.selected, panel.absence.value) == (1, "")
    panel.focus.picked = Pick(call_id=10**6, is_block=True)
    assert panel.table.selected is None and "no tensor for this block" in panel.absence.value


def test_a_growing_recording_turns_to_its_first_nan_unless_the_user_chose(open_panel):
    good, bad = np.ones(3), np.array([1.0, -1.0])
    with gpudebug.record(tensors=True) as first:
        grow(good)
    with gpudebug.record(tensors=True) as later, np.errstate(invalid="ignore"):
        grow(good)
        grow(bad)
    untouched, chosen = open_panel(first), open_panel(first)
    chosen.table.selected = 0
    for panel in (untouched, chosen):
        panel.refresh(later._trace)
    assert (untouched.table.selected, chosen.table.selected) == (7, 0)
    assert untouched.inspector.cursor["index"] == (1,)
    assert len(chosen.table.frame) == 8


def test_no_tab_without_tensors():
    with gpudebug.record() as rec:
        np.ones(3)
    assert not TensorsPanel.has_content(rec._trace)


@pytest.mark.parametrize(
    "array",
    [
        np.array(True),
        np.full(3, np.nan),
        np.array([2**64 - 1, 0], np.uint64),
        np.array([[1j, np.inf]], np.complex64),
        np.array([5e-324, 0]),
        np.ones((2, 1, 3, 2), ">f2"),
        np.ones(2, np.longdouble),
    ],
    ids=lambda array: array.dtype.str,
)
def test_any_numbers_can_be_drawn(open_panel, tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    inspector = open_panel(gpudebug.load(tmp_path)).inspector
    assert np.prod(inspector.heat["grid"]) == np.prod(array.shape[-2:])
    assert inspector.cursor["window"].count("<td>") == np.prod(array.shape[-2:])
    json.dumps([inspector.about, inspector.cursor], allow_nan=False)


def test_a_large_tab_of_a_running_cell_is_made_when_it_is_opened(monkeypatch):
    monkeypatch.setattr(tensors, "SLOW_ROWS", 1)
    with gpudebug.record(tensors=True) as rec:
        grow(np.ones(3))
    tabs = Tabs(replace(rec._trace, meta=rec._trace.meta | {"status": "running"}))
    try:
        assert "Calls" in tabs.panels and "Tensors" not in tabs.panels
        tabs.widget.children[1].selected_index = tabs.titles.index("Tensors")
        assert len(tabs.panels["Tensors"].table.frame) == len(rec.tensors)
    finally:
        tabs.close()


@pytest.mark.parametrize(
    ("cell", "culprit"),
    [
        ("import torch; t = torch.ones(3, 4, 5); t[2, 1, 3] = -1; u = t.log()", (2, 1, 3)),
        ("t = np.ones((5, 6), 'f4'); t[3, 4:] = 3e38; u = t.sum(axis=1)", (3, 4)),
        ("t = np.ones((4, 4), 'f4'); t[2, 3] = 3e38; u = t @ (t.T + 8)", (2, 3)),
        ("t = np.ones((3, 4)); t[0, 0], t[1, 2] = np.nan, -1; u = np.log(t)", (1, 2)),
        (f"{UNEVEN}r = stats.gmean(t, axis=0)", (3, 1)),
        (f"{UNEVEN}r = stats.boxcox_llf(0.5, t)", (3, 1)),
    ],
)
def test_an_input_opens_at_the_culprit_and_leads_back(open_panel, cell, culprit):
    pytest.importorskip("torch" if "torch" in cell else "numpy")
    inspector = open_panel(checked(cell)).inspector
    output, spoilt = inspector.about["label"], inspector.cursor["index"]
    label, name = inspector.about["beside"][0]
    inspector._receive(None, {"beside": label}, [])
    assert (name, inspector.cursor["index"]) == ("input t", culprit)
    inspector._receive(None, {"beside": output}, [])
    assert inspector.cursor["index"] == spoilt


def test_a_block_of_pytorchs_leads_to_the_output_that_it_holds():
    pytest.importorskip("torch")
    rec = checked("import torch\nbig = torch.ones(500, 500) * 2\nsmall = big[0] + 1")
    tabs = Tabs(rec._trace)
    tabs._open("Tensors")
    made = rec.blocks.query("live and lineno == 2").iloc[0]
    tabs.timeline._handle({"block": {"block_id": int(made.name), "x": made["alloc_time_ns"]}})
    row = rec.tensors.iloc[tabs.panels["Tensors"].table.selected]
    tabs.close()
    assert (row["op"], row["io"]) == ("mul", "output")


def test_a_block_leads_to_its_own_among_several_results():
    rec = checked("u, s, vt = np.linalg.svd(x)", "x = np.random.rand(3, 70)", api=True)
    tabs = Tabs(rec._trace)
    tabs._open("Tensors")
    for nbytes, shape in [(70 * 70 * 8, (70, 70)), (3 * 3 * 8, (3, 3))]:
        block_id = rec.blocks.query(f"live and nbytes == {nbytes}").index[0]
        tabs.timeline._handle({"block": {"block_id": int(block_id), "x": 0}})
        assert tabs.panels["Tensors"].inspector.about["shape"] == shape
    tabs.close()


def test_a_number_that_is_nearly_whole_stays_short_in_the_table():
    assert list(map(tensors._brief, [0.99996, 2 - 1e-15, 2.0])) == ["0.99996", "≈2", "2"]


@pytest.mark.parametrize("options", [{}, {"keep_all": True}])
def test_tensors_are_named_as_in_the_source(open_panel, options):
    source = "b = 2 * a\nnp.stack([a, b])\nq, r = np.divmod(a[1:], b.max())"
    rows = open_panel(checked(source, "a = np.ones(3)", **options)).table.frame
    named = rows["tensor"].astype(str).groupby(rows["op"]).agg(", ".join)
    assert named["mul"] == "input a, output b"
    assert named["stack"] == "input 0, input 1, output 0"
    assert named["divmod"] == "input a[1:], input b.max(), output 0, output 1"
