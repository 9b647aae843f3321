"""Works a call's result out again in float64, to see which run is nearer the truth."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.tensors.compare.alignment import ComparedCall, Row
from gpudebug.analysis.tensors.compare.tolerance import size
from gpudebug.analysis.tensors.statistics import is_numeric
from gpudebug.store.tables.tensors import parse_shape
from gpudebug.store.tensors.arrays import Blobs, row_array
from gpudebug.store.tensors.pieces import widened

MAX_VALUES = 1 << 24  # of all inputs together
MAX_PRODUCT_TERMS = 1 << 32
MAX_GUESSES = 8
_UFUNCS = {name: value for name, value in vars(np).items() if isinstance(value, np.ufunc)}
_REDUCTIONS = {"sum", "mean", "prod", "var", "std", "nansum", "nanmean"}


def can_redo(call: ComparedCall) -> bool:
    """Whether its input tensors are all of its operands, and NumPy has the operation."""
    op, operands = call.op.lower(), len(call.side("input"))
    if len(call.side("output")) != 1:
        return False
    if op in _UFUNCS or op == "dot":
        return operands == (2 if op == "dot" else _UFUNCS[op].nin)
    return op in {*_REDUCTIONS, "cumsum"} and operands > 0


def known_values(blobs: Blobs, row: Row) -> NDArray[Any] | None:
    """The kept values; or the one value of a real scalar, which its statistics give."""
    if row["blob"]:
        return row_array(blobs, row)
    if size(row) == 1 and math.isfinite(row["max"]) and "complex" not in row["dtype"]:
        return np.full(parse_shape(row["shape"]), row["max"])
    return None


def in_float64(blobs: Blobs, call: ComparedCall, output: Row) -> Iterator[NDArray[Any]]:
    """A result for each reading of the call that gives the output's shape.

    Arguments such as `axis` are not among the tensors, so there may be several, or none.
    """
    op, rows = call.op.lower(), call.side("input")
    shape = parse_shape(output["shape"])
    if not can_redo(call):
        return
    first = rows[0]
    if op in ("sum", "mean") and size(output) == 1 and "complex" not in first["dtype"]:
        if math.isfinite(first["mean"]):  # statistics are summed in float64
            yield np.full(shape, first["mean"] * (size(first) if op == "sum" else 1))
        return
    if sum(map(size, rows)) > MAX_VALUES:
        return
    known = [known_values(blobs, row) for row in rows]
    inputs = [widened(array) for array in known if array is not None and is_numeric(array.dtype)]
    if len(inputs) == len(rows):
        yield from itertools.islice(_results(op, inputs, shape), MAX_GUESSES)


def _results(op: str, inputs: list[NDArray[Any]], shape: tuple[int, ...]) -> Iterator[NDArray[Any]]:
    array, function = inputs[0], getattr(np, op)
    attempts: list[tuple[list[NDArray[Any]], dict[str, Any]]] = []
    if op in _REDUCTIONS and 0 < array.ndim <= 8 and array.size:
        for count in range(1, array.ndim + 1):
            for axes in itertools.combinations(range(array.ndim), count):
                left = [length for axis, length in enumerate(array.shape) if axis not in axes]
                if [n for n in left if n != 1] == [n for n in shape if n != 1]:
                    attempts.append(([array], {"axis": axes}))
    elif op == "cumsum":
        axes_tried = range(array.ndim) if shape == array.shape else [None]
        attempts += [([array], {"axis": axis}) for axis in axes_tried]
    elif op in ("matmul", "dot"):
        if math.prod(shape) * max(array.shape[-1:], default=1) <= MAX_PRODUCT_TERMS:
            attempts.append((inputs, {}))
    elif op in _UFUNCS:
        attempts.append((inputs, {}))
    for arguments, keywords in attempts:
        try:
            with np.errstate(all="ignore"):
                result = np.asarray(function(*arguments, **keywords))
            yield result.reshape(shape)
        except (TypeError, ValueError):  # not the call that its name suggests
            continue
