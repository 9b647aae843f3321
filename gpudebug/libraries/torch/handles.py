"""PyTorch tensors, with the gradients and saved activations that their C++ side keeps alive."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gpudebug.analysis.diagnosis.holders import SAVED_FOR_BACKWARD
from gpudebug.heap import inert
from gpudebug.heap.graph import Graph
from gpudebug.heap.handle import Handle
from gpudebug.libraries.torch.host_memory import Owners


def torch_handles(graph: Graph) -> list[Handle]:
    bases = inert.loaded("torch._C", "TensorBase")
    if not bases or not inert.loaded("torch", "Tensor", "UntypedStorage"):
        return []
    core, handles = sys.modules["torch._C"], []
    visited: dict[int, Any] = {}  # autograd nodes; holding their wrappers keeps the ids stable
    owners = Owners()
    nodes = sorted(graph.nodes_of(bases), key=lambda node: (graph.tier[node], graph.depth[node]))
    with core.DisableTorchFunction(), core._DisableTorchDispatch():
        for node in nodes:
            kept = []
            with suppress(RuntimeError):  # one that is being made or destroyed
                kept = list(_kept_by(graph.objects[node], bases[0], visited))
            for tensor, step in kept:
                # Sparse, nested and wrapper tensors have no storage of their own.
                with suppress(RuntimeError):
                    shown = bases[0].numel(tensor) * bases[0].element_size(tensor)
                    storage = bases[0].untyped_storage(tensor)
                    handles += _storage(node, storage, shown, step, owners)
        for node in graph.nodes_of((core.StorageBase,)):
            with suppress(RuntimeError):
                handles += _storage(node, graph.objects[node], None, "", owners)
    return handles


def _storage(
    node: int, storage: Any, shown_bytes: int | None, step: str, owners: Owners
) -> list[Handle]:
    base = sys.modules["torch._C"].StorageBase
    device, nbytes = inert.field(base, "device", storage), base.nbytes(storage)
    if device.type == "meta":
        return []
    space = ("host", "torch", "host") if device.type == "cpu" else (str(device), "torch", "device")
    shown_bytes = nbytes if shown_bytes is None else shown_bytes
    # One that cannot be resized may have been lent by NumPy, DLPack or a file.
    owns = base.resizable(storage)
    if device.type == "cpu" and not owns:
        owns = owners.is_private(storage) or owners.mapping_of(storage) is not None
    return [Handle(node, base.data_ptr(storage), nbytes, shown_bytes, space, owns, True, step)]


def _kept_by(tensor: Any, base: Any, visited: dict[int, Any]) -> Iterator[tuple[Any, str]]:
    yield tensor, ""
    if inert.field(base, "layout", tensor) is sys.modules["torch"].sparse_coo:
        yield base._indices(tensor), ".indices()"
        yield base._values(tensor), ".values()"
    has_grad = inert.field(base, "is_leaf", tensor) or inert.field(base, "retains_grad", tensor)
    if has_grad and (grad := inert.field(base, "grad", tensor)) is not None:
        yield grad, ".grad"
        yield from _in_graph(grad, base, visited, ".grad")  # as after `create_graph=True`
    yield from _in_graph(tensor, base, visited, "")


def _in_graph(
    tensor: Any, base: Any, visited: dict[int, Any], step: str
) -> Iterator[tuple[Any, str]]:
    pending, step = [], step + SAVED_FOR_BACKWARD
    with suppress(RuntimeError):  # a view that was changed in place has no valid history
        pending.append(inert.field(base, "grad_fn", tensor))
    while pending:
        function = pending.pop()
        if function is None or id(function) in visited:
            continue
        visited[id(function)] = function
        yield from ((saved, step) for saved in _saved(function) if inert.is_a(saved, base))
        with suppress(RuntimeError):
            pending += [following for following, _ in function.next_functions]


def _saved(function: Any) -> Iterator[Any]:
    """The `_saved_*` attributes would run the user's unpack hooks; the raw ones do not."""
    for namespace in inert.class_dicts(function):
        for name in namespace:
            if name.startswith("_raw_saved_") or name == "variable":
                with suppress(RuntimeError):  # already freed by backward()
                    raw = getattr(function, name)
                    for item in raw if type(raw) is tuple else (raw,):
                        yield item if name == "variable" else getattr(item, "data", None)
