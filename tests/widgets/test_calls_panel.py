import pytest

from gpudebug.widgets.code_view import WINDOW_LINES
from gpudebug.widgets.panel import Focus, Pick
from gpudebug.widgets.panels.calls import CallsPanel
from tests.support.traced_calls import traced

SOURCE = "import numpy as np\nx = np.ones(2)\nfor _ in range(300):\n    x = x + 1\ny = -x\n"


@pytest.fixture
def panel():
    made = CallsPanel(traced(SOURCE).trace, Focus())
    yield made
    made.close()


def test_picking_a_call_moves_the_focus(panel):
    panel.table.selected = 301
    pick = panel.focus.picked
    assert (pick.call_id, pick.line[1], panel.code.selected) == (301, 5, 301)
    assert pick.time_ns >= panel.table.frame["time_ns"].max()
    shown = panel.code.window["lines"]
    assert len(shown) == WINDOW_LINES and shown[-1]["call"] == 301


def test_it_follows_the_focus_without_moving_it(panel):
    calls, focus = panel.table.frame, panel.focus
    focus.picked = pick = Pick(time_ns=int(calls["time_ns"][200]) + 1)
    assert (panel.table.selected, panel.code.selected, focus.picked) == (200, 200, pick)
    focus.picked = Pick(line=(calls["filename"][0], 4))
    assert panel.table.selected == 200
    focus.picked = Pick(line=(calls["filename"][0], 2))
    assert panel.table.selected == 0
    focus.picked = Pick(time_ns=pick.time_ns, line=(calls["filename"][0], 2), is_block=True)
    assert (panel.table.selected, panel.code.selected) == (None, None)
    assert "No traced call made this block" in panel.absence.value
    focus.picked = Pick(call_id=7)
    assert (panel.table.selected, panel.absence.value) == (7, "")


def test_the_button_reports_problems(panel, tmp_path):
    row = panel.exporter
    row.path.value = str(tmp_path / "<b>.txt")
    row.button.click()
    assert "&lt;b&gt;.txt" in row.status.value and not row.button.disabled
    row.path.value, row.scope.value = str(tmp_path / "a.py"), "selected"
    row.button.click()
    assert "Select a call" in row.status.value
    row.scope.index = 0
    row.button.click()
    assert "302 calls" in row.status.value


def test_it_says_why_it_lacks_what_pytorch_did():
    pytest.importorskip("torch")
    source = "a = np.ones(3) * 2\nt = torch.ones(500, 500)\nu = t * 2 + 1"
    trace = traced(source, "import torch", tensors=True).trace
    panel = CallsPanel(trace, Focus())
    panel.follow(Pick(line=(trace.meta["filename"], 3)))
    assert "operators are not among them" in panel.absence.value
    assert "the 2 calls traced for a replay. The report counts the 5 that" in panel.counts.value


def test_equal_counts_need_no_word():
    assert not CallsPanel(traced("np.ones(3) * 2", tensors=True).trace, Focus()).counts.value
