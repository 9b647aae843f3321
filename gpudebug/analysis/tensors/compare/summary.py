"""Describes a comparison of two runs in words."""

import math
from typing import Any

import pandas as pd

from gpudebug.analysis.tensors.compare.errors import DIFFERENT, ORDER_UNCHECKED, ROUNDING, SAME
from gpudebug.analysis.tensors.compare.table import (
    BOTH_ROUNDED,
    NOT_COMPARED,
    ONLY_AFTER,
    ONLY_BEFORE,
)
from gpudebug.units import format_count, format_line

MAX_ROWS_SHOWN = 8
_COUNTED_AS = {
    SAME: "the same",
    ROUNDING: "within rounding",
    DIFFERENT: "different",
    ONLY_BEFORE: ONLY_BEFORE,
    ONLY_AFTER: ONLY_AFTER,
    NOT_COMPARED: NOT_COMPARED,
}
_INPUTS = {SAME: "same inputs", ROUNDING: "inputs within rounding", DIFFERENT: "other inputs"}


def differs(table: pd.DataFrame) -> bool:
    """Whether any pair of tensors is further apart than rounding explains."""
    return bool((table["verdict"] == DIFFERENT).any())


def describe(table: pd.DataFrame, has_gaps: bool = False) -> str:
    """With `has_gaps`, the runs may have had tensors that are not in the table."""
    if table.empty:
        return "Neither run has tensors."
    different = table[table["verdict"] == DIFFERENT]
    rounded = table[table["verdict"] == ROUNDING]
    if len(different):
        lines = _account("First divergence", different.iloc[0], table)
        if len(rounded) and rounded.index[0] < different.index[0]:
            lines.append(f"Rounding differences start at {_place(rounded.iloc[0], table)}.")
    elif len(rounded):
        lines = [_agreement(table, " within rounding", has_gaps)]
        lines += _account("First difference", rounded.iloc[0], table)
    elif (table["verdict"] == SAME).any():
        lines = [_agreement(table, "", has_gaps)]
    else:
        lines = ["No tensor of one run could be compared with a tensor of the other."]
    lines += ["", *_counts(table)]
    if len(different) > 1:
        lines += ["", _listing(different, table)]
    return "\n".join(lines)


def _agreement(table: pd.DataFrame, how: str, has_gaps: bool) -> str:
    whole = not has_gaps and table["verdict"].isin([SAME, ROUNDING]).all()
    tensors = "tensors" if whole else "tensors that could be compared"
    if unchecked := (table["detail"] == ORDER_UNCHECKED).sum():
        return (
            f"The statistics of the {tensors} agree{how}. Only statistics were compared for "
            f"{format_count(unchecked, 'tensor')} with no usable checksum, so values may have "
            "changed places."
        )
    rounded = table[(table["verdict"] == ROUNDING) & (table["basis"] == "statistics")]
    if unequal := sum(math.prod(shape) > 1 for shape in rounded["shape"]):
        return (
            f"The statistics of the {tensors} agree{how}. The values of "
            f"{format_count(unequal, 'tensor')} changed but were not kept, so some may be "
            "further apart."
        )
    return f"The {tensors} agree{how}."


def _account(what: str, row: "pd.Series[Any]", table: pd.DataFrame) -> list[str]:
    inputs = f", {_INPUTS[row['inputs']]}" if row["inputs"] else ""
    lines = [f"{what}: {_place(row, table)}{inputs}."]
    if row["detail"]:
        lines.append(f"  {row['detail']}")
    if not math.isnan(row["max_abs_error"]):
        bound = "at least " if row["basis"] == "statistics" and math.prod(row["shape"]) > 1 else ""
        cosine = "" if math.isnan(row["cosine"]) else f"; cosine similarity {row['cosine']:.6f}"
        dtypes = " against ".join(dict.fromkeys([row["dtype_before"], row["dtype_after"]]))
        lines.append(
            f"  Largest error {bound}{row['max_abs_error']:.3g}, "
            f"relative {row['max_rel_error']:.3g}{cosine}"
        )
        lines.append(f"  Allowed for {dtypes}: rtol {row['rtol']:.3g}, atol {row['atol']:.3g}")
    if row["against_float64"]:
        lines.append(f"  Against float64, {row['against_float64']}.")
    if row["verdict"] == DIFFERENT and row["inputs"] == ROUNDING:
        if row["against_float64"].startswith(BOTH_ROUNDED):
            lines.append("  So the call is right in both runs: it magnifies its inputs' rounding.")
        elif row["rtol"] == 0 and "float" not in row["dtype_before"]:
            lines.append("  Rounding in its inputs is enough to tip a comparison or an index.")
    if row["io"] == "input":
        lines.append("  It came in with this input: no compared call produced it.")
    return lines


def _place(row: "pd.Series[Any]", table: pd.DataFrame) -> str:
    place = f"{row['io']} {row['slot']} of {row['op']}"
    if row["module"]:
        place += f" ({row['module']})"
    if row["filename"]:
        place += f" on {format_line(row['filename'], row['lineno'])}"
    for column in ("step", "rank"):
        if row[column] or (not row["filename"] and table[column].any()):
            place += f", {column} {row[column]}"
    return place


def _counts(table: pd.DataFrame) -> list[str]:
    verdicts, bases = table["verdict"].value_counts(), table["basis"].value_counts()
    counts = [
        f"{verdicts[name]:,} {text}" for name, text in _COUNTED_AS.items() if name in verdicts
    ]
    lines = [f"{format_count(len(table), 'tensor')}: {', '.join(counts)}."]
    if used := [f"{bases[name]:,} by {name}" for name in ("values", "statistics") if name in bases]:
        lines.append(f"Compared {' and '.join(used)}.")
    if "statistics" in bases:
        unchecked = (table["detail"] == ORDER_UNCHECKED).sum()
        order = (
            f"{unchecked:,} of those have no usable checksum of their order. " if unchecked else ""
        )
        lines[-1] += (
            f" {order}Statistics can miss a change; keep the values (--keep-all) to be sure."
        )
    return lines


def _listing(different: pd.DataFrame, table: pd.DataFrame) -> str:
    """Outputs only, where there are some: an input repeats an earlier output."""
    outputs = different[different["io"] == "output"]
    rows = outputs if len(outputs) else different
    shown = rows.head(MAX_ROWS_SHOWN)
    places = [_place(row, table) for _, row in shown.iterrows()]
    width = max(map(len, places))
    lines = [f"{'Tensor':{width}}  {'Abs error':>9}  {'Rel error':>9}  {'Cosine':>9}"]
    for place, (_, row) in zip(places, shown.iterrows(), strict=True):
        numbers = [(row["max_abs_error"], ".3g"), (row["max_rel_error"], ".3g")]
        numbers.append((row["cosine"], ".6f"))
        cells = ["-" if math.isnan(number) else format(number, spec) for number, spec in numbers]
        lines.append(f"{place:{width}}" + "".join(f"  {cell:>9}" for cell in cells))
    if len(rows) > len(shown):
        lines.append(f"and {len(rows) - len(shown):,} more")
    return "\n".join(lines)
