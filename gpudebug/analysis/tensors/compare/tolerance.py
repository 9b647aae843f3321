"""How far rounding alone may move a tensor."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpudebug.analysis.tensors.compare.alignment import ComparedCall, Row
from gpudebug.store.tables.tensors import parse_shape
from gpudebug.store.tensors.dtypes import float_limits

# Room for a chain of roundings. Other floating types get twice their machine epsilon.
RTOLS = {"bfloat16": 4e-2, "float16": 1e-2, "float32": 1e-5, "float64": 1e-11}
MAX_ACCUMULATED_RTOL = 1e-2  # past this, a long sum has lost too much to be called rounded

SUMS = {"sum", "nansum", "cumsum", "nancumsum"}
MEANS = {"mean", "nanmean", "average"}
PRODUCTS = {"matmul", "dot", "vdot", "inner"}
ADDITIONS = {"add", "subtract"}


class Tolerance(NamedTuple):
    """Values agree if they are within `atol + rtol * abs(before)`."""

    rtol: float
    atol: float

    def at_least(self, other: "Tolerance") -> "Tolerance":
        return Tolerance(max(self.rtol, other.rtol), max(self.atol, other.atol))


class Precision(NamedTuple):
    """How finely one dtype represents numbers."""

    rtol: float
    epsilon: float
    smallest: float  # the step between the values nearest to zero


EXACT = Precision(0.0, 0.0, 0.0)


@lru_cache(maxsize=256)
def precision(dtype_name: str) -> Precision:
    try:
        limits = float_limits(dtype_name)
    except (ValueError, TypeError):
        return EXACT
    name = "float64" if limits.bits > 64 else np.dtype(limits.dtype).name
    epsilon = max(float(limits.eps), float(np.finfo(np.float64).eps))
    return Precision(RTOLS.get(name, 2 * epsilon), epsilon, float(limits.smallest_subnormal))


def size(row: Row) -> int:
    return math.prod(parse_shape(row["shape"]))


def rms(row: Row) -> float:
    """The size of a typical value, from the statistics; 0 if they do not say."""
    estimates = [row["l2_norm"] / math.sqrt(size(row) or 1), max(abs(row["min"]), abs(row["max"]))]
    return next(filter(math.isfinite, estimates), 0.0)


def for_output(call: ComparedCall, output: Row, coarsest: Precision, rtol: float) -> Tolerance:
    """Where terms cancel, the error follows the size of the terms and not of the result."""
    op, inputs = call.op.lower(), call.side("input")
    if not inputs:
        return Tolerance(rtol, 0.0)
    if op in ADDITIONS:
        return Tolerance(rtol, rtol * min(map(rms, inputs)))
    if op in PRODUCTS and len(inputs) >= 2:
        terms = (parse_shape(inputs[0]["shape"]) or (1,))[-1]
        terms_norm = math.sqrt(terms) * rms(inputs[0]) * rms(inputs[1])
    elif op in SUMS | MEANS:
        terms = size(inputs[0]) if "cum" in op else max(size(inputs[0]) // (size(output) or 1), 1)
        terms_norm = math.sqrt(terms) * rms(inputs[0]) / (terms if op in MEANS else 1)
    else:
        return Tolerance(rtol, 0.0)
    # The errors of n additions grow as sqrt(n), whatever order a library adds in.
    rtol = max(rtol, min(math.sqrt(terms) * coarsest.epsilon, MAX_ACCUMULATED_RTOL))
    return Tolerance(rtol, rtol * terms_norm)
