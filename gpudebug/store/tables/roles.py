"""Which of PyTorch's blocks are parameters, gradients and optimizer state, and of which module.

A module's name starts with its model's, as in "model.h.0". The module that was running when a block
was allocated needs no table: its call is a frame of the block's stack, a *mark*.
"""

import base64
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpudebug.store.schema import Schema

# Some tensors of one model or one optimizer. The last three columns have a line for each.
ROLE_LISTS = Schema(
    "role_lists",
    worker="str",
    list_id="int64",
    optimizer="str",  # its class, in a list of its state
    dtype="str",  # of the largest tensor
    parts="str",  # "parameter", "frozen", "buffer", "gradient" or "state"
    modules="str",
    sizes="str",  # in bytes
)

# Where the blocks of a list's tensors began at `time_ns`.
ROLE_SIGHTINGS = Schema(
    "role_sightings",
    worker="str",
    time_ns="int64",
    list_id="int64",
    addresses="str",  # little-endian 64-bit integers, in base64
    backward_time_ns="Int64",  # the start of the backward pass that has just ended, if one has
)

# How a module was called: in training mode, in evaluation mode, or either with gradients off.
TRAIN, EVAL, NO_GRAD = MODES = ("train", "eval", "no_grad")
_MARK = re.compile(rf"<({'|'.join(MODES)}) (.+)>")


def mark(mode: str, module: str) -> str:
    """The function name of the frame that stands for a module's call."""
    return f"<{mode} {module}>"


def parse_mark(function: str) -> tuple[str, str] | None:
    """The mode and the module, or None for any other frame."""
    found = _MARK.fullmatch(function)
    return (found[1], found[2]) if found else None


def pack_addresses(addresses: Sequence[int]) -> str:
    return base64.b64encode(np.array(addresses, "<u8").tobytes()).decode()


def unpack_addresses(text: str) -> NDArray[np.uint64]:
    return np.frombuffer(base64.b64decode(text, validate=True), "<u8")
