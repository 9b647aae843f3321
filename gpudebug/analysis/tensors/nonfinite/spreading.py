"""Tells NaN and inf that stay in their places, as masks and missing values do, from the rest."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpudebug.analysis.tensors.nonfinite import evidence
from gpudebug.analysis.tensors.nonfinite.calls import (
    INF,
    IS_KIND,
    NAN,
    HostValues,
    MeasuredCall,
    Role,
    Tensor,
    is_number_of,
)
from gpudebug.analysis.tensors.nonfinite.operations import family, fills

# Grouping or coarsening data with gaps moves their share a little either way.
SHARE_TOLERANCE = 1.25
_SAMPLED = 8


def share(tensor: Tensor, kind: str) -> float:
    return tensor.count(kind) / max(tensor.size, 1)


def is_left_out(call: MeasuredCall, given: Tensor, kind: str) -> bool:
    """Whether `where` or `mask` took the other branch wherever this input has the kind."""
    if family(call.op) not in ("where", "mask") or given.position < 0:
        return False
    conditions = [t for t in call.inputs if t.dtype.kind == "b" and t.shape == given.shape]
    if not (len(conditions) == 1 and given.values and conditions[0].values):
        return False
    if given.labels and conditions[0].labels and not given.labels.matches(conditions[0].labels):
        return False
    is_taken_if = (given.position == (conditions[0].position == 0)) != (family(call.op) == "mask")
    bad = (IS_KIND[kind](chunk) for chunk in given.values.chunks())
    pairs = zip(bad, conditions[0].values.chunks(), strict=True)
    return not any((is_bad & (chosen == is_taken_if)).any() for is_bad, chosen in pairs)


def _fills_more(call: MeasuredCall, output: Tensor, kind: str) -> bool:
    """Whether the call wrote a number of this kind into places that had none."""
    if not (call.spelled and fills(call.op) and any(is_number_of(kind, x) for x in call.constants)):
        return False
    before = (evidence.count_in_columns(t, output, kind) for t in (*call.inputs, *call.hidden))
    return output.count(kind) > sum(before)


def makes_more(call: MeasuredCall, output: Tensor, kind: str) -> bool:
    """Whether a call gave more non-finite values than its inputs explain."""
    if call.role is not Role.ELEMENTWISE:
        if _fills_more(call, output, kind):
            return True
        has_warned = call.has_warned and not call.sources
        carriers = (
            t for t in (*call.inputs, *call.hidden) if evidence.may_explain(call, t, output, kind)
        )
        is_more = output.count(kind) > sum(t.count(kind) for t in carriers)
        is_new = is_more and (has_warned or _spoils_a_cell(call, output, kind))
        return (
            is_new
            or (kind == NAN and evidence.first_zero_by_zero(call, output) is not None)
            or evidence.first_in_clean_summary(call, output, kind) is not None
            or _is_elsewhere(call, output, kind)
        )
    given = []
    for tensor in (*call.inputs, *call.hidden):
        if (found := tensor.reading.statistics) is None:
            return False
        if not evidence.may_explain(call, tensor, output, kind):
            continue
        count = tensor.count(kind)
        if kind == INF and family(call.op) in ("exp", "log"):  # neither keeps -inf infinite
            count = found.posinf_count
        given.append(count * max(1, output.size // max(1, tensor.size)))
    if call.sources:
        return False
    if call.hidden and kind == NAN and evidence.first_zero_by_zero(call, output) is not None:
        return True  # an operand is a grouping, whose elements cannot be laid beside the result's
    if output.count(kind) <= max(given, default=0):
        return _is_in_a_new_place(call, output, kind)
    return output.count(kind) > sum(given) or _is_beside_shared_ones(call, output, kind)


def _is_in_a_new_place(call: MeasuredCall, output: Tensor, kind: str) -> bool:
    """Whether an elementwise call lost some and made others, as `1 / x` does with inf and 0."""
    carriers = [tensor for tensor in call.inputs if tensor.count(kind)]
    is_aligned = all(t.shape == output.shape and not t.labels for t in carriers)
    if call.hidden or call.indexing or fills(call.op) or not is_aligned:
        return False
    if not call.has_warned and any(t.first(kind) == output.first(kind) for t in carriers):
        return False
    return evidence.first_new(call, output, kind) not in (None, -1)


def _is_beside_shared_ones(call: MeasuredCall, output: Tensor, kind: str) -> bool:
    """Operands with the same gaps, as under a land mask, explain fewer than their counts' sum."""
    carriers = [tensor for tensor in call.inputs if tensor.count(kind)]
    if call.hidden or call.indexing or fills(call.op):
        return False
    if (index := evidence.first_new(call, output, kind)) is None:
        return len({(t.shape, t.count(kind), t.first(kind)) for t in carriers}) == 1
    if index < 0:
        return False
    position = tuple(map(int, np.unravel_index(index, output.shape)))
    there = [evidence.value_at(tensor, position, output) for tensor in carriers]  # by its labels
    return not any(value is None or IS_KIND[kind](value) for value in there)


