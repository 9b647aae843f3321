"""What a PyTorch operator reads and writes, and which may hold NaN or inf by design."""

import functools
import re
from typing import Any, NamedTuple

import torch

from gpudebug.analysis.tensors.nonfinite.calls import Role
from gpudebug.analysis.tensors.nonfinite.operations import role_of

_OVERWRITING = re.compile(
    r"(copy|fill|zero|normal|uniform|random|bernoulli|exponential|_foreach_(copy|zero))_"
)
_WORKING_DATA_AFTER_FIRST = re.compile(r"_(cudnn_)?ctc_loss|_.*attention(?!.*backward).*")
_INDEXING = ("select", "slice", "index", "index_select", "as_strided")
_UNDECLARED_WRITES = ("running_mean", "running_var")

# Derivative formulas that divide by zero or take log(0), and then mask the result.
MASKING_NODES = re.compile(
    r"(Norm|Linalg\w+|Pow(?!Backward0)|Std|StdMean|Xlogy|SpecialXlog1Py|Sinc|Atan2|Angle|Sgn|Dist|"
    r"EuclideanDist|Copysign|Renorm|Logit|Prod|Cumprod|Logcumsumexp|Hypot|ForeachNorm|"
    r"ScatterReduce|IndexReduce)Backward\w*"
)


class Operator(NamedTuple):
    name: str
    role: Role
    arguments: tuple[str, ...]
    written: frozenset[str]
    unread: frozenset[str]  # mere destinations
    indexing: bool
    private_from: int | None


@functools.cache
def describe(function: Any) -> Operator | None:
    """What an operator reads and writes, or None if it has no values to measure."""
    schema = getattr(function, "_schema", None)
    if schema is None or function.namespace in ("profiler", "prim"):
        return None
    name, arguments = schema.name.rpartition("::")[2], schema.arguments
    if name == "record_stream":
        return None
    written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
    unread = {each.name for each in arguments if each.is_out}
    role = role_of(name)
    if _OVERWRITING.fullmatch(name) or name.endswith("_like") or name.startswith("new_"):
        unread.add("self")
    elif torch.Tag.inplace_view in function.tags:
        written.clear()
    elif "batch_norm" in name and "backward" not in name:
        written.update(_UNDECLARED_WRITES)
    elif function.namespace == "c10d":
        written.update(each.name for each in arguments)
    if torch.Tag.pointwise in function.tags:
        role = Role.ELEMENTWISE
    return Operator(
        name,
        role,
        tuple(each.name for each in arguments),
        frozenset(written),
        frozenset(unread),
        name in _INDEXING,
        1 if _WORKING_DATA_AFTER_FIRST.fullmatch(name) else None,
    )
