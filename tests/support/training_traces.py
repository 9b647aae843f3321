"""The steps of a training run, made up."""

import numpy as np
import pandas as pd

from gpudebug.store.tables.training import ALERTS, BAD_STEPS, STEPS
from gpudebug.store.trace import Trace


def training_trace(layers, steps, bad=None, thinned=1, rank=0):
    """Layer `i` is "blocks.i.mlp". `bad` is (step, layer): from that layer on, the outputs
    grow for 30 steps and are then NaN. With `thinned`, a series keeps one step of so many.
    """
    random, names = np.random.default_rng(rank), [f"blocks.{i}.mlp" for i in range(layers)]
    series = [("loss", "loss", layers)] + [(name, "output", i) for i, name in enumerate(names)]
    for kind in ("gradient", "weight"):
        series += [(f"{n}.{p}", kind, i) for i, n in enumerate(names) for p in ("weight", "bias")]
    name, kind, layer = (np.array(column) for column in zip(*series, strict=True))
    at, of = (a.ravel() for a in np.mgrid[: steps // thinned, : len(series)])
    step = at * thinned + random.integers(thinned, size=len(at))
    noise = np.where(kind == "weight", 0.001, 0.15)[of] * random.normal(size=len(at))
    value = np.exp(noise + np.sin(np.arange(len(series)))[of])
    value *= np.where(np.isin(kind, ["loss", "gradient"])[of], 0.2 + np.exp(-5 * step / steps), 1)
    tables = {}
    if bad:
        bad_step, bad_layer = bad
        hit = (layer[of] >= bad_layer) & (kind[of] != "weight")
        value *= np.where(hit, 1.3 ** np.clip(step - bad_step + 30, 0, 30), 1)
        value[(hit & (step == bad_step)) | (step > bad_step)] = np.nan
        where = {"name": names[bad_layer]}
        failure = {"step": bad_step, "kind": "NaN", "phase": "forward", "headline": "It is NaN."}
        warning = {"step": bad_step - 20, "is_warning": True, "headline": "It explodes."}
        tables[BAD_STEPS.name] = BAD_STEPS.build([failure | where])
        tables[ALERTS.name] = ALERTS.build([{"topic": "explosion"} | warning | where])
    rows = {"step": step, "name": name[of], "kind": kind[of], "value": value, "rms": value}
    rows |= {"time_ns": 1000 * step, "skipped": step == 3}
    tables[STEPS.name] = STEPS.build(pd.DataFrame(rows))
    return Trace({"title": "In[1]", "status": "ok", "rank": rank}, tables=tables)
