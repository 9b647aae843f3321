"""How much two tensors differ, from their values or only from their statistics."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.tensors.compare.alignment import Row
from gpudebug.analysis.tensors.compare.tolerance import Tolerance, precision, rms, size
from gpudebug.analysis.tensors.statistics import is_numeric
from gpudebug.store.tensors.pieces import pieces, sample, widened

SAME, ROUNDING, DIFFERENT = "same", "rounding", "different"
_NONFINITE = {"nan_count": "NaN", "posinf_count": "+inf", "neginf_count": "-inf"}
_TYPICAL_SAMPLE = 4096
ORDER_UNCHECKED = "no usable checksum: the order of the values was not compared"
# Errors move the checksum with a standard deviation of 0.58 times their norm. Allow seven of those.
_CHECKSUM_SPREAD = 4


@dataclass
class Errors:
    """The measured difference between two tensors, and the verdict on it."""

    verdict: str
    max_abs_error: float = math.nan
    max_rel_error: float = math.nan
    cosine: float = math.nan
    mismatches: int | None = None
    first_index: tuple[int, ...] | None = None
    detail: str = ""


def typical_magnitude(array: NDArray[Any]) -> float:
    """The median over values that are not zero, so that one outlier hides no other's error."""
    if not is_numeric(array.dtype):
        return 0.0
    magnitudes = np.abs(widened(sample(array, _TYPICAL_SAMPLE)))
    magnitudes = np.sort(magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)])
    return float(magnitudes[(len(magnitudes) - 1) // 2]) if len(magnitudes) else 0.0


def of_values(before: NDArray[Any], after: NDArray[Any], tolerance: Tolerance) -> Errors:
    """One pass over two arrays of one shape. NaN agrees with NaN, and an infinity with itself."""
    if not (is_numeric(before.dtype) and is_numeric(after.dtype)):
        pairs = zip(pieces(before), pieces(after), strict=True)
        same = before.dtype == after.dtype and all(a.tobytes() == b.tobytes() for a, b in pairs)
        return Errors(SAME if same else DIFFERENT)
    largest_abs = largest_rel = 0.0
    mismatches = done = 0
    first = None
    products = np.zeros(3, np.longdouble)
    with np.errstate(all="ignore"):
        for ours, theirs in zip(pieces(before), pieces(after), strict=True):
            a, b, error = _finite_and_error(ours, theirs)
            products += _products(a, b)
            if error.any():
                magnitude = np.abs(a)
                largest_abs = max(largest_abs, float(error.max()))
                counted = (magnitude > 0) | np.isinf(error)
                largest_rel = max(largest_rel, np.max(error / magnitude, where=counted, initial=0))
                beyond = (error > tolerance.atol + tolerance.rtol * magnitude) | np.isinf(error)
                mismatches += int(np.count_nonzero(beyond))
                if first is None and mismatches:
                    first = done + int(beyond.argmax())
            done += len(error)
        cosine = products[0] / (np.sqrt(products[1]) * np.sqrt(products[2]))
    verdict = DIFFERENT if mismatches else ROUNDING if largest_abs else SAME
    cosine = 1.0 if verdict == SAME else float(np.clip(cosine, -1, 1))
    errors = Errors(verdict, largest_abs, float(largest_rel), cosine, mismatches)
    if first is not None:
        errors.first_index = index = tuple(map(int, np.unravel_index(first, before.shape)))
        values = f"{before[index]!s} before, {after[index]!s} after"
        where = f"{mismatches:,} of {done:,} values, first at {list(index)}: " if done > 1 else ""
        errors.detail = where + values
    return errors


def _finite_and_error(ours: NDArray[Any], theirs: NDArray[Any]) -> list[NDArray[Any]]:
    """Both with 0 where either is not finite; there the error is 0 if they agree, else inf."""
    a, b = widened(ours), widened(theirs)
    error = np.abs(a - b)
    if ours.dtype.kind in "iu" and theirs.dtype.kind in "iu":  # float64 merges large integers
        error = np.maximum(error, ours != theirs)
    if not np.isfinite(error.sum()):
        odd = ~(np.isfinite(a) & np.isfinite(b))
        agree = (a == b) | (np.isnan(a) & np.isnan(b))
        error[odd] = np.where(agree[odd], 0, np.inf)
        a[odd], b[odd] = 0, 0
    return [a, b, error]


def _products(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """a·b, a·a and b·b; in extended precision if the squares leave float64's range."""

    def dots(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        # Not vdot: waking BLAS's threads costs more than a piece's arithmetic.
        return np.array([np.einsum("i,i", x.conj(), y).real for x, y in ((a, b), (a, a), (b, b))])

    products = dots(a, b)
    if 1e-250 < products[1:].min() <= products[1:].max() < 1e250 or not (a.any() or b.any()):
        return products
    return dots(
        *(values.astype(np.promote_types(values.dtype, np.longdouble)) for values in (a, b))
    )


def of_statistics(before: Row, after: Row, tolerance: Tolerance) -> Errors | None:
    """The errors are lower bounds: equal statistics do not prove equal values."""
    counts = [name for name in _NONFINITE if None not in (before[name], after[name])]
    if unequal := [name for name in counts if before[name] != after[name]]:
        name = unequal[0]
        detail = f"{_NONFINITE[name]} count {before[name]:,} before, {after[name]:,} after"
        return Errors(DIFFERENT, math.inf, math.inf, detail=detail)
    for ours, theirs, side in ((before, after, "before"), (after, before, "after")):
        if any(map(ours.get, _NONFINITE)) and all(theirs[name] is None for name in _NONFINITE):
            return Errors(DIFFERENT, math.inf, math.inf, detail=f"NaN or inf only {side}")

    scale, root = rms(before), math.sqrt(size(before) or 1)
    # Each device sums in its own order, so even equal values give slightly other means and norms.
    noise = max(min(precision(before["dtype"]).epsilon, 1e-7), 1e-13) * scale
    compared, errors = bool(counts), Errors(SAME, 0.0, 0.0)
    for name, divisor in (("min", 1.0), ("max", 1.0), ("mean", 1.0), ("l2_norm", root)):
        a, b = before[name] / divisor, after[name] / divisor
        if math.isnan(a) or math.isnan(b):
            continue
        compared, summed = True, name in ("mean", "l2_norm")
        if a == b or (summed and abs(a - b) <= noise):
            continue
        error, magnitude = abs(a - b), scale if summed else abs(a)
        errors.max_abs_error = max(errors.max_abs_error, error)
        errors.max_rel_error = max(errors.max_rel_error, error / magnitude if magnitude else 0)
        if errors.verdict != DIFFERENT:
            errors.verdict = ROUNDING
            if not error <= tolerance.atol + tolerance.rtol * magnitude or math.isinf(error):
                what = "" if size(before) == 1 else f"{name} "
                errors.verdict = DIFFERENT
                errors.detail = f"{what}{before[name]:.9g} before, {after[name]:.9g} after"
    if compared and errors.verdict != DIFFERENT:
        _compare_order(before, after, tolerance, errors)
    return errors if compared else None


def _compare_order(before: Row, after: Row, tolerance: Tolerance, errors: Errors) -> None:
    """Adds to `errors` what the checksums, and the places of the first NaN and inf, show."""
    for name, what in (("first_nan", "NaN"), ("first_inf", "inf")):
        if None not in (before[name], after[name]) and before[name] != after[name]:
            errors.verdict, errors.max_abs_error = DIFFERENT, math.inf
            errors.detail = f"the first {what} is in another place"
            return
    count, gap = size(before), abs(before["checksum"] - after["checksum"])
    if not math.isfinite(gap):
        errors.detail = ORDER_UNCHECKED if count > 1 else ""
        return
    norm = rms(before) * math.sqrt(count)
    noise = 1e-13 * norm  # from the order of summing
    if gap <= noise:
        if noise >= 1 and "int" in before["dtype"] and count > 1:  # it hides whole steps
            errors.detail = ORDER_UNCHECKED
        return
    parts = 2 * count if "complex" in before["dtype"] + after["dtype"] else count
    errors.verdict, errors.max_abs_error = ROUNDING, max(errors.max_abs_error, gap / parts)
    errors.max_rel_error = max(errors.max_rel_error, gap / parts / (rms(before) or math.inf))
    allowed = tolerance.atol * math.sqrt(count) + tolerance.rtol * norm
    if gap > min(_CHECKSUM_SPREAD, math.sqrt(parts)) * allowed:
        errors.verdict = DIFFERENT
        errors.detail = "the statistics agree, but not the checksum: values moved or changed"