def _bad_rows(call: MeasuredCall, output: Tensor, kind: str) -> tuple[np.ndarray, ...]:
    """Which rows have the kind in a table that went in and in the result, if they are alike."""
    carriers = [tensor for tensor in (*call.inputs, *call.hidden) if tensor.count(kind)]
    tensors = [*carriers, output]
    is_alike = all(
        t.labels and t.labels.has_rows and t.shape[:1] == output.shape[:1] for t in tensors
    ) and all(_keeps_its_axes(t, output) for t in carriers)
    arrays = _arrays(tensors) if carriers and is_alike and not call.indexing else []
    if len(arrays) < len(tensors):
        return ()
    is_bad = IS_KIND[kind]
    *before, after = (is_bad(array).reshape(len(array), -1).any(axis=1) for array in arrays)
    return np.any(before, axis=0), after


def _bad_lanes(call: MeasuredCall, output: Tensor, kind: str) -> Iterator[tuple[Any, Any]]:
    """For each axis that a library's call may have worked along, the lanes that had the kind, and
    those that have nothing else in the result."""
    carriers = [tensor for tensor in (*call.inputs, *call.hidden) if tensor.count(kind)]
    arrays = _arrays([*carriers, output]) if len(carriers) == 1 and call.package else []
    if len(arrays) == 2 and arrays[0].ndim > 1:
        before, after = map(IS_KIND[kind], arrays)
        for axis in range(before.ndim):
            had = before.any(axis)
            if after.shape in (had.shape, np.expand_dims(had, axis).shape):
                yield had, after.reshape(had.shape)
            elif after.shape == before.shape and after.all(axis).any():
                yield had, after.all(axis)


def _is_elsewhere(call: MeasuredCall, output: Tensor, kind: str) -> bool:
    """Whether the rows or columns that had the kind came out well, so that they explain nothing."""
    rows = _bad_rows(call, output, kind)
    lanes = list(_bad_lanes(call, output, kind))
    is_new = (rows and _are_apart(*rows)) or (lanes and all(_are_apart(*x) for x in lanes))
    return bool(is_new) and not _only_moves(call, least_sample=2)


def _are_apart(before: np.ndarray, after: np.ndarray) -> bool:
    return not (before & after).any()


def _spoils_a_cell(call: MeasuredCall, output: Tensor, kind: str) -> bool:
    """Whether a table has one amid finite values, in a row and a column that had none.

    That shows new values where pandas silences NumPy's warning.
    """
    alike = [t for t in call.inputs if t.labels and t.shape == output.shape]
    arrays = _arrays([*alike[:1], output]) if output.labels and len(output.shape) == 2 else []
    if len(arrays) < 2 or call.indexing:
        return False
    before, after = map(IS_KIND[kind], arrays)
    is_amid = np.maximum.accumulate(~after) & np.maximum.accumulate(~after[::-1])[::-1]
    is_clean = ~before.any(axis=0) & ~before.any(axis=1, keepdims=True)
    return bool((after & is_amid & is_clean).any()) and not _only_moves(call)


