"""Tells a listener of module calls, backward passes, loss scaling and updates.

Nothing is attached to the user's objects, which they may copy or pickle. Forward hooks would not
do: a global one gets no keyword arguments and makes `torch.compile` warn, and one on a module
turns off the fast path of transformer layers, which changes their values.
"""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, Protocol

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim import optimizer as optimizers

from gpudebug.capture.interrupts import uninterrupted
from gpudebug.capture.muting import muted
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.errors import NonFiniteError
from gpudebug.libraries.torch.training.lines import hide_own_frames, never_compiled

# `Module.__call__` goes through this attribute unless it is None, and the compiler ignores it.
_DETOUR = "_compiled_call_impl"


class Listener(Protocol):
    """A method that begins something gives what its counterpart takes, or None for no interest."""

    def enter(self, module: Any, args: Any, kwargs: Any) -> Any: ...
    def leave(self, entered: Any, result: Any) -> None: ...
    def begin_backward(self, roots: Any, gradients: Any, accumulates: bool) -> Any: ...
    def end_backward(self, begun: Any, succeeded: bool) -> None: ...
    def scaled(self, scaler: Any, loss: Any, result: Any) -> None: ...
    def begin_scaled_update(self, optimizer: Any) -> None: ...
    def begin_update(self, optimizer: Any) -> None: ...
    def end_update(self, optimizer: Any) -> None: ...


class Hooks:
    """Patches PyTorch from `install` to `remove`. A fault of the listener's ends the listening."""

    def __init__(self, session: SessionWriter, listener: Listener) -> None:
        self.listener: Any = listener
        self._session = session
        self._undo: list[Callable[[], object]] = []

    def install(self) -> None:
        scaler = torch.amp.GradScaler
        self._replace(torch.nn.Module, _DETOUR, lambda _: self._module_detour())
        self._replace(torch.autograd, "_engine_run_backward", self._watched_backward)
        self._replace(scaler, "scale", self._watched_scale)
        self._replace(scaler, "step", self._watched_scaled_step)
        self._undo.append(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        self._undo.append(optimizers.register_optimizer_step_post_hook(self._after_step).remove)

    def remove(self) -> None:
        self.listener = None
        while self._undo:
            self._undo.pop()()

    @uninterrupted
    @never_compiled(nor_its_calls=True)
    def tell(self, event: str, *arguments: Any) -> Any:
        if self.listener is None or not self._session.running:  # as in a forked worker
            return None
        try:
            with muted():
                return getattr(self.listener, event)(*arguments)
        except NonFiniteError as error:
            raise error.with_traceback(None) from None
        except Exception:
            self.listener = None
            with self._session.guard("Watching the training"):
                raise

    def _replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        original = vars(owner)[name]
        setattr(owner, name, ours := wrap(original))

        def undo() -> None:
            if vars(owner)[name] is ours:  # or else it was wrapped in turn, and stays idle
                setattr(owner, name, original)

        self._undo.append(undo)

    def _module_detour(self) -> property:
        tell = self.tell

        @never_compiled()
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            entered = result = None
            try:
                entered = tell("enter", module, args, kwargs)
                result = (module.__dict__.get(_DETOUR) or module._call_impl)(*args, **kwargs)
                return result
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                if entered is not None:
                    tell("leave", entered, result)

        @never_compiled(nor_its_calls=True)
        def detour(module: Any) -> Any:
            return None if is_dynamo_compiling() else MethodType(call, module)

        def set_own(module: Any, compiled: Any) -> None:  # as `module.compile()` does
            module.__dict__[_DETOUR] = compiled

        return property(detour, set_own)

    def _watched_backward(self, original: Any) -> Any:
        @functools.wraps(original)
        @never_compiled()
        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if is_compiling():
                return original(roots, *args, **kwargs)
            begun, succeeded = None, False
            try:
                gradients = args[0] if args else kwargs.get("grad_tensors")
                begun = self.tell("begin_backward", roots, gradients, kwargs.get("accumulate_grad"))
                result = original(roots, *args, **kwargs)
                succeeded = True
                return result
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                if begun is not None:
                    self.tell("end_backward", begun, succeeded)

        return run_backward

    def _watched_scale(self, original: Any) -> Any:
        @functools.wraps(original)
        @never_compiled()
        def scale(scaler: Any, outputs: Any) -> Any:
            __tracebackhide__ = True
            result = original(scaler, outputs)
            if scaler._enabled and not is_compiling():
                self.tell("scaled", scaler, outputs, result)
            return result

        return scale

    def _watched_scaled_step(self, original: Any) -> Any:
        @functools.wraps(original)
        @never_compiled()
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not scaler._enabled or is_compiling():
                return original(scaler, optimizer, *args, **kwargs)
            self.tell("begin_scaled_update", optimizer)
            result = original(scaler, optimizer, *args, **kwargs)
            self.tell("end_update", optimizer)
            return result

        return step

    @never_compiled()
    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_compiling() or _is_inner_step():
            return None
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": self._then_update(optimizer, closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._then_update(optimizer, args[1]), *args[2:]), kwargs
        self.tell("begin_update", optimizer)
        return None

    @never_compiled()
    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        __tracebackhide__ = True
        if not (is_compiling() or _is_inner_step()):
            self.tell("end_update", optimizer)

    def _then_update(self, optimizer: Any, closure: Any) -> Any:
        """A closure, such as Lightning's, runs both passes inside `step`, before the update."""

        @never_compiled()
        def watched(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            loss = closure(*args, **kwargs)
            self.tell("begin_update", optimizer)
            return loss

        return watched


@never_compiled(nor_its_calls=True)
def _is_inner_step() -> bool:
    """Whether the calling hook is for a `step` inside another, as with `super().step()`."""
    step = sys._getframe(2)
    frame = step.f_back
    while frame and frame.f_code is not step.f_code:
        frame = frame.f_back
    return frame is not None
