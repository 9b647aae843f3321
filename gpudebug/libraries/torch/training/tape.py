"""Records the calls that lead to a loss, so that they can be made again.

A call is that of an outermost module, or of a PyTorch function between such a call and the
backward pass, as in the loss. A tensor that came from an earlier call is noted as a link to it.
Any other is copied: together these are the step's batch.
"""

import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode, handle_torch_function

from gpudebug.libraries.torch.patches import hide_own_frames, never_compiled
from gpudebug.libraries.torch.training.copying import Copier, cloned, tensors_in
from gpudebug.libraries.torch.training.lines import Line
from gpudebug.libraries.torch.training.measuring import Sizes, is_plain, unseen
from gpudebug.libraries.torch.training.surroundings import Autocast, autocast_state

MAX_VIEWS = 8  # calls of one model for one loss, as with triplets or crops
MAX_UNUSED_BYTES = 64 << 20  # of older calls that no backward pass has used, as in an evaluation


@dataclass(eq=False)
class Call:
    """One call. Its `arguments` are None once it has been let go, or if they were too large."""

    number: int
    target: Callable[[], Any]  # gives the module or the function
    stack: tuple[Line, ...]
    autocast: Autocast
    arguments: Any = None  # (args, kwargs), with a `Stand` for each tensor
    needs: list["Call"] = field(default_factory=list)
    inputs: list["Input"] = field(default_factory=list)
    keys: list[tuple[int, int]] = field(default_factory=list)
    is_used: bool = False  # by a backward pass
    is_gradless: bool = False
    scalar: Any = None  # its result, if that may be a loss
    # Of a module.
    outputs: Sizes | None = None
    training: bool = False
    random_state: dict[str, Any] = field(default_factory=dict)
    buffers: dict[tuple[int, str, int], Any] = field(default_factory=dict)  # as they were before it
    numbers: dict[int, dict[str, Any]] = field(default_factory=dict)  # the same

    @property
    def is_of_model(self) -> bool:
        return bool(self.outputs is not None or self.random_state)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.inputs)


class Stand:
    """Stands for a tensor, or for a module, among a call's arguments."""


@dataclass(eq=False)
class Link(Stand):
    """A result of an earlier call."""

    call: Call
    position: int
    # The module and the attribute on which the call left it, as with `self.kl = ...`.
    place: tuple[Callable[[], Any], str] | None = None


@dataclass(eq=False)
class Held(Stand):
    """A parameter or a module, of which the rerun takes its own copy."""

    original: Callable[[], Any]


@dataclass(eq=False)
class Input(Stand):
    """A part of the batch."""

    copy: Any
    path: tuple[Any, ...]
    identity: tuple[int, int]  # is the same where one tensor went into several calls
    nbytes: int
    has_history: bool
    made_by: Link | None = None  # a call without gradients
    is_remade: bool = False  # that call is part of the failure, so this is no part of the batch


