"""What our hooks in PyTorch share: the way into modules' calls, and ways to stay unseen."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_frames = torch._C._dynamo.eval_frame
CAN_SKIP_FRAMES = hasattr(_frames, "set_code_exec_strategy")

# `Module.__call__` goes through this attribute unless it is None, and the compiler ignores it.
DETOUR = "_compiled_call_impl"


class Detour:
    """A base for the attribute DETOUR. It is no `property`, which TorchScript would compile."""

    def __set__(self, module: Any, compiled: Any) -> None:  # as `module.compile()` does
        module.__dict__[DETOUR] = compiled


def hide_own_frames(error: BaseException, count: int = 1) -> None:
    """Takes the handling frame, and `count - 1` below it, out of the traceback for a bare raise."""
    for _ in range(count):
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def never_compiled(nor_its_calls: bool = False) -> Callable[[F], F]:
    """Has the function run as it is when it is called in an eager stretch of compiled code."""

    def mark(function: F) -> F:
        if CAN_SKIP_FRAMES:
            skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
            strategy = _frames._FrameExecStrategy(skip, skip if nor_its_calls else default)
            _frames.set_code_exec_strategy(function.__code__, strategy)
        else:
            _frames.skip_code(function.__code__)
        return function

    return mark
