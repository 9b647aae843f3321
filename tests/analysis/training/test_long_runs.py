"""Thinning, and the judging of explosions, on made-up series."""

import numpy as np
import pytest

from gpudebug.analysis.training.explosions import Explosions
from gpudebug.analysis.training.thinning import Thinning
from gpudebug.store.step_rows import ROW

NONE = np.zeros(0, ROW)


def test_thinning_keeps_every_spike_at_its_step():
    values = np.random.default_rng(0).uniform(1, 1.3, (4000, 2))
    spikes = {(2001, 0): 50, (2003, 0): 9, (3000, 1): np.inf, (3001, 1): np.nan, (3500, 1): 1.4}
    for place, value in spikes.items():
        values[place] = value
    thinning, kept = Thinning(), []
    thinning.full_steps = 50
    for step, pair in enumerate(values):
        rows = np.zeros(2, ROW)
        rows["step"], rows["series"], rows["value"] = step, [0, 1], pair
        kept.append(thinning.add(step, rows))
    rows = np.concatenate([*kept, thinning.rest()])
    places = set(zip(rows["step"].tolist(), rows["series"].tolist(), strict=True))
    assert places >= {*spikes, (49, 0), (3999, 0)}
    assert len(places) < values.size / 15
    np.testing.assert_array_equal(rows["value"], values[rows["step"], rows["series"]])


def first_explosion(losses, norms):
    explosions = Explosions()
    for step, (loss, norm) in enumerate(zip(losses, norms, strict=True)):
        if explosions.add(step, (0, loss), (1, norm), NONE, NONE):
            return step
    return None


STEPS = np.arange(150)
NOISE = np.random.default_rng(0).chisquare(1, 150)
HEALTHY = {
    "batches of one": (NOISE, NOISE**0.5),
    "a spike after converging": (np.where(STEPS == 140, 0.5, 0.9**STEPS),) * 2,
    "leaving a plateau": (2 - STEPS / 100, np.minimum(1e-3 * 1.3**STEPS, 1)),
    "a loss around zero": ((STEPS - 10.001) ** 3, np.ones(150)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_series_are_quiet(name):
    assert first_explosion(*HEALTHY[name]) is None


@pytest.mark.parametrize(("growth", "by_step"), [(1.2, 45), (2, 30), (100, 22)])
def test_growth_is_an_explosion(growth, by_step):
    losses = growth ** np.maximum(STEPS - 20.0, 0)
    assert 20 < first_explosion(losses, np.ones(150)) <= by_step
