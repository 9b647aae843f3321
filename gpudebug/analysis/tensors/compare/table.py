"""A row per pair of tensors: how far apart they are, and what that means."""

import math
import struct
from typing import Any

import pandas as pd

from gpudebug.analysis.tensors.compare import errors, reference, tolerance
from gpudebug.analysis.tensors.compare.alignment import ComparedCall, Row, align, calls_of
from gpudebug.analysis.tensors.compare.errors import DIFFERENT, ROUNDING, SAME, Errors
from gpudebug.analysis.tensors.compare.regions import region_text, written_regions
from gpudebug.analysis.tensors.compare.tolerance import Tolerance, precision
from gpudebug.errors import GpudebugError, UsageError
from gpudebug.progress import Progress
from gpudebug.store.tables.tensors import MEASURES, TENSORS, UNINITIALISED, parse_shape
from gpudebug.store.tensors.arrays import row_array
from gpudebug.store.trace import Trace

ONLY_BEFORE, ONLY_AFTER, NOT_COMPARED = "only before", "only after", "not compared"
BOTH_ROUNDED = "both are within rounding"
MAX_REFERENCES = 32  # a float64 result costs as much as the call did

_PLACE = ["op", "io", "slot", "step", "rank", "filename", "lineno", "module"]
COLUMNS: dict[str, Any] = {
    **dict.fromkeys(["op", "io"], object),
    **dict.fromkeys(["slot", "step", "lineno"], "int64"),
    **dict.fromkeys(["verdict", "basis"], object),
    **dict.fromkeys(["max_abs_error", "max_rel_error", "cosine"], "float64"),
    "mismatches": "Int64",
    **dict.fromkeys(["first_index", "inputs", "against_float64", "detail"], object),
    **dict.fromkeys(["rtol", "atol"], "float64"),
    **dict.fromkeys(["shape", "dtype_before", "dtype_after"], object),
    **dict.fromkeys(["label_before", "label_after"], "Int64"),
    **dict.fromkeys(["filename", "module"], object),
    "rank": "int64",
}
_BLANK = dict.fromkeys(COLUMNS) | dict.fromkeys(
    ["basis", "inputs", "against_float64", "detail"], ""
)


def compare_tensors(
    before: Trace, after: Trace, rtol: float | None = None, atol: float | None = None
) -> pd.DataFrame:
    """In execution order. Tolerances that are left out suit each pair's dtypes and operation."""
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise UsageError(f"{name} must be a number, 0 or more, not {value!r}.")
    pairs = align(calls_of(before.table(TENSORS)), calls_of(after.table(TENSORS)))
    comparer = _Comparer(before, after, rtol, atol)
    rows = [
        row for pair in Progress(pairs, "Comparing", unit=" calls") for row in comparer.rows(*pair)
    ]
    return pd.DataFrame(
        {name: pd.Series([row[name] for row in rows], dtype=kind) for name, kind in COLUMNS.items()}
    )


