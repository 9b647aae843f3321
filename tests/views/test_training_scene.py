import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from gpudebug.store.tables.training import BAD_STEPS, STEPS
from gpudebug.store.trace import Trace
from gpudebug.views.scene import without_bytes
from gpudebug.views.training_plot import training_picture
from gpudebug.views.training_scene import MISSING, TrainingScene
from tests.support.training_traces import training_trace


def scene_of(rows, bad=()):
    rows = [{"name": "w", "kind": "gradient", "rms": row["value"]} | row for row in rows]
    return TrainingScene(
        Trace(tables={STEPS.name: STEPS.build(rows), BAD_STEPS.name: BAD_STEPS.build(bad)})
    )


def test_a_column_keeps_its_spike_and_the_bad_step_hides_nothing_before_it():
    values = {123: 50.0, 776: 1e300, 777: np.nan}
    rows = [{"step": step, "value": values.get(step, 1.0)} for step in range(1000)]
    grid = scene_of(rows, [{"step": 777, "phase": "backward"}]).grid(0, 1000, 10)
    assert (grid.start, grid.width) == (-23, 100)
    expected = [1, 50, 1, 1, 1, 1, 1, np.finfo("f4").max, np.nan, 1, 1]
    np.testing.assert_array_equal(grid.values, [expected])


def test_an_overflow_that_a_scaler_caught_is_a_skipped_step_and_not_red():
    rows = [{"step": step, "value": np.inf, "skipped": True} for step in (0, 2)]
    rows += [{"step": 1, "value": 2.0}, {"step": 1, "kind": "loss", "name": "loss", "value": -3.0}]
    grid = scene_of(rows, [{"step": 2, "phase": "forward"}]).grid(0, 3, 3)
    assert grid.values.tolist() == [[MISSING, -3, MISSING], [MISSING, 2, np.inf]]
    assert grid.skipped.tolist() == [True, False, True]


def test_a_live_update_does_not_grow_with_the_run():
    for steps, thinned in ((500, 2), (500_000, 2000)):
        trace, buffers = training_trace(100, steps, thinned=thinned), []
        scene = TrainingScene(replace(trace, meta={"status": "running"}))
        without_bytes(scene.describe(), buffers)
        assert 100_000 < sum(map(len, buffers)) < 450_000


@pytest.mark.parametrize(
    ("scene", "is_red"),
    [
        (lambda: TrainingScene(training_trace(120, 4000, bad=(3000, 7), thinned=100)), True),
        (lambda: scene_of([{"step": 0, "name": r"$\frac$", "value": 0.0}]), False),
        (lambda: scene_of([]), False),
    ],
    ids=["broken", "one zero", "empty"],
)
def test_the_picture_is_red_only_where_something_is_wrong(scene, is_red):
    png = training_picture(scene())
    red, green, _ = np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).reshape(-1, 3).T
    assert ((red > 200) & (green < 80)).any() == is_red and len(png) < 40_000
