"""The table of steps, and the step that went wrong."""

import pandas as pd

from gpudebug.store.tables.training import ALERTS, BAD_STEPS, STEPS
from gpudebug.store.trace import Trace


def steps_table(trace: Trace) -> pd.DataFrame:
    return trace.table(STEPS).copy(deep=False)


def bad_steps(trace: Trace) -> pd.DataFrame:
    """The row of BAD_STEPS of each rank that has one, with the first to go wrong first.

    In one step, a rank whose own batch or forward pass failed comes before those that only got
    its gradients.
    """
    rows = trace.table(BAD_STEPS).drop_duplicates("rank", keep="last")
    order = {
        "phase_order": rows["phase"].map({"batch": 0, "forward": 1, "backward": 2, "update": 3}),
        "is_elsewhere": ~rows["rerun"].isin(["reproduced", "traced"]),
    }
    return rows.assign(**order).sort_values(["step", *order, "rank"])[rows.columns]


def alerts(trace: Trace) -> pd.DataFrame:
    """The rows of ALERTS that still hold."""
    rows = trace.table(ALERTS).drop_duplicates(["topic", "rank"], keep="last")
    return rows[rows["headline"] != ""].sort_values("step", kind="stable")
