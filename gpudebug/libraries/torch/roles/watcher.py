"""Sights parameters, gradients and optimizer state while they are alive, for all recordings."""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim import optimizer as optimizers

from gpudebug.capture._recorder import is_muted
from gpudebug.capture.interrupts import uninterrupted
from gpudebug.capture.muting import muted
from gpudebug.capture.patching import replace
from gpudebug.libraries.torch import cpu_tensors
from gpudebug.libraries.torch.objects import graph_leaves, optimized_by, user_variables
from gpudebug.libraries.torch.patches import DETOUR, hide_own_frames, never_compiled
from gpudebug.libraries.torch.roles.marks import Marks, name_marks_file
from gpudebug.libraries.torch.roles.models import Model, Models
from gpudebug.libraries.torch.roles.sightings import (
    Sighting,
    SightingLog,
    common_module,
    pieces,
    sight,
)

# Code that keeps making models must not pay for a search of the heap each time.
FREE_SEARCHES = 4
SEARCH_REST_FACTOR = 50
MAX_REST_STEPS = 64

_no_functions, _no_operators = torch._C.DisableTorchFunction, torch._C._DisableTorchDispatch

Named = list[tuple[str, Any]]  # tensors, each with the name of its module


@dataclass
class _Pace:
    """What has not moved since the last look is looked at less and less often."""

    last: object = None
    size: int = 0
    rest: int = 0
    left: int = 0

    def is_due(self, size: int = 0) -> bool:
        self.left = self.left - 1 if size == self.size else -1
        self.size = size
        return self.left < 0

    def is_news(self, seen: object) -> bool:
        has_moved, self.last = seen != self.last, seen
        self.left = self.rest = 0 if has_moved else min(2 * self.rest + 1, MAX_REST_STEPS)
        return has_moved


