"""How memory use changed from one run to another, by memory space and by line."""

import numpy as np
import pandas as pd

from gpudebug.analysis.memory.line_matching import match_lines
from gpudebug.analysis.memory.usage import by_line, summary
from gpudebug.store.tables.memory import SPACE
from gpudebug.store.trace import Trace

LINE_MEASURES = ["peak_bytes", "end_bytes", "total_bytes", "allocations"]
SPACE_MEASURES = ["peak_bytes", "start_bytes", "end_bytes", "allocations", "failures"]


def diff_spaces(before: Trace, after: Trace) -> pd.DataFrame:
    """Each of SPACE_MEASURES as `<name>_before`, `<name>_after` and `<name>_change`."""
    old, new = _comparable(before, after, summary(before), summary(after))
    return _side_by_side(old, new, SPACE, SPACE_MEASURES)


def diff_lines(before: Trace, after: Trace) -> pd.DataFrame:
    """A row per space and line, those that grew most first.

    `filename`, `lineno` and `source` are the later run's, if it has the line. `status` is "new",
    "gone", "grew", "shrank" or "same".
    """
    old, new = _comparable(before, after, by_line(before), by_line(after))
    counterparts = match_lines(before, after) | {("", 0): ("", 0)}
    old_places = list(zip(old["filename"], old["lineno"], strict=True))
    keys: dict[object, int] = {}
    old["key"] = [keys.setdefault(counterparts.get(p, ("gone", p)), len(keys)) for p in old_places]
    new_places = zip(new["filename"], new["lineno"], strict=True)
    new["key"] = [keys.setdefault(place, len(keys)) for place in new_places]
    old, new = (side.astype({"key": np.int64}) for side in (old, new))
    table = _side_by_side(old, new, [*SPACE, "key"], LINE_MEASURES)

    place = ["filename", "lineno", "source"]
    shown = pd.concat([new, old]).drop_duplicates("key").set_index("key")[place]
    earlier = old.drop_duplicates("key").set_index("key")[place[:2]].add_suffix("_before")
    table = table.join(shown, on="key").join(earlier.astype({"lineno_before": "Int64"}), on="key")
    table["filename_before"] = table["filename_before"].fillna("")

    peak, end, total, count = (table[f"{name}_change"] for name in LINE_MEASURES)
    held = peak.where(peak.abs() >= end.abs(), end)
    growth = held.where(held != 0, total.where(total != 0, count))
    known = [table[f"in_{side}"] for side in ("before", "after")]
    table["status"] = np.select(
        [~known[0], ~known[1], growth > 0, growth < 0], ["new", "gone", "grew", "shrank"], "same"
    )
    order = np.lexsort((-count, -total, -held))
    measures = [f"{n}_{side}" for n in LINE_MEASURES for side in ("change", "before", "after")]
    columns = [*SPACE, *place, "status", *measures, "filename_before", "lineno_before"]
    return table.iloc[order][columns].reset_index(drop=True)


def _comparable(
    before: Trace, after: Trace, old: pd.DataFrame, new: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Adds up the workers unless both runs name them alike. Dask renames them on each start."""
    if set(summary(before)["worker"]) == set(summary(after)["worker"]):
        return old, new

    def pooled(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(worker=table["worker"].where(table["worker"] == "", "all workers"))

    return pooled(old), pooled(new)


def _side_by_side(
    old: pd.DataFrame, new: pd.DataFrame, key: list[str], measures: list[str]
) -> pd.DataFrame:
    sides = []
    for side, rows in (("after", new), ("before", old)):
        totals = rows[measures].astype("Int64").add_suffix(f"_{side}")
        sides.append(pd.concat([rows[key], totals], axis=1).assign(**{f"in_{side}": 1}))
    stacked = pd.concat(sides, ignore_index=True)
    numbers = [name for name in stacked.columns if name not in key]
    stacked[numbers] = stacked[numbers].fillna(0).astype(np.int64)
    table = stacked.groupby(key, sort=False, as_index=False).sum()
    for name in measures:
        table[f"{name}_change"] = table[f"{name}_after"] - table[f"{name}_before"]
    return table.astype({"in_before": bool, "in_after": bool})
