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
_PER_PARAMETER = re.compile(r"_(amp_)?foreach_|_fused_(adam|adamw|adagrad|sgd)_?$")
LABEL_LOSSES = re.compile(r"nll_loss(2d|_nd)?(_forward)?|cross_entropy_loss")
_SPECIAL = re.compile(rf"ones_like|{LABEL_LOSSES.pattern}|_amp_foreach_\w+")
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
    # Of each argument that takes tensors: its position and name, and if it is read and written.
    tensors: tuple[tuple[int, str, bool, bool], ...]
    lists: frozenset[str]  # the arguments of a foreach or fused one that have an item per parameter
    indexing: bool
    private_from: int | None
    is_view: bool
    is_special: bool  # its call has more to it than its statistics, however healthy those are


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
    role, changes_form = role_of(name), torch.Tag.inplace_view in function.tags
    if name == "set_":  # as in `torch.load`, and for what another process sends
        role, written, unread = Role.LOAD, set(), {"self"}
    elif _OVERWRITING.fullmatch(name) or name.endswith("_like") or name.startswith("new_"):
        unread.add("self")
    elif changes_form:
        written.clear()
    elif "batch_norm" in name and "backward" not in name:
        written.update(_UNDECLARED_WRITES)
    elif function.namespace == "c10d":
        written.update(each.name for each in arguments)
    has_lists = bool(_PER_PARAMETER.match(name))
    if _is_pointwise(function, name):
        role = Role.ELEMENTWISE
    return Operator(
        name,
        role,
        tuple(each.name for each in arguments),
        tuple(
            (position, each.name, each.name not in unread, each.name in written)
            for position, each in enumerate(arguments)
            if "Tensor" in str(each.type)
        ),
        frozenset(each.name for each in arguments if has_lists and _is_per_parameter(each)),
        name in _INDEXING,
        1 if _WORKING_DATA_AFTER_FIRST.fullmatch(name) else None,
        function.is_view or name == "_unsafe_view",
        changes_form or role in (Role.ALLOCATE, Role.LOAD) or bool(_SPECIAL.fullmatch(name)),
    )


def _is_per_parameter(argument: Any) -> bool:
    return str(argument.type).startswith("List[") or argument.name == "scalars"


def _is_pointwise(function: Any, name: str) -> bool:
    """A foreach operator is judged a parameter at a time, as the operator that it repeats."""
    if name.startswith("_foreach_"):
        single = getattr(torch.ops.aten, name.removeprefix("_foreach_"), None)
        overloads = single.overloads() if single and name != "_foreach_max" else ()
        return any(torch.Tag.pointwise in getattr(single, each).tags for each in overloads)
    return torch.Tag.pointwise in function.tags or bool(_PER_PARAMETER.match(name))
