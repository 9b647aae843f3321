"""What is taken before and after an optimizer's update."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gpudebug.libraries.torch.naming import short_name
from gpudebug.libraries.torch.objects import optimized_by
from gpudebug.libraries.torch.training.copying import Copier, cloned, clones, has_room, tensors_in
from gpudebug.libraries.torch.training.lines import Line
from gpudebug.libraries.torch.training.measuring import (
    Scalars,
    Sizes,
    is_plain,
    nonfinite_kind,
    unseen,
)
from gpudebug.libraries.torch.training.models import Parameter
from gpudebug.libraries.torch.training.passes import Pass

# Weights up to this size are copied before every update, which takes a fraction of a millisecond.
SMALL_BYTES = 256 << 10
SAMPLE_LENGTH = 1024
_REBUILT = ("state", "param_groups", "step")


@dataclass(eq=False)
class Update:
    """One update, until the weights that it left have been read."""

    step: int
    passes: list[Pass]
    stack: tuple[Line, ...]
    parameters: list[Parameter]
    skipped: bool
    is_by_hand: bool = False  # and not over yet
    optimizer_id: int = 0
    title: str = ""  # of the optimizer
    before: "UpdateCopy | None" = None
    is_urgent: bool = False  # it is read at once
    may_overflow: bool = False  # the optimizer's state, from the squares of the gradients
    state: tuple[Any, str, str] | None = None  # where it did: the parameter, the key and the kind
    rounding: "Rounding | None" = None
    weights: Sizes | None = None


class Settings:
    """Follows the numbers of each optimizer's groups, such as `lr` and `eps`."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Any, dict[tuple[int, str], float]] = WeakKeyDictionary()

    def have_jumped(self, optimizer: Any) -> bool:
        """Whether one is new or far above all its earlier values, or `eps` has fallen far."""
        has_jumped = optimizer not in self._known
        known = self._known.setdefault(optimizer, {})
        for number, group in enumerate(optimizer.param_groups):
            for key, value in group.items():
                if type(value) is int or isinstance(value, float):
                    size = 1 / (value or 1e-300) if key == "eps" else abs(value)
                    highest = known.get((number, key), -1)
                    has_jumped |= not size <= 10 * highest
                    known[number, key] = max(highest, size)
        return has_jumped


def has_newcomer(optimizer: Any, tensors: list[Any]) -> bool:
    """Whether a parameter is about to get its first update, after others have had theirs."""
    state = optimizer.state
    is_partial = 0 < len(state) < len(tensors)
    return is_partial and any(each.grad is not None and each not in state for each in tensors)


def spoiled_state(optimizer: Any) -> tuple[Any, str, str] | None:
    """The parameter, the key and the kind of the first NaN or inf. It waits for the device."""
    for tensor, state in optimizer.state.items():
        for key, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, torch.Tensor) and (kind := nonfinite_kind(value)):
                return tensor, key, kind
    return None