def spreads(call: MeasuredCall, output: Tensor, kind: str) -> bool:
    """Whether the call took values that it was given into places that had none.

    A sum, a product of matrices or a filter does. Picking, sorting and joining do not.
    """
    given = [*call.inputs, *call.hidden]
    carriers = [tensor for tensor in given if tensor.count(kind)]
    if call.indexing or call.role is Role.LOAD or family(call.op) == "cast":
        return False
    is_all = output.count(kind) == output.size
    if call.role is Role.ELEMENTWISE:
        has_lost_data = is_all and not any(t.count(kind) == t.size == output.size for t in carriers)
        return (has_lost_data and output.size > 1) or (
            kind == INF and _changes_sign(call, output, carriers)
        )
    if not carriers:
        return is_all and bool(given) and not call.follows_last
    if is_all and output.size == 1:
        return any(tensor.size > 1 for tensor in carriers)
    if share(output, kind) <= SHARE_TOLERANCE * max(share(tensor, kind) for tensor in carriers):
        return False
    if (rows := _bad_rows(call, output, kind)) and not (is_all or (rows[1] > rows[0]).any()):
        return False  # a column was computed from one with gaps
    is_no_more = output.count(kind) <= sum(tensor.count(kind) for tensor in carriers)
    is_no_reduction = 2 * output.size > max(tensor.size for tensor in carriers)
    if is_no_more and is_no_reduction and not is_all:
        return False
    is_edge = output.labels and _is_at_the_edges(call, output, with_gaps=False)
    is_gaps = is_edge or _is_left_blank(output)
    is_move = not call.has_windows and _only_moves(call, least_sample=1 if is_no_more else 3)
    return not (is_gaps or is_move)


def widens(call: MeasuredCall, output: Tensor, kind: str) -> bool:
    """Whether a repeated elementwise call left more than any input had, as a stencil does."""
    most = max((share(tensor, kind) for tensor in call.inputs), default=1)
    return call.role is Role.ELEMENTWISE and call.run > 0 and 0 < most < share(output, kind)


def may_recur(call: MeasuredCall, output: Tensor, kind: str) -> bool:
    """Whether it could be a step of a running sum, in which nothing finite is left."""
    is_arithmetic = call.role is Role.ELEMENTWISE and family(call.op) != "cast"
    return kind == NAN and is_arithmetic and output.count(kind) == output.size


def is_mask(call: MeasuredCall, output: Tensor, kind: str) -> bool:
    """Whether this is the logarithm of a matrix of zeros and ones, to be added to scores."""
    found = output.reading.statistics
    is_zero_or_less = found is not None and found.min == found.max == found.posinf_count == 0
    return kind == INF and family(call.op) == "log" and len(output.shape) > 1 and is_zero_or_less


def is_gap(call: MeasuredCall, output: Tensor, kind: str) -> bool:
    """Whether a library for labelled data put NaN where it had no value, as `shift` does."""
    is_arithmetic = call.applies_arithmetic or not (call.role is Role.COMPUTE or fills(call.op))
    if kind != NAN or not output.labels or is_arithmetic or call.has_warned:
        return False
    if evidence.first_zero_by_zero(call, output) is not None:
        return False
    has_numbers = bool(call.inputs or call.hidden)
    return (
        not has_numbers
        or _only_moves(call)
        or _is_at_the_edges(call, output)
        or _is_by_window_or_group(call, output)
        or _is_left_blank(output)
        or _is_cross_table(call, output)
    )


def _changes_sign(call: MeasuredCall, output: Tensor, carriers: list[Tensor]) -> bool:
    """Whether a mask of -inf became +inf, by anything but a minus."""
    found = output.reading.statistics
    was_mask = carriers and not any(t.reading.statistics.posinf_count for t in carriers)  # type: ignore[union-attr]
    is_negation = family(call.op) in ("neg", "negative")
    return bool(was_mask and found and found.posinf_count and not is_negation)


def _arrays(tensors: list[Tensor]) -> list[np.ndarray]:
    return [t.values.array for t in tensors if isinstance(t.values, HostValues) and t.size]