class _Comparer:
    """Compares the tensors of paired calls, and carries tolerances from call to call."""

    def __init__(self, before: Trace, after: Trace, rtol: float | None, atol: float | None) -> None:
        self._traces = before, after
        self._blobs = before.blobs, after.blobs
        self._rtol, self._atol = rtol, atol
        # Each output's tolerance, by its statistics. It applies again when that is an input.
        self._allowed: dict[tuple[Any, ...], Tolerance] = {}
        self._references_left = MAX_REFERENCES

    def rows(self, before: ComparedCall | None, after: ComparedCall | None) -> list[Row]:
        ours, theirs = (call.rows if call else {} for call in (before, after))
        rows: list[Row] = []
        for place in sorted(ours.keys() | theirs.keys()):
            a, b = ours.get(place), theirs.get(place)
            row = _identity(a, b)
            if before and after and a and b:
                inputs = [row for row in rows if row["io"] == "input" and place[0] == "output"]
                row |= self._compare((before, after), a, b, inputs)
            rows.append(row)
        return rows

    def _compare(
        self, calls: tuple[ComparedCall, ComparedCall], a: Row, b: Row, inputs: list[Row]
    ) -> Row:
        if UNINITIALISED in (a["note"], b["note"]):
            return {"verdict": NOT_COMPARED, "detail": UNINITIALISED}
        verdicts = {row["verdict"] for row in inputs}
        row = {"inputs": next((v for v in (DIFFERENT, ROUNDING, SAME) if v in verdicts), "")}
        if a["shape"] != b["shape"]:
            shapes = f"shape {parse_shape(a['shape'])} before, {parse_shape(b['shape'])} after"
            return row | {"verdict": DIFFERENT, "basis": "shape", "detail": shapes}
        if moved := self._written_elsewhere(a, b):
            return row | {"verdict": DIFFERENT, "basis": "index", "detail": moved}
        try:
            if a["blob"] and b["blob"]:
                ours, theirs = row_array(self._blobs[0], a), row_array(self._blobs[1], b)
                allowed = self._tolerance(calls, a, b, inputs, errors.typical_magnitude(ours))
                found: Errors | None = errors.of_values(ours, theirs, allowed)
            else:
                allowed = self._tolerance(calls, a, b, inputs, tolerance.rms(a))
                found = errors.of_statistics(a, b, allowed)
            if found is None:
                return row | {"verdict": NOT_COMPARED, "detail": a["note"] or b["note"]}
            if found.verdict != SAME and row["inputs"] in (SAME, ROUNDING):
                said = row["against_float64"] = self._against_float64(calls, (a, b), allowed, found)
                ours_to_judge = self._rtol is None and self._atol is None
                if said.startswith(BOTH_ROUNDED) and row["inputs"] == SAME and ours_to_judge:
                    # The runs may err in opposite directions: rounding, unless one overflowed.
                    found.verdict = ROUNDING if found.max_abs_error < math.inf else DIFFERENT
        except GpudebugError as error:  # one unreadable file costs one row
            return row | {"verdict": NOT_COMPARED, "detail": str(error)}
        basis = "values" if a["blob"] and b["blob"] else "statistics"
        return row | vars(found) | allowed._asdict() | {"basis": basis}

    def _written_elsewhere(self, a: Row, b: Row) -> str:
        if (a["op"], a["io"]) != ("setitem", "output"):
            return ""
        ours = written_regions(self._traces[0]).get(a["call_id"])
        theirs = written_regions(self._traces[1]).get(b["call_id"])
        if ours is None or theirs is None or len(ours) != len(theirs) or ours == theirs:
            return ""
        return f"written to {region_text(ours)} before, {region_text(theirs)} after"

    def _tolerance(
        self,
        calls: tuple[ComparedCall, ComparedCall],
        a: Row,
        b: Row,
        inputs: list[Row],
        typical: float,
    ) -> Tolerance:
        coarsest = max(precision(a["dtype"]), precision(b["dtype"]))
        key = a["shape"], struct.pack("8d", *map(a.get, MEASURES), *map(b.get, MEASURES))
        if self._rtol is not None:
            allowed = Tolerance(self._rtol, self._rtol * typical)
        elif coarsest == tolerance.EXACT:
            allowed = Tolerance(0.0, 0.0)
        else:
            rounded = [row["rtol"] for row in inputs if row["verdict"] == ROUNDING]
            rtol = max([coarsest.rtol, *rounded])
            allowed = Tolerance(rtol, max(rtol * typical, coarsest.smallest))
            if a["io"] == "output":
                allowed = allowed.at_least(tolerance.for_output(calls[0], a, coarsest, rtol))
                self._allowed[key] = allowed
            else:
                allowed = allowed.at_least(self._allowed.get(key, allowed))
        return allowed if self._atol is None else allowed._replace(atol=self._atol)

    def _against_float64(
        self,
        calls: tuple[ComparedCall, ComparedCall],
        outputs: tuple[Row, Row],
        allowed: Tolerance,
        found: Errors,
    ) -> str:
        if found.verdict != DIFFERENT and self._references_left <= MAX_REFERENCES // 2:
            return ""  # keep the remaining references for real differences
        if not (self._references_left and reference.can_redo(calls[0])):
            return ""
        nearest = []
        for blobs, call, output in zip(self._blobs, calls, outputs, strict=True):
            values = reference.known_values(blobs, output)
            if values is None:
                return ""
            results = reference.in_float64(blobs, call, output)
            tried = [errors.of_values(result, values, allowed) for result in results]
            if not tried:
                return ""
            nearest.append(min(tried, key=lambda e: (e.verdict == DIFFERENT, e.max_abs_error)))
        self._references_left -= 1
        return _in_words(*nearest)


def _in_words(before: Errors, after: Errors) -> str:
    off = f"off by {before.max_abs_error:.3g} and {after.max_abs_error:.3g}"
    if DIFFERENT not in (before.verdict, after.verdict):
        return f"{BOTH_ROUNDED} ({off})"
    if before.verdict == after.verdict:
        return ""  # more likely, the call had an argument that we do not know
    good, bad, wrong = ("before", "after", after)
    if before.verdict == DIFFERENT:
        good, bad, wrong = ("after", "before", before)
    return f"{good} is within rounding, and {bad} is off by {wrong.max_abs_error:.3g}"


def _identity(a: Row | None, b: Row | None) -> Row:
    known = a or b
    assert known is not None
    row = _BLANK | {name: known[name] for name in _PLACE}
    row |= {"verdict": ONLY_BEFORE if a else ONLY_AFTER, "shape": parse_shape(known["shape"])}
    for side, source in (("before", a), ("after", b)):
        row[f"dtype_{side}"] = source["dtype"] if source else ""
        row[f"label_{side}"] = source["label"] if source else None
    return row