class UpdateCopy:
    """An optimizer's parameters, gradients and state, as they were before an update."""

    def __init__(self, optimizer: Any) -> None:
        copier = Copier(self._shared_or_copy, torch.Tensor, torch.nn.Module)
        self._kind = type(optimizer)
        # A scheduler's wrapper of `step` would step the user's optimizer.
        self._attributes = {k: v for k, v in vars(optimizer).items() if k not in _REBUILT}
        self._groups = [
            {key: copier(value) for key, value in group.items() if key != "params"}
            | {"params": list(map(id, group["params"]))}
            for group in optimizer.param_groups
        ]
        # By the id of each parameter that has a gradient: its values, that, and its state.
        self.saved: dict[int, tuple[Any, Any, dict[str, Any]]] = {}
        tensors = [each for each in optimized_by(optimizer) if each.grad is not None]
        states = [optimizer.state.get(tensor, {}) for tensor in tensors]
        moments = [x for state in states for x in state.values() if type(x) is torch.Tensor]
        copies = clones([*tensors, *(tensor.grad for tensor in tensors), *moments])
        gradients, copied_moments = copies[len(tensors) :], iter(copies[2 * len(tensors) :])
        for tensor, values, gradient, state in zip(
            tensors, copies, gradients, states, strict=False
        ):
            self.saved[id(tensor)] = (
                values,
                gradient,
                {
                    key: next(copied_moments) if type(value) is torch.Tensor else copier(value)
                    for key, value in state.items()
                },
            )

    def host_bytes(self) -> int:
        copies = (each for saved in self.saved.values() for each in tensors_in(saved))
        return sum(x.nbytes for x in copies if x.is_cpu and x.layout is torch.strided)

    @staticmethod
    @unseen
    def take(optimizer: Any, tensors: list[Any], check_room: bool) -> "UpdateCopy | None":
        """None if it does not fit, or cannot be copied."""
        if any(tensor._python_dispatch for tensor in tensors):
            return None
        sizes: Counter[Any] = Counter()
        for tensor in tensors if check_room else ():
            if tensor.grad is not None:  # with its gradient, and two moments
                sizes[tensor.device] += 4 * tensor.numel() * tensor.element_size()
        try:
            fits = all(has_room(nbytes, device) for device, nbytes in sizes.items())
            return UpdateCopy(optimizer) if fits else None
        except torch.cuda.OutOfMemoryError:
            return None

    @unseen
    def restore(self, optimizer: Any) -> None:
        """Takes the update back."""
        for tensor in optimized_by(optimizer):
            if id(tensor) in self.saved:
                values, _, state = self.saved[id(tensor)]
                tensor.copy_(values)
                optimizer.state[tensor] = Copier(cloned, torch.Tensor)(state)

    def rebuild(self) -> tuple[Any, dict[int, Any]]:
        """An optimizer over the saved values, and its parameters by the ids of the user's."""
        optimizer, tensors = object.__new__(self._kind), {}
        copier = Copier(self._shared_or_copy, torch.Tensor, torch.nn.Module)
        states: dict[Any, Any] = defaultdict(dict)
        for key, (values, gradient, state) in self.saved.items():
            made = tensors[key] = copier.copies[key] = torch.nn.Parameter(values)
            if hasattr(made, "grad_dtype"):
                made.grad_dtype = gradient.dtype
            made.grad, states[made] = gradient, state
        groups = [
            group | {"params": [tensors[key] for key in group["params"] if key in tensors]}
            for group in self._groups
        ]
        vars(optimizer).update(copier(self._attributes), state=states, param_groups=groups)
        return optimizer, tensors

    @staticmethod
    def _shared_or_copy(value: Any, path: object) -> Any:
        is_users = isinstance(value, torch.nn.Module | torch.nn.Parameter)
        return value if is_users else cloned(value)


class Rounding(Scalars):
    """Counts, in a sample of each narrow parameter, the weights that an update has changed."""

    @unseen
    def begin(self, optimizer: Any, parameters: list[tuple[Parameter, Any]]) -> None:
        groups = {
            id(tensor): number
            for number, group in enumerate(optimizer.param_groups)
            if not isinstance(rate := group.get("lr"), int | float) or rate
            for tensor in group["params"]
        }
        self.sampled: list[tuple[int, Parameter, int, str]] = []  # with the group, size and dtype
        self._before = []
        for known, tensor in parameters:
            if tensor.dtype in (torch.bfloat16, torch.float16) and id(tensor) in groups:
                gradient = tensor.grad
                if gradient is not None and is_plain(tensor) and gradient.layout is torch.strided:
                    dtype = short_name(tensor.dtype)
                    self.sampled.append((groups[id(tensor)], known, tensor.numel(), dtype))
                    self._before.append((_sample(tensor).clone(), _sample(gradient) != 0))

    @unseen
    def end(self) -> None:
        for (_, known, _, _), (before, is_due) in zip(self.sampled, self._before, strict=True):
            has_changed = (_sample(known.tensor()) != before) & is_due
            self.waiting += [each.sum(dtype=torch.float32) for each in (has_changed, is_due)]
        self._before = []

    def shares(self) -> Iterator[tuple[int, Parameter, int, str, float]]:
        """Each entry of `sampled`, with the share that changed of its weights with a gradient."""
        for entry, (changed, due) in zip(self.sampled, self.values.reshape(-1, 2), strict=False):
            if due:
                yield *entry, changed / due


def _sample(tensor: Any) -> Any:
    return tensor.reshape(-1)[:: tensor.numel() // SAMPLE_LENGTH | 1]