def _only_moves(call: MeasuredCall, least_sample: int = 1) -> bool:
    """Whether a sample of the finite values of the result is all to be found in the inputs."""
    given, sample = _arrays([*call.inputs, *call.hidden]), []
    for array in _arrays([tensor for tensor in call.outputs if tensor.dtype.kind in "fc"]):
        spread_out = array.flat[:: array.size // 4096 + 1]
        finite = spread_out[np.isfinite(spread_out)]
        sample += list(finite[:: max(1, len(finite) // _SAMPLED)][:_SAMPLED])
    sample = sample[:: max(1, len(sample) // _SAMPLED)]
    has_others = any(tensor.dtype.kind not in "fc" for tensor in call.outputs)
    if set(sample) <= {0, 1, -1} and not has_others:  # arithmetic gives these by chance
        kept = sum(tensor.size - tensor.count(NAN) for tensor in call.outputs)
        if 2 * kept < max((len(array) for array in given if array.ndim), default=0):
            return False
    is_found = all(any((array == value).any() for array in given) for value in sample)
    return (len(set(sample)) >= least_sample or has_others) and is_found


def _is_at_the_edges(call: MeasuredCall, output: Tensor, with_gaps: bool = True) -> bool:
    """Whether NaN is only at the ends of one axis that the call has kept, as after a window.

    Without `with_gaps`, the ends must not have grown by taking in a gap from amid the data.
    """
    given = [t.shape for t in (*call.inputs, *call.hidden) if _keeps_its_axes(t, output)]
    alike = _arrays([t for t in (*call.inputs, *call.hidden) if t.shape == output.shape])
    for array in _arrays([output]):
        is_new = np.isnan(array) & ~np.any([np.isnan(each) for each in alike], axis=0)
        for axis, length in enumerate(array.shape):
            by_slice = np.moveaxis(np.isnan(array), axis, 0).reshape(length, -1)
            filled = np.flatnonzero(~by_slice.all(axis=1))
            is_kept = any(shape[axis : axis + 1] == (length,) for shape in given)
            by_slice = np.moveaxis(is_new, axis, 0)  # a land mask stays where it was
            if is_kept and len(filled) and not by_slice[filled[0] : filled[-1] + 1].any():
                had_none = not any(t.count(NAN) for t in (*call.inputs, *call.hidden))
                is_lopsided = 0 < filled[0] < length - 1 - filled[-1]  # as no one window leaves it
                has_grown = not with_gaps and any(_widens_an_end(x, axis, filled) for x in alike)
                return not (had_none and is_lopsided) and not has_grown
    return False


def _widens_an_end(given: np.ndarray, axis: int, filled: np.ndarray) -> bool:
    """Whether a gap between two values lies in a blank end, and the value after it is lost too."""
    is_missing = np.isnan(np.moveaxis(given, axis, 0))
    follows_a_gap = ~is_missing[1:] & (is_missing & np.maximum.accumulate(~is_missing))[:-1]
    return bool(
        follows_a_gap[: max(filled[0] - 1, 0)].any() or follows_a_gap[filled[-1] + 1 :].any()
    )


def _is_by_window_or_group(call: MeasuredCall, output: Tensor) -> bool:
    """Whether an object that holds a table gave values for its rows, without dividing 0 by 0.

    The first rows of each group have none, wherever they stand in the result.
    """
    rows = [t.shape[0] for t in call.hidden if t.labels and t.labels.has_rows]
    has_divided = any(offset for offset, _ in call.divisions)  # a first row has no variance
    if call.inputs or has_divided or not rows or output.count(NAN) == output.size:
        return False
    return bool(output.shape) and output.shape[0] % max(rows) == 0


def _keeps_its_axes(given: Tensor, output: Tensor) -> bool:
    """False after a reduction. A window over a table may give just one of its columns."""
    if not (given.labels and output.labels and output.size):
        return False
    if given.labels.has_rows and len(given.shape) > len(output.shape):
        return given.labels.has_row(output.labels, 0) or bool(output.labels.columns())
    return len(given.shape) <= len(output.shape)


def _is_left_blank(output: Tensor) -> bool:
    """Whether a summary has some rows for numbers only, and the others for its other columns."""
    blank = output.labels.blank_rows() if output.labels else None
    if blank is None or 2 * blank.sum() < len(blank):
        return False
    is_nan = [np.isnan(array) for array in _arrays([output])]
    return any((each == ~blank[:, None])[each.any(axis=1) | blank].all() for each in is_nan)


def _is_cross_table(call: MeasuredCall, output: Tensor) -> bool:
    """Whether its columns are the values of a key, so that a pair of keys may have no row."""
    given = (tensor.labels for tensor in (*call.inputs, *call.hidden) if tensor.labels)
    known = {name for labels in given for name in labels.columns()}
    labels = output.labels
    return bool(labels and labels.has_keyed_columns and known.isdisjoint(labels.columns()))
