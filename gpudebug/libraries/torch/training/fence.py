"""Keeps a rerun from changing anything of the user's that it reaches past its copy."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpudebug.libraries.torch.training.copying import tensors_in
from gpudebug.libraries.torch.training.measuring import is_plain, unseen
from gpudebug.libraries.torch.training.models import Models


class RefusedError(Exception):
    """The rerun cannot go on. The message says why."""


class Fence(TorchDispatchMode):  # type: ignore[misc]
    """Refuses collectives and writes to the model. With `undoes`, it takes back any other write."""

    supports_higher_order_operators = True

    def __init__(self, models: Models, undoes: bool) -> None:
        super().__init__()
        tensors = [t for _, each in models.parameters() for t in (each, each.grad)]
        tensors += [t for _, module in models.names.modules() for t in module._buffers.values()]
        self._users = set(map(_address, tensors)) - {0}
        self._undoes = undoes
        self._fresh = {0}  # the addresses of what the rerun has allocated
        self._formers: list[tuple[Any, Any]] = []
        self._states: list[tuple[Any, Any]] = []  # of generators

    @unseen
    def undo(self) -> None:
        while self._formers:
            tensor, former = self._formers.pop()
            if tensor.shape == former.shape:  # or else only its layout was changed
                tensor.data.copy_(former)
        while self._states:
            generator, state = self._states.pop()
            generator.set_state(state)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            raise RefusedError("it would have to communicate with the other ranks")
        described = func._schema.arguments if hasattr(func, "_schema") else []
        given = dict(zip((each.name for each in described), args, strict=False)) | kwargs
        for each in described:
            # Batch normalisation does not declare that it writes its statistics.
            is_written = each.name == "running_mean" or (
                each.alias_info and each.alias_info.is_write
            )
            written = tensors_in(given.get(each.name)) if is_written else []
            if not self._users.isdisjoint(map(_address, written)):
                raise RefusedError("it would have changed your model")
            older = [x for x in written if self._undoes and _address(x) not in self._fresh]
            self._formers += [(tensor, tensor.clone()) for tensor in older]
        if isinstance(generator := given.get("generator"), torch.Generator):
            self._states.append((generator, generator.get_state()))
        result = func(*args, **kwargs)
        if self._undoes:
            known = set(map(_address, tensors_in(list(given.values()))))
            self._fresh |= set(map(_address, tensors_in(result))) - known
        return result


def _address(tensor: Any) -> int:
    has_storage = tensor is not None and is_plain(tensor) and torch._C._has_storage(tensor)
    return int(tensor.untyped_storage().data_ptr()) if has_storage else 0