class Tape:
    """The calls since the last update, and those before it that no backward pass has used."""

    max_calls = 20_000

    def __init__(
        self,
        max_bytes: int,
        is_parameter: Callable[[Any], object],
        maker_of: Callable[[Any], Link | None] = lambda tensor: None,
    ) -> None:
        self.calls: deque[Call] = deque()
        self._max_bytes, self._is_parameter, self._maker_of = max_bytes, is_parameter, maker_of
        self._links: dict[tuple[int, int], Link] = {}
        self._count = self._bytes = self._unused_bytes = self._last_turn = self._last_use = 0

    @unseen
    def begin(self, target: Callable[[], Any], stack: tuple[Line, ...], arguments: Any) -> Call:
        self._make_room()
        self._count += 1
        call = Call(self._count, target, stack, autocast_state())
        args, kwargs = arguments
        if _FLAT.issuperset(map(type, (*args, *kwargs.values()))):  # which needs no copier

            def stand(key: object, value: Any) -> Any:
                return self._stand(call, value, (0, key)) if type(value) is torch.Tensor else value

            call.arguments = (
                [stand(*each) for each in enumerate(args)],
                {key: stand(key, value) for key, value in kwargs.items()},
            )
        else:
            copier = Copier(lambda value, path: self._stand(call, value, path), *_LEAVES)
            call.arguments = copier(arguments)
        if any(each.copy is None for each in call.inputs):
            call.arguments = None
        self._unused_bytes += call.nbytes
        self.calls.append(call)
        return call

    @unseen
    def end(self, call: Call, results: list[Any]) -> None:
        for position, tensor in enumerate(results):
            if (key := key_of(tensor)) and key not in self._links:
                self._links[key] = Link(call, position)
                call.keys.append(key)
        if results and results[0].requires_grad and is_plain(results[0]):
            call.scalar = results[0].detach() if results[0].dim() == 0 else None

    def is_new(self, tensor: Any) -> bool:
        return (key := key_of(tensor)) is not None and key not in self._links

    def link_to(self, tensor: Any) -> Link | None:
        key = key_of(tensor)
        return key and (self._links.get(key) or self._left_on_a_module(tensor, key))

    def _left_on_a_module(self, tensor: Any, key: tuple[int, int]) -> Link | None:
        searched = set()
        for call in itertools.takewhile(lambda call: not call.is_used, reversed(self.calls)):
            if call.outputs is None or (model := call.target()) is None or id(model) in searched:
                continue
            searched.add(id(model))
            for module, name, value in _attributes(model):
                for position, each in enumerate(tensors_in(value, 1)):
                    if each is tensor:
                        self._links[key] = Link(call, position, (weakref.ref(module), name))
                        call.keys.append(key)
                        return self._links[key]
        return None

    @unseen
    def with_gradients(self, links: list[Any], gradients: list[Any]) -> list[tuple[Link, Any]]:
        return [(x, y if y is None else cloned(y)) for x, y in zip(links, gradients, strict=True)]

    def use(self, last: Iterable[Call], is_whole: bool = True) -> list[Call]:
        """Gives these calls and all that they need, in order, and marks them as used.

        Where the trail is lost, as in compiled code, the latest call of each model stands in.
        """
        calls = leading_to(last)
        is_whole &= not any(given.has_history for call in calls for given in call.inputs)
        met = {id(call.target()) for call in calls}
        for call in itertools.takewhile(lambda c: c.number > self._last_use, reversed(self.calls)):
            # A frozen model leaves no trail at all.
            is_untraceable = call.outputs is not None and not (is_whole and call.keys)
            if is_untraceable and id(call.target()) not in met:
                met.add(id(call.target()))
                calls = leading_to([*calls, call])
        self._last_use = self._count
        for call in calls:
            self._unused_bytes -= 0 if call.is_used else call.nbytes
            call.is_used = True
        return calls

    def end_turn(self, spared: list[Call]) -> list[Call]:
        """Takes off and gives the calls that are done with. The caller then lets them go."""
        old = (call for call in self.calls if call.is_used or call.number <= self._last_turn)
        done = set(old).difference(spared)
        self.calls = deque(call for call in self.calls if call not in done)
        self._last_turn = self._count
        for call in done:
            self._forget(call)
        return list(done)

    def _make_room(self) -> None:
        while self.calls and (
            len(self.calls) >= self.max_calls
            or (self._unused_bytes > MAX_UNUSED_BYTES and self._is_stale(self.calls[0]))
        ):
            self._forget(call := self.calls.popleft())
            if not call.is_used:
                let_go([call])

    def _is_stale(self, call: Call) -> bool:
        """Whether its module has been called many more times with no backward pass in between."""
        if call.is_used or call.outputs is None:
            return not call.is_used
        same = (c for c in self.calls if c.target() is call.target() and not c.needs)
        return sum(1 for _ in same) > MAX_VIEWS

    def _forget(self, call: Call) -> None:
        for key in call.keys:
            del self._links[key]
        self._bytes -= call.nbytes
        self._unused_bytes -= 0 if call.is_used else call.nbytes

    def _stand(self, call: Call, value: Any, path: tuple[Any, ...]) -> Stand:
        if not isinstance(value, torch.Tensor):
            return Held(weakref.ref(value))
        if link := self.link_to(value):
            call.needs.append(link.call)
            return link
        if isinstance(value, torch.nn.Parameter) or self._is_parameter(value):
            return Held(weakref.ref(value))
        nbytes = value.numel() * value.element_size()
        try:
            copy = cloned(value) if self._bytes + nbytes <= self._max_bytes else None
        except torch.cuda.OutOfMemoryError:
            copy = None
        held = 0 if copy is None else nbytes
        found = Input(copy, path, identity_of(value), held, key_of(value) is not None)
        found.made_by = self._maker_of(value)
        self._bytes += found.nbytes
        call.inputs.append(found)
        return found


