"""The NaN at which PyTorch raised an error, as its losses and distributions do."""

import itertools
import re
import traceback
from typing import Any

import torch

from gpudebug.heap.inert import frame_variables
from gpudebug.libraries.torch.training.measuring import nonfinite_kind
from gpudebug.libraries.torch.training.tape import key_of
from gpudebug.store.filenames import is_user_code

_NAN = re.compile(r"\bnans?\b", re.IGNORECASE)


def refused_tensors(error: BaseException | None) -> list[Any]:
    """Those with a history and a NaN that the failing call had, innermost first.

    The user's own variables may hold harmless ones, so they count only if the error speaks of NaN.
    """
    if not isinstance(error, Exception):
        return []
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    inside = list(itertools.takewhile(lambda frame: not is_user_code(frame.f_code), frames))
    is_of_nan = any(type(said) is str and _NAN.search(said) for said in error.args)
    found = []
    for frame in frames[: len(inside) + is_of_nan]:
        is_global = frame.f_code.co_name == "<module>"
        for _, value in list(frame.f_globals.items()) if is_global else frame_variables(frame):
            if type(value) is torch.Tensor and key_of(value) and nonfinite_kind(value) == "NaN":
                found.append(value)
    return found
