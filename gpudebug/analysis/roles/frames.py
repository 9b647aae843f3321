"""What a stack says that PyTorch was doing: building a model, a pass, or an optimizer's step."""

import re
from enum import IntEnum
from typing import NamedTuple

import pandas as pd

from gpudebug.analysis.memory.lines import lines
from gpudebug.store.tables.memory import STACKS
from gpudebug.store.tables.roles import ROLE_LISTS, TRAIN, parse_mark
from gpudebug.store.trace import Trace

_IN_TORCH = re.compile(r"(?:^|/)torch/((?:_\w+|autograd|nn|optim|utils)(?:/.+)?)\.py$")


class Phase(IntEnum):
    """The innermost of these that a stack is in."""

    NONE = 0
    BUILDING = 1  # a module is made, copied or moved
    FORWARD = 2
    BACKWARD = 3
    SEED = 4  # the loss's own gradient is made, which lives as long as its backward pass
    STEP = 5
    NEW_STATE = 6  # an optimizer's is made or loaded


class Context(NamedTuple):
    """What is known of a stack."""

    phase: int = Phase.NONE
    module: str = ""
    place: str = ""  # the innermost line of a model's own code, for stacks without marks
    mode: str = TRAIN
    call: int = -1  # the stack from which the forward pass began
    checkpointed: bool = False
    optimizer: str = ""  # the file of one of PyTorch's own, such as "adam"


def contexts(trace: Trace) -> pd.DataFrame:
    """The fields of `Context` by stack id. The last row serves stack id -1."""
    return trace.derived(_contexts)


def _contexts(trace: Trace) -> pd.DataFrame:
    lines(trace)  # which checks that each caller comes first
    stacks, outside = trace.table(STACKS), Context()
    torch_file = {
        name: found[1] for name in set(stacks["filename"]) if (found := _IN_TORCH.search(name))
    }
    names_places = ROLE_LISTS.name not in trace.tables
    known: list[Context] = []
    columns = (stacks[name].tolist() for name in ("caller_id", "filename", "lineno", "function"))
    for caller, filename, lineno, function in zip(*columns, strict=True):
        context = known[caller] if caller >= 0 else outside
        if (marked := parse_mark(function)) or filename in torch_file:
            if marked:
                context = context._replace(phase=Phase.FORWARD, mode=marked[0], module=marked[1])
            else:
                context = _inside(context, torch_file[filename], function)
            if context.phase == Phase.FORWARD and context.call < 0:
                context = context._replace(call=caller)
        elif context.phase == Phase.STEP and "closure" in function.lower():
            context = outside
        elif names_places and function.rpartition(".")[2] in ("forward", "__init__"):
            context = context._replace(place=f"{filename.rpartition('/')[2]} line {lineno}")
        known.append(context)
    return pd.DataFrame([*known, outside], columns=Context._fields).astype({"phase": "int8"})


def _inside(outer: Context, file: str, function: str) -> Context:
    """The context of a frame of PyTorch's own."""
    function = function.rpartition(".")[2]
    if file == "autograd/__init__" and function in ("backward", "grad", "_make_grads"):
        return Context(Phase.SEED if function == "_make_grads" else Phase.BACKWARD)
    if file == "utils/checkpoint":
        return outer._replace(phase=Phase.FORWARD, checkpointed=True)
    if file.startswith("optim/") and file != "optim/swa_utils":
        if function in ("_init_group", "load_state_dict", "__init__"):
            return outer._replace(phase=Phase.NEW_STATE)
        if file == "optim/optimizer":
            return Context(Phase.STEP) if function == "wrapper" and not outer.optimizer else outer
        return outer._replace(optimizer=file.removeprefix("optim/"))
    if file.startswith(("nn/modules/", "nn/parameter")):
        if function in ("__init__", "_apply", "__deepcopy__"):
            return outer._replace(phase=Phase.BUILDING)
    elif file == "nn/init":
        return outer._replace(phase=Phase.NONE)
    # Compiled code calls modules in its backward pass too.
    computes = function == "_call_impl" or file == "nn/functional" or "runtime_wrappers" in file
    if computes and outer.phase in (Phase.NONE, Phase.STEP):
        return outer._replace(phase=Phase.FORWARD)
    return outer