_LEAVES = (torch.Tensor, torch.nn.Module)
_INTERNAL = frozenset(vars(torch.nn.Module()))
_FLAT = frozenset({torch.Tensor, type(None), bool, int, float, str})


def _attributes(model: Any) -> Iterator[tuple[Any, str, Any]]:
    for module in torch.nn.Module.modules(model):
        yield from ((module, *pair) for pair in vars(module).items() if pair[0] not in _INTERNAL)


def leading_to(last: Iterable[Call]) -> list[Call]:
    found, pending = set(), list(last)
    while pending:
        if (call := pending.pop()) not in found:
            found.add(call)
            pending += call.needs
    return sorted(found, key=lambda call: call.number)


def let_go(calls: Iterable[Call]) -> None:
    """A running total of losses would otherwise keep the batch of every step."""
    for call in calls:
        call.arguments = call.scalar = None
        call.needs, call.inputs, call.buffers, call.random_state = [], [], {}, {}
        call.outputs = None if call.outputs is None else Sizes()


def key_of(tensor: Any) -> tuple[int, int] | None:
    """Tells a tensor with a history from all others, and from itself before a change in place."""
    try:
        node = tensor.grad_fn
    except RuntimeError:  # a view whose base was changed in a way that autograd refuses
        return None
    return None if node is None else (node._sequence_nr(), tensor.output_nr)


def identity_of(tensor: Any) -> tuple[int, int]:
    """Holds only for as long as the tensor lives."""
    return id(tensor), 0 if tensor.is_inference() else tensor._version


def results_of(function: Any, args: Any, result: Any) -> list[Any]:
    return tensors_in(args[:1] if changes_in_place(function) else result)


def changes_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__ipow__"}
_HANDLER = handle_torch_function.__code__


class Window(TorchFunctionMode):  # type: ignore[misc]
    """Tells of PyTorch's functions while it is open, which it never is inside a module."""

    def __init__(self, tell: Callable[..., Any]) -> None:
        super().__init__()
        self.sees_gradless = False  # it tells of calls without gradients too
        self._tell = tell
        self._is_handling = False  # PyTorch then takes it off the stack, and puts it back after

    def is_on(self) -> bool:
        return self in torch.overrides._get_current_function_mode_stack()

    def open(self) -> None:
        # The end of a `with` block takes the top mode off, whichever it is. Only the mode of
        # `torch.device` minds those above it.
        stack = torch.overrides._get_current_function_mode_stack()
        if not self._is_handling and all(type(mode).__name__ == "DeviceContext" for mode in stack):
            torch._C._push_on_torch_function_stack(self)

    def close(self) -> bool:
        """Returns whether it was open."""
        if not self.is_on():
            return False
        for mode in reversed(list(iter(torch._C._pop_torch_function_stack, self))):
            torch._C._push_on_torch_function_stack(mode)
        return True

    @never_compiled(nor_its_calls=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        frame = sys._getframe(1)
        is_python = frame.f_code is _HANDLER
        caller = Line.of(sys._getframe(3) if is_python and frame.f_back.f_back else frame).caller()  # type: ignore[union-attr]
        del frame
        is_taped = self.sees_gradless or torch.is_grad_enabled()
        call = None
        if is_taped and changes_in_place(func):
            is_taped, call = False, self._tell("begin_function", func, args, kwargs, None)
        try:
            self._is_handling = True
            result = caller(func, args, kwargs)
        except BaseException as error:
            hide_own_frames(error, 2)
            raise
        finally:
            self._is_handling = False
        if is_taped and isinstance(result, torch.Tensor | tuple | list):
            call = self._tell("begin_function", func, args, kwargs, result)
        if call:
            self._tell("end_function", call, func, args, result)
        return result
