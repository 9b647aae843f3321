"""Tells a loss or a gradient that explodes from one that is noisy, or that rises as it learns."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.training.thinning import Rows, grown

WARM_UP = 8  # steps, in which a series' usual level is learnt quickly
RISE_IN_WARM_UP, RISE, FALL = 2.0, 1.05, 0.99  # the most that a level moves in a step
FLOOR = 0.25  # of the level after the warm-up: to return to where it began is no explosion
RAISED = 3.0  # times its level; each of the following is such a factor too
SUDDEN = (np.inf, 1e4, 1e3, 1e3, 100.0)  # in one step, by how many steps came before
LASTING_LOSS, LASTING_GRADIENT, LASTING_STEPS = 10.0, 20.0, 3
RUNAWAY = 1e4  # for an output, whose growth a normalisation may hide from the loss
BEYOND_LEARNING = 1e4  # below this, a gradient may rise because the loss leaves a plateau

_STATE = np.dtype(
    [(name, "f8") for name in ("level", "floor", "last", "ratio")]
    + [(name, "i8") for name in ("count", "raised_at")]
)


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
        self._state = np.zeros(0, _STATE)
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
        values = np.concatenate([[loss[1], norm[1]], outputs["rms"], grads["value"]])
        self._state = grown(self._state, int(series.max()) + 1, np.zeros((), _STATE))
        before = self._state[series]
        with np.errstate(all="ignore"):
            now = self._state[series] = _followed(before, np.abs(values), step)
        is_best = loss[1] < self._lowest.get(loss[0], np.inf)
        if is_best:
            self._lowest[loss[0]] = loss[1]
        # A loss that can be negative has no natural zero, so its size says nothing.
        loss_ratio = now["ratio"][0] if self._lowest.get(loss[0], 0) >= 0 else 0.0
        norm_ratio = 0.0 if is_best and now["ratio"][1] < BEYOND_LEARNING else now["ratio"][1]
        is_lasting = loss_ratio >= LASTING_LOSS, norm_ratio >= LASTING_GRADIENT and loss_ratio > 1
        # The first losses may be small by chance, so then a layer's output must have grown too.
        has_grown = now["ratio"][2 : 2 + len(outputs)].max(initial=0) >= LASTING_LOSS
        for at, ratio in enumerate((loss_ratio, norm_ratio)):
            count = min(before["count"][at], len(SUDDEN) - 1)
            is_sudden = ratio >= SUDDEN[count] and (has_grown or count == len(SUDDEN) - 1)
            lasted = self._lasting.get(series[at], 0) + 1 if is_lasting[at] else 0
            self._lasting[series[at]] = lasted
            if lasted >= LASTING_STEPS or is_sudden:
                found = ("loss", "gradient")[at], values[at], before["level"][at]
                return Explosion(*found, *_beginning(series[2:], now[2:], len(outputs), at == 0))
        of_outputs = slice(2, 2 + len(outputs))
        if (
            has_grown
            and (sizes := np.minimum(now["ratio"], now["last"])[of_outputs]).max() >= RUNAWAY
        ):
            at = 2 + int(sizes.argmax())
            began = _beginning(series[2:], now[2:], len(outputs), False)
            return Explosion("output", values[at], before["level"][at], *began)
        return None


def _followed(state: NDArray[Any], values: NDArray[np.float64], step: int) -> NDArray[Any]:
    new, level, is_finite = state.copy(), state["level"], np.isfinite(values)
    is_warming = state["count"] < WARM_UP
    values = np.where(is_finite, values, 0)
    ratio = np.where(level > 0, values / level, 0)
    reached = np.minimum(values, level * np.where(is_warming, RISE_IN_WARM_UP, RISE))
    # What rose and then fell again in the first steps was noise.
    noise = np.where(is_warming & (values < state["last"]), state["last"], state["floor"])
    kept = np.maximum(level * np.where(is_warming, 1, FALL), noise)
    new["level"] = np.where(level > 0, np.maximum(kept, reached), values)
    new["floor"] = np.where(is_warming, FLOOR * new["level"], state["floor"])
    new["raised_at"] = np.where(state["ratio"] >= RAISED, state["raised_at"], step)
    new["last"], new["ratio"] = values, ratio
    new["count"] += values > 0
    return new


def _beginning(
    series: NDArray[Any], state: NDArray[Any], output_count: int, of_loss: bool
) -> tuple[int, int, float]:
    """An output grows from its layer forward, and a gradient from its layer backward."""
    outputs, gradients = state["ratio"][:output_count], state["ratio"][output_count:]
    if (most := outputs.max(initial=0)) >= RAISED:
        raised = np.flatnonzero(outputs >= max(RAISED, min(most, 1e6) ** (1 / 3)))
    elif (most := gradients.max(initial=0)) >= RAISED and not (of_loss and output_count):
        raised = output_count + np.flatnonzero(gradients >= max(RAISED, most**0.5))[::-1]
    else:
        return -1, 0, 0.0
    first = raised[state["raised_at"][raised].argmin()]
    return series[first], state["raised_at"][first], state["ratio"][first]
