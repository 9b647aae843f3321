from gpudebug.store import ranks
from gpudebug.widgets.tabs import Tabs
from tests.support.training_traces import training_trace


def test_a_drag_gets_finer_columns_and_a_click_moves_the_focus():
    tabs = Tabs(ranks.merge({rank: training_trace(2, 2000, rank=rank) for rank in (0, 1)}, 0))
    panel = tabs.panels["Training"]
    panel._receive(None, {"zoom": [700, 750]}, [])
    panel.refresh(tabs.trace)
    grids = panel.widget.scene["grids"]["1"]
    assert grids["whole"]["layers"]["width"] == 5
    assert (grids["zoom"]["layers"]["start"], grids["zoom"]["layers"]["width"]) == (700, 1)
    panel._receive(None, {"step": 720}, [])
    assert tabs.focus.picked.time_ns == 720_000
    tabs.close()
