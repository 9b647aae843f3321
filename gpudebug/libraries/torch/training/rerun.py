"""Runs the bad step again, on a copy and under the tensor tracer, to find its operator."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gpudebug.analysis.tensors.nonfinite.origins import Cause
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.errors import NonFiniteError
from gpudebug.libraries.torch.objects import graph_leaves, unwrapped
from gpudebug.libraries.torch.tensor_mode import TensorMode
from gpudebug.libraries.torch.training import surroundings
from gpudebug.libraries.torch.training.copying import Copier, cloned, has_room, tensors_in
from gpudebug.libraries.torch.training.fence import Fence, RefusedError
from gpudebug.libraries.torch.training.hooks import Hooks
from gpudebug.libraries.torch.training.lines import Line
from gpudebug.libraries.torch.training.measuring import is_plain, main_output, nonfinite_kind
from gpudebug.libraries.torch.training.models import Models
from gpudebug.libraries.torch.training.passes import Pass
from gpudebug.libraries.torch.training.refusals import refused_tensors
from gpudebug.libraries.torch.training.tape import Call, Held, Input, Link, Stand, results_of
from gpudebug.libraries.torch.training.updates import UpdateCopy, spoiled_state
from gpudebug.store.tables.training import REPRODUCED

_NOT_RERUN = "The step was not run again, so its operator is not known: {}."
_NO_ROOM = _NOT_RERUN.format("a copy does not fit in memory")
_NOT_REPRODUCED = "Running the step again on a copy did not reproduce it. {}"


class _PromptLog(TensorLog):
    """Judges each call at once, while its inputs are still there, and never stops the code."""

    def __init__(self, session: SessionWriter) -> None:
        super().__init__(session)
        self._may_stop = False

    def _is_due(self, call: Any, live: Any) -> bool:
        return True


class Rerun:
    """One rerun. `of_pass` and `of_update` give REPRODUCED, or a sentence on why not."""

    def __init__(self, session: SessionWriter, models: Models, hooks: Hooks) -> None:
        self.layer: tuple[int, str] | None = None  # the series that made it, and the kind
        self.is_before_layer = False  # it was made outside any layer, and went into that one
        self.acquits_inputs = False  # what did the harm was made by an operator
        self._session, self._models, self._hooks = session, models, hooks
        self._copier = Copier(self._copy_tensor, torch.Tensor)
        self._series: dict[int, int] = {}  # by the id of a module's copy
        self._checks_layers = self._is_trial = False
        self._running: list[int] = []
        self._harmless: set[tuple[int, str]] = set()
        self._inputs: dict[object, Any] = {}
        self._results: dict[Call, list[Any]] = {}
        self._log: Any = None

    def of_pass(self, bad: Pass, backward: bool, harmless: set[tuple[int, str]]) -> str:
        self._harmless, self._checks_layers = harmless, not backward
        if not any(call.outputs is not None for call in bad.calls) and not bad.roots:
            why = "its forward pass was not seen, as happens inside a compiled function"
            return _NOT_RERUN.format(why)
        if any(call.arguments is None for call in bad.calls):
            return _NOT_RERUN.format("its batch did not fit in memory, or in --tensor-budget")
        why = "It may depend on Python state, or on a kernel that is not deterministic or compiled."
        if backward and torch.distributed.is_available() and torch.distributed.is_initialized():
            why = "The gradient may have come from another rank."
        return self._attempt(lambda: self._run_pass(bad, backward), why)

    def is_reproducible(self, bad: Pass) -> bool:
        """Whether a gradient comes out NaN or inf again. It records nothing."""
        self._is_trial = True
        return self.of_pass(bad, True, set()) == REPRODUCED

    def of_update(self, before: UpdateCopy | None, stack: tuple[Line, ...]) -> str:
        if before is None:
            return _NOT_RERUN.format(
                "the weights were not copied before that update, which did not look at risk or "
                "did not fit in memory"
            )
        why = "Something other than the optimizer's own `step` may have changed the weights."
        return self._attempt(lambda: self._run_update(before, stack), why)

    def _attempt(self, run: Callable[[], bool], why_not: str) -> str:
        try:
            with (
                surroundings.random_state_kept(self._models.gpus),
                warnings.catch_warnings(),
                _disable_current_modes(),
                torch.enable_grad(),
            ):
                warnings.simplefilter("ignore")
                return REPRODUCED if run() else _NOT_REPRODUCED.format(why_not)
        except RefusedError as error:
            return REPRODUCED if self.layer else _NOT_RERUN.format(error)
        except Exception as error:
            if self.layer:  # the user's code refuses a NaN
                return REPRODUCED
            if isinstance(
                error, MemoryError | torch.cuda.OutOfMemoryError
            ) or "allocate memory" in str(error):
                return _NO_ROOM
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            return _NOT_REPRODUCED.format(f"It raised {cause}")

    def _run_pass(self, bad: Pass, backward: bool) -> bool:
        used = {id(unwrapped(t)) for c in bad.calls if isinstance(t := c.target(), torch.nn.Module)}
        models = self._copy_models(lambda model: any(id(m) in used for m in model.modules()))
        for call in reversed(bad.calls):
            for (module_id, name, _), buffer in call.buffers.items():
                if (module := self._copier.copies.get(module_id)) is not None:
                    module._buffers[name] = cloned(buffer)
            for module_id, numbers in call.numbers.items():
                if (module := self._copier.copies.get(module_id)) is not None:
                    vars(module).update(numbers)
        for call in bad.calls:  # so that the tracer does not see the copying
            self._arguments(call, lambda stand, _: _link_of(stand) or self._resolve(stand))
        with self._traced(undoes=True):
            try:
                for call in bad.calls:
                    self._make(call)
            except Exception as error:
                if not (bad.refused_by and (refused := refused_tensors(error))):
                    raise
                self._reach(refused, "", bad.refused_by)
                return True
            roots = [self._resolve(link) for link, _ in bad.roots]
            roots = roots or self._results[bad.calls[-1]][:1]
            if not backward:
                self._reach(roots, "", bad.refused_by or "the loss")
                if self.layer or any(map(nonfinite_kind, roots)):
                    return True
                self._reach(models, "")
                return any(nonfinite_kind(x, True) for model in models for x in model.buffers())
            if not bad.roots:
                raise RefusedError("how the loss was computed was not seen")
            own = set(map(id, (*self._copier.copies.values(), *self._inputs.values())))
            own |= {id(each) for model in models for each in model.parameters()}
            leaves = graph_leaves(roots)
            ours = [leaf for leaf in leaves if id(leaf) in own]
            given = {"inputs": ours} if len(ours) < len(leaves) else {}
            gradients = [gradient for _, gradient in bad.roots]
            with surroundings.autocast_as(()):
                _call_at(bad.stack, torch.autograd.backward, (roots, gradients), given)
            weights = [p for model in models for p in model.parameters()] or ours
            if not self._is_trial:
                self._reach(models or ours, "gradient")
            return any(nonfinite_kind(each.grad) for each in weights if each.grad is not None)

    def _run_update(self, before: UpdateCopy, stack: tuple[Line, ...]) -> bool:
        # The models are only there to give names, so they need no other values.
        self._copier = Copier(lambda tensor, _: tensor, torch.Tensor)
        optimizer, tensors = before.rebuild()
        self._copier.copies |= tensors
        updated = list(tensors.values())
        models = self._copy_models(
            lambda model: any(id(p) in tensors for p in model.parameters()), needs_room=False
        )
        were = list(map(nonfinite_kind, updated))
        step = type(optimizer).step
        step = step.__wrapped__ if getattr(step, "hooked", False) else step
        with self._traced(), surroundings.autocast_as(()):
            _call_at(stack, step, (optimizer,), {})
            self._reach(models or updated, "weight")
            if state := spoiled_state(optimizer):
                self._reach([optimizer.state[state[0]][state[1]]], "", f"`{state[1]}`")
        return bool(state) or list(map(nonfinite_kind, updated)) != were

    def _copy_models(self, is_used: Callable[[Any], bool], needs_room: bool = True) -> list[Any]:
        modules = [module for _, module in self._models.names.modules()]
        inner = {id(child) for module in modules for child in module.children()}
        models = [module for module in modules if id(module) not in inner and is_used(module)]
        sizes: Counter[Any] = Counter()
        for tensor in (t for model in models if needs_room for t in model.parameters()):
            if not is_plain(tensor) or hasattr(tensor, "_is_flat_param"):
                raise RefusedError("its parameters are sharded, or of a tensor subclass")
            sizes[tensor.device] += tensor.numel() * tensor.element_size()
        if not all(has_room(nbytes, device) for device, nbytes in sizes.items()):
            raise MemoryError
        copies = [self._copier(model) for model in models]
        for module in modules:
            made, series = self._copier.copies.get(id(module)), self._models.layer(module)
            if made is not None and series is not None:
                self._series[id(made)] = series
        return copies

    @staticmethod  # a bound method would make a cycle, and keep the user's model alive
    def _copy_tensor(tensor: Any, path: object) -> Any:
        made = cloned(tensor)
        if made is not tensor and tensor.is_leaf and tensor.requires_grad:
            for hook in (tensor._backward_hooks or {}).values():
                made.register_hook(hook)
        return made

    def _make(self, call: Call) -> None:
        target = call.target()
        if isinstance(target, torch.nn.Module):
            target = self._copier(target)
        args, kwargs = self._arguments(call, lambda stand, _: self._resolve(stand))
        surroundings.set_random_state(call.random_state)
        has_gradients = torch.set_grad_enabled(not call.is_gradless)
        with has_gradients, surroundings.autocast_as(call.autocast), _eagerly():
            result = _call_at(call.stack, target, args, kwargs)
        self._results[call] = results_of(target, args, result)
        if self.layer and (call.is_gradless or not call.keys):  # a frozen model
            self._reach(self._results[call], "", "the model's output")

    def _arguments(self, call: Call, resolve: Callable[[Any, Any], Any]) -> Any:
        return Copier(resolve, Stand)(call.arguments)

    def _resolve(self, stand: Stand) -> Any:
        if isinstance(stand := _link_of(stand) or stand, Link):
            if stand.call not in self._results:
                raise RefusedError("it goes back to calls that were not kept")
            if stand.place:
                module = self._copier(stand.place[0]())
                return tensors_in(vars(module)[stand.place[1]], 1)[stand.position]
            return self._results[stand.call][stand.position]
        if isinstance(stand, Held):
            return self._copier(stand.original())
        assert isinstance(stand, Input)
        key = stand.identity if stand.copy.requires_grad else stand
        if key not in self._inputs:
            self._inputs[key] = cloned(stand.copy)
        return self._inputs[key]

    @contextmanager
    def _traced(self, undoes: bool = False) -> Iterator[None]:
        copies = {
            key: made for key, made in self._copier.copies.items() if id(made) in self._series
        }
        fence = Fence(self._models, undoes)
        tracer = nullcontext() if self._is_trial else self._tracer()
        try:
            with self._hooks.diverted(self, copies), fence, tracer:
                yield
        finally:
            fence.undo()

    @contextmanager
    def _tracer(self) -> Iterator[None]:
        self._log = log = _PromptLog(self._session)
        mode = TensorMode(self._session, log)
        try:
            with mode:
                yield
        finally:
            log.has_seen_results = any(each.mattered for each in log.lineage.origins.values())
            mode.retire()
            log.close(None)

    def _reach(self, values: list[Any], role: str, title: str = "") -> None:
        """Tells the tracer which values matter, so that it leaves harmless ones aside.

        It takes a value's tensors that have this `role`, or all of them with a `title`.
        """
        for value in values:
            for path, held in self._log.parts_of(value) or ():
                if title or role == held.role:
                    name = f"the {role or 'buffer'} `{path.lstrip('.')}`".removesuffix(" ``")
                    self._log.reach_if_held([held.tensor], title or name, "fatal")
        causes = {
            cause
            for each in self._log.lineage.origins.values()
            for cause in (each.cause, each.parent and each.parent.cause)
            if each.mattered
        }
        self.acquits_inputs = Cause.PRODUCED in causes and Cause.INPUT not in causes

    # As the listener of the hooks, it sees each layer, even of a model that was compiled.

    def enter(self, module: Any, args: Any, kwargs: Any) -> Any:
        series = self._series.get(id(module))
        if (
            series is None
            or self.layer
            or not self._checks_layers
            or torch._C._current_autograd_node()
        ):
            return None
        # A NaN that goes into a layer, and came out of none, is from the code of its parent.
        self.is_before_layer = not self._running
        self._check((self._running or [series])[-1], main_output(tensors_in((args, kwargs))[:1]))
        self.is_before_layer &= self.layer is not None
        self._running.append(series)
        return series

    def leave(self, entered: int, result: Any) -> None:
        self._check(self._running.pop(), main_output(tensors_in(result)))

    def _check(self, series: int, tensor: Any) -> None:
        if self.layer or tensor is None or not (kind := nonfinite_kind(tensor)):
            return
        has_made_one = any(each.alarming for each in self._log.lineage.origins.values())
        if (series, kind) in self._harmless or not (has_made_one or nonfinite_kind(tensor, True)):
            return  # a mask
        self.layer = series, kind
        if kind == "inf" and has_made_one:  # the NaN that would follow is only a consequence
            self._reach([tensor], "", f"`{self._models.name_of(series)}`")
            raise NonFiniteError

    def __getattr__(self, event: str) -> Callable[..., None]:
        return lambda *arguments: None


def _link_of(stand: Stand) -> Link | None:
    if isinstance(stand, Input):
        return stand.made_by if stand.is_remade else None
    return stand if isinstance(stand, Link) else None


def _eagerly() -> Any:
    """For compiled functions that a model calls. The copy of a compiled module is eager anyway."""
    can_force = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if can_force else nullcontext()


def _call_at(stack: tuple[Line, ...], function: Any, args: Any, kwargs: Any) -> Any:
    return stack[0].caller()(function, args, kwargs) if stack else function(*args, **kwargs)
