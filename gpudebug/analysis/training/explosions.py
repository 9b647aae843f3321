"""Tells a loss or a gradient that explodes from one that is noisy, or that rises as it learns."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.training.thinning import Rows

WARM_UP = 8  # steps, in which a series' usual level is learnt quickly
RISE_IN_WARM_UP, RISE, FALL = 2.0, 1.05, 0.99  # the most that a level moves in a step
FLOOR = 0.25  # of the level after the warm-up: to return to where it began is no explosion
RAISED = 3.0  # times its level; each of the following is such a factor too
SUDDEN = (np.inf, 1e4, 1e3, 1e3, 100.0)  # in one step, by how many steps came before
LASTING_LOSS, LASTING_GRADIENT, LASTING_STEPS = 10.0, 20.0, 3
RUNAWAY = 1e4  # for an output, whose growth a normalisation may hide from the loss
BEYOND_LEARNING = 1e4  # below this, a gradient may rise because the loss leaves a plateau

# The rows of the state, which has a column for each series.
_LEVEL, _FLOOR, _LAST, _RATIO, _COUNT, _RAISED_AT = range(6)


class Explosion(NamedTuple):
    what: str  # "loss", "gradient" or "output"
    value: float
    usual: float
    # The series in which it began, when, and by what factor; -1 if no layer stands out.
    series: int
    since: int
    factor: float


class Explosions:
    """Follows the upper envelope of each series, and compares each step with it."""

    def __init__(self) -> None:
        self._state, self._now = np.zeros((6, 0)), np.zeros((6, 0))
        self._series = np.zeros(0, int)  # the columns of `_now`
        self._lasting: dict[int, int] = {}  # steps, by series
        self._lowest: dict[int, float] = {}  # by the series of a loss

    def add(
        self,
        step: int,
        loss: tuple[int, float],
        norm: tuple[int, float],
        outputs: Rows,
        grads: Rows,
    ) -> Explosion | None:
        """`loss` and the gradients' total `norm` come with their series. Rows go forward."""
        series = np.concatenate([[loss[0], norm[0]], outputs["series"], grads["series"]])
        values = np.abs(np.concatenate([[loss[1], norm[1]], outputs["rms"], grads["value"]]))
        if series.tobytes() != self._series.tobytes():
            self._switch_to(series)
        now = self._now
        usual, counts = now[_LEVEL].tolist(), now[_COUNT].tolist()
        _follow(now, values, step, is_warm=min(counts) >= WARM_UP)
        ratios = now[_RATIO].tolist()
        is_best = loss[1] < self._lowest.get(loss[0], np.inf)
        if is_best:
            self._lowest[loss[0]] = loss[1]
        if max(ratios) < LASTING_LOSS:
            self._lasting[loss[0]] = self._lasting[norm[0]] = 0
            return None
        # A loss that can be negative has no natural zero, so its size says nothing.
        loss_ratio = ratios[0] if self._lowest.get(loss[0], 0) >= 0 else 0.0
        norm_ratio = 0.0 if is_best and ratios[1] < BEYOND_LEARNING else ratios[1]
        is_lasting = loss_ratio >= LASTING_LOSS, norm_ratio >= LASTING_GRADIENT and loss_ratio > 1
        # The first losses may be small by chance, so then a layer's output must have grown too.
        of_outputs = slice(2, 2 + len(outputs))
        has_grown = max(ratios[of_outputs], default=0) >= LASTING_LOSS
        for at, ratio in enumerate((loss_ratio, norm_ratio)):
            count = min(int(counts[at]), len(SUDDEN) - 1)
            is_sudden = ratio >= SUDDEN[count] and (has_grown or count == len(SUDDEN) - 1)
            lasted = self._lasting.get(series[at], 0) + 1 if is_lasting[at] else 0
            self._lasting[series[at]] = lasted
            if lasted >= LASTING_STEPS or is_sudden:
                began = _beginning(series[2:], now[:, 2:], len(outputs), of_loss=at == 0)
                return Explosion(("loss", "gradient")[at], values[at], usual[at], *began)
        sizes = np.minimum(now[_RATIO], now[_LAST])[of_outputs]
        if sizes.max(initial=0) >= RUNAWAY:
            at = 2 + int(sizes.argmax())
            began = _beginning(series[2:], now[:, 2:], len(outputs), of_loss=False)
            return Explosion("output", values[at], usual[at], *began)
        return None

    def _switch_to(self, series: NDArray[Any]) -> None:
        """Most steps have the same series as the one before, whose state is then at hand."""
        self._state[:, self._series] = self._now
        missing = int(series.max()) + 1 - self._state.shape[1]
        self._state = np.pad(self._state, [(0, 0), (0, max(missing, 0))])
        self._series, self._now = series, np.ascontiguousarray(self._state[:, series])


def _follow(state: NDArray[Any], values: NDArray[Any], step: int, is_warm: bool) -> None:
    level, floor, last, ratio, count, raised_at = state
    values = np.where(np.isfinite(values), values, 0)
    raised_at[ratio < RAISED] = step
    if is_warm:
        np.divide(values, level, out=ratio)
        np.maximum(np.maximum(level * FALL, floor), np.minimum(values, level * RISE), out=level)
        last[:] = values
        return
    is_warming = count < WARM_UP
    ratio[:] = values / np.where(level > 0, level, np.inf)
    reached = np.minimum(values, level * np.where(is_warming, RISE_IN_WARM_UP, RISE))
    # What rose and then fell again in the first steps was noise.
    noise = np.where(is_warming & (values < last), last, floor)
    kept = np.maximum(level * np.where(is_warming, 1, FALL), noise)
    level[:] = np.where(level > 0, np.maximum(kept, reached), values)
    floor[is_warming] = FLOOR * level[is_warming]
    last[:] = values
    count += values > 0


def _beginning(
    series: NDArray[Any], state: NDArray[Any], output_count: int, of_loss: bool
) -> tuple[int, int, float]:
    """An output grows from its layer forward, and a gradient from its layer backward."""
    outputs, gradients = state[_RATIO, :output_count], state[_RATIO, output_count:]
    if (most := outputs.max(initial=0)) >= RAISED:
        raised = np.flatnonzero(outputs >= max(RAISED, min(most, 1e6) ** (1 / 3)))
    elif (most := gradients.max(initial=0)) >= RAISED and not (of_loss and output_count):
        raised = output_count + np.flatnonzero(gradients >= max(RAISED, most**0.5))[::-1]
    else:
        return -1, 0, 0.0
    first = raised[state[_RAISED_AT, raised].argmin()]
    return series[first], int(state[_RAISED_AT, first]), state[_RATIO, first]
