"""The layers and tensors of models and optimizers, under the names that PyTorch gives them.

Unlike `naming.py`, it calls no method of theirs, and its names begin with the user's variable.
"""

from collections.abc import Iterator
from typing import Any

from gpudebug.heap import inert
from gpudebug.heap.graph import Graph
from gpudebug.heap.handle import Part

_COMPILED = "_orig_mod"  # `torch.compile`'s wrapper passes every attribute on to this


def torch_parts(graph: Graph) -> dict[int, Part]:
    modules = graph.nodes_of(inert.loaded("torch.nn.modules.module", "Module"))
    optimizers = graph.nodes_of(inert.loaded("torch.optim.optimizer", "Optimizer"))
    if not (modules or optimizers):
        return {}
    tensors = graph.nodes_of(inert.loaded("torch._C", "TensorBase"))
    finder = _Finder(graph, {id(graph.objects[node]): node for node in modules + tensors})
    for node in finder.models(modules):
        finder.add_model(node)
    for node in sorted(optimizers, key=finder.nearness):
        finder.add_optimizer(node)
    return finder.parts


class _Finder:
    """An owner counts only in the tier of its part: a model in `Out` names nothing in use."""

    def __init__(self, graph: Graph, node_of: dict[int, int]) -> None:
        self._graph, self._node_of = graph, node_of
        self._models: set[int] = set()
        self.parts: dict[int, Part] = {}

    def nearness(self, node: int) -> tuple[int, int]:
        return int(self._graph.tier[node]), int(self._graph.depth[node])

    def models(self, modules: list[int]) -> list[int]:
        """The outermost modules, nearest first. What a wrapper wraps is one too, and may win."""
        wrappers = inert.loaded("torch.nn.parallel", "DataParallel", "DistributedDataParallel")
        inner, wrapped = set[int](), set[int]()
        for node in modules:
            for name, child in self._members(node, "_modules"):
                is_wrapper = name == _COMPILED or inert.is_a(self._graph.objects[node], wrappers)
                (wrapped if is_wrapper else inner).add(child)
        outermost = [node for node in modules if node not in inner]
        return sorted(outermost, key=lambda node: (self.nearness(node), node not in wrapped))

    def add_model(self, model: int) -> None:
        if model in self.parts:
            return
        self._models.add(model)
        pending = [(model, "")]
        for node, prefix in pending:
            for name, child in self._members(node, "_modules"):
                if child not in self.parts and child not in self._models:
                    steps = prefix if name == _COMPILED else f"{prefix}.{name}"
                    self.parts[child] = Part(model, (steps,))
                    pending.append((child, steps))
            for registry in ("_parameters", "_buffers"):
                for name, tensor in self._members(node, registry):
                    self.parts.setdefault(tensor, Part(model, (f"{prefix}.{name}",)))

    def add_optimizer(self, optimizer: int) -> None:
        own = inert.attributes(self._graph.objects[optimizer])
        state = own.get("state")
        for key, values in _items(state):
            if (parameter := self._node_of.get(id(key))) is not None:
                for name, value in _items(values):
                    if (node := self._held(optimizer, value)) is not None:
                        steps = (".state[", parameter, f"][{inert.literal(name)}]")
                        self.parts.setdefault(node, Part(optimizer, steps))
        for number, group in _items(own.get("param_groups")):
            for index, value in _items(dict(_items(group)).get("params")):
                node = self._held(optimizer, value)
                if node is not None and self._is_reached_through(node, state):
                    step = f".param_groups[{number}]['params'][{index}]"
                    self.parts.setdefault(node, Part(optimizer, (step,)))

    def _members(self, module: int, registry: str) -> Iterator[tuple[str, int]]:
        for name, value in _items(inert.attributes(self._graph.objects[module]).get(registry)):
            if type(name) is str and (node := self._held(module, value)) is not None:
                yield name, node

    def _held(self, owner: int, value: Any) -> int | None:
        node = self._node_of.get(id(value))
        is_held = node is not None and self._graph.tier[node] == self._graph.tier[owner]
        return node if is_held else None

    def _is_reached_through(self, node: int, container: Any) -> bool:
        parent = int(self._graph.parent[node])
        return not self._graph.root_at(parent) and self._graph.objects[parent] is container


def _items(container: Any) -> list[tuple[Any, Any]]:
    if inert.is_a(container, dict):
        return list(dict.items(container))
    return list(enumerate(list.__iter__(container))) if inert.is_a(container, list) else []