class Watcher:
    """Hooks PyTorch while any recording has a log here. A fault of its own ends the watching.

    It holds no tensor, not even weakly, which would make `torch.utils.swap_tensors` fail.
    """

    def __init__(self) -> None:
        self.logs: list[SightingLog] = []
        self._models = Models()
        self._marks = Marks(functools.partial(self._tell, self._meet))
        self._lock = threading.RLock()
        self._paces: weakref.WeakKeyDictionary[Model, _Pace] = weakref.WeakKeyDictionary()
        self._optimizer_paces: dict[int, _Pace] = {}
        self._graph_pace = _Pace()
        self._is_in_use = self._has_loose_parameters = self._has_failed = False
        self._searches, self._search_due = 0, 0.0
        self._undo: list[Callable[[], object]] = []

    def install(self) -> None:
        self._undo += [
            replace(torch.nn.Module, DETOUR, lambda _: self._marks),
            replace(torch.autograd, "_engine_run_backward", self._watched_backward),
            optimizers.register_optimizer_step_post_hook(self._after_step).remove,
        ]

    def remove(self) -> None:
        self._marks.names = {}
        while self._undo:
            self._undo.pop()()

    def add_log(self, log: SightingLog) -> None:
        """A recording of code that does not use PyTorch hears nothing of the idle models."""
        with self._lock, _no_functions(), _no_operators():
            name_marks_file(log.session.sources)
            self.logs.append(log)
            log.unwritten = self._everything(), log.session.now_ns()
            self._marks.names, self._is_in_use = {}, False  # so the next call of a module tells us

    def look_at_everything(self, log: SightingLog, has_allocated: bool) -> None:
        with self._lock, _no_functions(), _no_operators():
            found = self._everything()
            if has_allocated or self._is_in_use:
                self._list_older([log])
            log.add(found, essential=True)

    def _everything(self) -> list[Sighting]:
        self._models.search(self.logs[-1].session.namespace)
        models = self._models.models.values()
        found = [*map(_weights, models), *(_gradients(each.tensors()) for each in models)]
        for optimizer in list(self._models.optimizers.values()):
            found += self._of_optimizer(optimizer)
        return _worth_writing([*found, _gradients(self._loose_parameters())])

    def _list_older(self, logs: list[SightingLog]) -> None:
        """PyTorch keeps no list of its CPU tensors, so these are all that a recording knows of."""
        held = [value for _, value in [*user_variables(), *logs[-1].session.namespace.items()]]
        held = [each for each in held if issubclass(type(each), torch.Tensor)]
        held += (weights := _all_weights(self._models.models.values()))
        for optimizer in list(self._models.optimizers.values()):
            held += [*optimized_by(optimizer), *optimizer.state.values()]
        tensors = list(pieces(held))
        storages = _host_storages([*tensors, *(each.grad for each in tensors if each.is_leaf)])
        for log in logs:
            cpu_tensors.list_older(log.session, storages)
            cpu_tensors.count_mapped(log.session, _host_storages(weights))

    @uninterrupted
    @never_compiled(nor_its_calls=True)
    def _tell(self, method: Callable[..., Any], *arguments: Any) -> Any:
        logs = self.logs[-1:]
        # A forked worker has no running recording, and the compiler's modules are not the user's.
        if self._has_failed or not logs or not logs[0].session.running:
            return None
        if is_muted() or is_compiling():
            return None
        try:
            with muted(), self._lock, _no_functions(), _no_operators():
                if not self._is_in_use:
                    self._marks.names, self._is_in_use = self._models.names, True
                    self._list_older(self.logs)
                    self._write([])
                return method(*arguments)
        except Exception as error:
            self._has_failed = not isinstance(error, MemoryError)
            with logs[0].session.guard("Telling the roles of PyTorch's memory"):
                raise

    def _watched_backward(self, original: Any) -> Any:
        @functools.wraps(original)
        @never_compiled()
        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            # One inside another is a checkpoint's, which the outer one covers.
            if is_compiling() or torch._C._current_graph_task_id() >= 0:
                began_ns = None
            else:
                began_ns = time.monotonic_ns()
            try:
                return original(roots, *args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                if began_ns is not None:
                    self._tell(self._end_backward, began_ns, roots, kwargs.get("accumulate_grad"))

        return run_backward

    @never_compiled()
    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        __tracebackhide__ = True
        if not is_compiling():
            self._tell(self._end_step, optimizer)

    def _meet(self, module: Any) -> str:
        name = self._models.names.get(id(module)) or self._models.name_if_plain(module)
        if name is not None:
            return name
        began = time.monotonic()
        in_heap = self._searches < FREE_SEARCHES or began >= self._search_due
        grown = self._models.search(self.logs[-1].session.namespace, module, in_heap)
        if in_heap:
            self._searches += 1
            self._search_due = began + SEARCH_REST_FACTOR * (time.monotonic() - began)
        for log in self.logs:
            cpu_tensors.count_mapped(log.session, _host_storages(_all_weights(grown)))
        self._write(list(map(_weights, grown)))
        return self._models.names[id(module)]

    def _end_backward(self, began_ns: int, roots: Any, accumulates: bool) -> None:
        weights, gradients = [], []
        for model in self._models.models.values():
            if (own := _gradients(model.tensors())).addresses:
                gradients.append(own)
                pace = self._paces.setdefault(model, _Pace())
                if pace.is_due() and pace.is_news(now := _weights(model)):
                    weights.append(now)
        if self._has_loose_parameters:
            gradients.append(_gradients(self._loose_parameters()))
        elif accumulates and not gradients and self._graph_pace.is_due():
            # Tensors that are trained with neither a module nor an optimizer that we know.
            leaves = [("", leaf) for leaf in graph_leaves(roots)]
            if self._graph_pace.is_news(now := sight(_as_parameters(leaves))):
                weights.append(now)
        self._write(weights)
        for log in self.logs:
            log.add(gradients or [_gradients([])], began_ns)

    def _end_step(self, optimizer: Any) -> None:
        if not {"state", "param_groups"} <= vars(optimizer).keys():  # it only wraps another
            return
        key = id(optimizer)
        if key not in self._models.optimizers or key not in self._optimizer_paces:
            self._models.optimizers[key] = optimizer
            paces = self._optimizer_paces
            self._optimizer_paces = {k: paces[k] for k in self._models.optimizers if k in paces}
            self._optimizer_paces[key] = _Pace()
        pace = self._optimizer_paces[key]
        if pace.is_due(len(optimizer.state)) and pace.is_news(now := self._of_optimizer(optimizer)):
            self._write([*now, _gradients(self._loose_parameters())])

    def _of_optimizer(self, optimizer: Any) -> list[Sighting]:
        """Its state, and those of its parameters that are in no module."""
        names = self._module_names()
        parameters = optimized_by(optimizer)
        state = [("state", names.get(id(k), ""), v) for k, v in list(optimizer.state.items())]
        if len(state) == 1 and _covers(held := state[0][2], parameters):
            modules = (names.get(id(each), "") for each in parameters)
            state = [("state", functools.reduce(common_module, modules), held)]
        loose = [("", each) for each in parameters if id(each) not in names]
        self._has_loose_parameters |= bool(loose)
        return [sight(state, type(optimizer).__name__), sight(_as_parameters(loose))]

    def _loose_parameters(self) -> Named:
        if not self._has_loose_parameters:
            return []
        names = self._module_names()
        held = (each for known in self._models.optimizers.values() for each in optimized_by(known))
        return [("", each) for each in held if id(each) not in names]

    def _module_names(self) -> dict[int, str]:
        """By the id of a parameter. A tied one belongs to its first module."""
        named = [pair for model in self._models.models.values() for pair in model.tensors()]
        return {id(tensor): name for name, tensor in reversed(named)}

    def _write(self, sightings: list[Sighting]) -> None:
        for log in self.logs:
            log.add(_worth_writing(sightings))


def _worth_writing(sightings: list[Sighting]) -> list[Sighting]:
    """That an optimizer exists is of interest even before it has any state."""
    return [each for each in sightings if each.addresses or each.listing.optimizer]


def _covers(state: Any, parameters: list[Any]) -> bool:
    """Whether one parameter's state is really that of all, as LBFGS keeps it under its first."""
    total = sum(each.numel() for each in pieces(parameters))
    return total > 0 and any(each.numel() >= total for each in pieces(state))


def _all_weights(models: Iterable[Model]) -> list[Any]:
    return [each for model in models for _, each in model.tensors() + model.tensors("_buffers")]


def _host_storages(tensors: list[Any]) -> list[Any]:
    storages = []
    for tensor in pieces(tensors):
        with suppress(RuntimeError):  # it has none
            if tensor.is_cpu and tensor.data_ptr():
                storages.append(tensor.untyped_storage())
    return storages


def _weights(model: Model) -> Sighting:
    buffers = [("buffer", name, each) for name, each in model.tensors("_buffers")]
    return sight([*_as_parameters(model.tensors()), *buffers])


def _as_parameters(named: Named) -> list[tuple[str, str, Any]]:
    # One that is no leaf was computed for this call, as under `torch.func.functional_call`.
    return [
        ("parameter" if x.requires_grad else "frozen", name, x) for name, x in named if x.is_leaf
    ]


def _gradients(named: Named) -> Sighting:
    return sight(
        ("gradient", name, grad) for name, x in named if x.is_leaf and (grad := x.grad) is not None
    )
