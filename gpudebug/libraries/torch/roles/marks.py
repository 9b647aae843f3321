"""Puts a module's name into the stack while it is called.

The call goes through one more frame, whose function is named after the module. So each allocation
has its layer in its stack, exactly and at no cost of its own, whether we read that stack or PyTorch
does for its history of a GPU.
"""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from gpudebug.capture.sources import Sources
from gpudebug.libraries.torch.patches import DETOUR, Detour, hide_own_frames, never_compiled
from gpudebug.store.tables.roles import EVAL, NO_GRAD, TRAIN, mark

_CALLER = torch.nn.Module._wrapped_call_impl
_CALLER_CODE = _CALLER.__code__
# `warnings` and `logging` count no frame whose file has both of these words in its name, so a
# `stacklevel` still reaches the module's caller. PyTorch's own layers aim theirs at the line that
# a mark stands on, so their marks are counted.
_FILE = "<mark, skipped like importlib._bootstrap>"
_EIGHT_UNITS_ON_THE_SAME_LINE = b"\xef\0"  # an entry of a code object's table of locations


class Marks(Detour):
    """`names` is by the id of a module; one named "" gets no mark. `meet` names any other."""

    def __init__(self, meet: Callable[[Any], str | None]) -> None:
        self.names: dict[int, str] = {}
        self._meet = meet

    @never_compiled(nor_its_calls=True)
    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None or is_dynamo_compiling():
            return None
        if sys._getframe(1).f_code is not _CALLER_CODE:  # it asks whether the module is compiled
            return module.__dict__.get(DETOUR)
        return self.call_of(module)

    @never_compiled(nor_its_calls=True)
    def call_of(self, module: Any) -> Any:
        """What to call in place of `module._call_impl`, or None."""
        if (name := self.names.get(id(module))) is None:
            name = self._meet(module)
        if not name:
            return module.__dict__.get(DETOUR)
        mode = TRAIN if module.__dict__.get("training", True) else EVAL
        mode = mode if is_grad_enabled() else NO_GRAD
        is_counted = type(module).__module__.startswith("torch.nn.") and not module._modules
        return MethodType(_marked_call(mode, name, is_counted), module)


def name_marks_file(sources: Sources) -> None:
    """In a recording, a mark stands on the line of PyTorch's that would have made the call."""
    sources.add(_FILE, sources.display_name(_CALLER_CODE.co_filename))


def _make_call(detour: str, hide: Callable[[BaseException], None]) -> Any:
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return (module.__dict__.get(detour) or module._call_impl)(*args, **kwargs)
        except BaseException as error:
            hide(error)
            raise

    return call


@functools.lru_cache(maxsize=1 << 16)
def _marked_call(mode: str, name: str, is_counted: bool) -> Any:
    call, function = _make_call(DETOUR, hide_own_frames), mark(mode, name)
    code = call.__code__.replace(
        co_name=function,
        co_qualname=function,
        co_filename=_CALLER_CODE.co_filename if is_counted else _FILE,
        co_firstlineno=max(line or 0 for *_, line in _CALLER_CODE.co_lines()),
        co_linetable=_EIGHT_UNITS_ON_THE_SAME_LINE * (len(call.__code__.co_code) // 16 + 1),
    )
    return never_compiled()(FunctionType(code, _CALLER.__globals__, closure=call.__closure__))
