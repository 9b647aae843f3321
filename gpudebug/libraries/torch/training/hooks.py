"""Tells a listener of module calls, backward passes, loss scaling and updates.

Nothing is attached to the user's objects, which they may copy or pickle. Forward hooks would not
do: a global one gets no keyword arguments and makes `torch.compile` warn, and one on a module
turns off the fast path of transformer layers, which changes their values.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, Protocol

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim import optimizer as optimizers

from gpudebug.capture.interrupts import uninterrupted
from gpudebug.capture.muting import muted
from gpudebug.capture.patching import replace
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.errors import NonFiniteError
from gpudebug.libraries.torch.patches import DETOUR, Detour, hide_own_frames, never_compiled
from gpudebug.libraries.torch.roles.marks import Marks

_FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction


class _Detour(Detour):
    def __init__(self, call: Any) -> None:
        self._call = call

    @never_compiled(nor_its_calls=True)
    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None or is_dynamo_compiling():
            return None
        return MethodType(self._call, module)


class Listener(Protocol):
    """A method that begins something gives what its counterpart takes, or None for no interest."""

    def enter(self, module: Any, args: Any, kwargs: Any) -> Any: ...
    def leave(self, entered: Any, result: Any) -> None: ...
    def begin_custom_function(self, kind: Any, args: Any, kwargs: Any) -> Any: ...
    def end_function(self, call: Any, function: Any, args: Any, result: Any) -> None: ...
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
        self._copies: dict[int, Any] = {}
        self._rerun_thread = 0
        self._undo: list[Callable[[], object]] = []

    def install(self) -> None:
        scaler = torch.amp.GradScaler
        self._replace(torch.nn.Module, DETOUR, lambda under: _Detour(self._watched_call(under)))
        self._replace(_FUNCTION_BASE, "apply", lambda _: self._watched_apply())
        self._replace(torch.autograd, "_engine_run_backward", self._watched_backward)
        self._replace(scaler, "scale", self._watched_scale)
        self._replace(scaler, "step", self._watched_scaled_step)
        self._undo.append(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        self._undo.append(optimizers.register_optimizer_step_post_hook(self._after_step).remove)

    def remove(self) -> None:
        self.listener = None
        while self._undo:
            self._undo.pop()()

    @contextmanager
    def diverted(self, listener: Any, copies: dict[int, Any]) -> Iterator[None]:
        """Meanwhile, a call of a module whose id is in `copies` goes to its copy."""
        usual, self.listener = self.listener, listener
        self._rerun_thread = threading.get_ident()
        self._copies.update(copies)
        try:
            yield
        finally:
            self._copies.clear()
            self.listener = usual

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
        self._undo.append(replace(owner, name, wrap))

    def _watched_call(self, under: Any) -> Any:
        tell, copies = self.tell, self._copies
        marked = under.call_of if isinstance(under, Marks) else lambda m: m.__dict__.get(DETOUR)

        @never_compiled()
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            entered = result = None
            try:
                if copies and threading.get_ident() == self._rerun_thread:
                    module = copies.get(id(module), module)
                entered = tell("enter", module, args, kwargs)
                result = (marked(module) or module._call_impl)(*args, **kwargs)
                return result
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                if entered is not None:
                    tell("leave", entered, result)

        return call

    def _watched_apply(self) -> Any:
        @never_compiled()
        def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            call = self.tell("begin_custom_function", kind, args, kwargs)
            try:
                result = super(_FUNCTION_BASE, kind).apply(*args, **kwargs)  # type: ignore[misc]
            except BaseException as error:
                hide_own_frames(error)
                raise
            if call:
                self.tell("end_function", call, kind.apply, args, result)
            return result

        return classmethod(apply)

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
        # PyTorch's own optimizers break the graph around their step in any case.
        if is_dynamo_compiling() and type(optimizer).__module__.startswith("torch.optim"):
            torch._dynamo.graph_break()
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
