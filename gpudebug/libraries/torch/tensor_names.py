"""Puts the names of parameters, gradients, buffers and optimizer state into findings."""

import linecache
import re
from typing import Any

import torch

from gpudebug.analysis.tensors.nonfinite import evidence
from gpudebug.analysis.tensors.nonfinite.calls import MeasuredCall, Tensor
from gpudebug.analysis.tensors.nonfinite.origins import Cause, Origin
from gpudebug.capture.tensors.log import Held
from gpudebug.libraries.torch.naming import Names, Span, TensorName
from gpudebug.libraries.torch.objects import PLAIN
from gpudebug.libraries.torch.operator_sites import LibraryLine, OperatorSite, OperatorSites
from gpudebug.libraries.torch.storages import Storages, device_array, layout_of, place_in_memory

MAX_SEARCHES = 8  # of the heap, for the models around those that have run


class TensorNames:
    """Knows the models and optimizers that have run. It looks a name up only for a finding."""

    def __init__(self, storages: Storages, sites: OperatorSites, namespace: dict[str, Any]) -> None:
        self._storages, self._sites, self._namespace = storages, sites, namespace
        self._names = Names()
        self._known: set[int] = set()
        self._has_news, self._searches = False, 0

    def add_optimizer(self, optimizer: Any) -> None:
        self._names.add_optimizer(optimizer)
        self._note(optimizer)

    def explain(self, call: MeasuredCall, origins: list[Origin], site: OperatorSite) -> list[str]:
        """Rewords the origins of a call, and returns what its inputs are called."""
        wording, found = call.wording, self._look_up([*call.inputs, *call.outputs])
        inputs, outputs = found[: len(call.inputs)], found[len(call.inputs) :]
        names = [
            _plain(each) if each and not _is_own(call.name_of(tensor)) else call.name_of(tensor)
            for tensor, each in zip(call.inputs, inputs, strict=True)
        ]
        owners = {each[0].owner for each in found if each}
        named = wording()._replace(operands=tuple(names))
        call.wording = lambda: named
        try:
            for origin in origins:
                if origin.cause in (Cause.PRODUCED, Cause.INTERNAL):
                    evidence.gather(origin, call)
                if origin.io == "input":
                    origin.subject = names[origin.slot]
                elif (output := outputs[origin.slot]) and not _is_own(origin.subject):
                    origin.subject = _plain(output)
                if len(owners) == 1 and not (site.is_direct or site.module or origin.io == "input"):
                    origin.expression = f"{origin.expression or f'`{call.op}`'} for `{min(owners)}`"
                origin.remarks += tuple(map(in_model, site.in_model))
        finally:
            call.wording = wording
        return names

    def parts(self, value: Any) -> list[tuple[str, Held]] | None:
        """The tensors in a variable that an operator has seen, named as the user would."""
        if issubclass(type(value), torch.nn.Module):
            module = torch.nn.Module  # not the user's own methods
            named = [*module.named_parameters(value), *module.named_buffers(value)]
            return [
                (f".{name}{step}", held) for name, x in named for step, held in self.parts(x) or ()
            ]
        if issubclass(type(value), torch.Tensor):
            found = [("", value, "weight" if type(value) is torch.nn.Parameter else "")]
            if type(value) in PLAIN and value.is_leaf and value.grad is not None:
                found.append((".grad", value.grad, "gradient"))
        elif issubclass(type(value), dict) and (states := self._states(value)) is not None:
            found = [("", each, f"`{name.part}` of `{name.owner}` in") for name, each in states]
        else:
            return None
        return [
            (step, Held(tensor, role))
            for step, each, role in found
            if self._storages.has_seen(each) and (tensor := self._storages.tensor(each))
        ]

    def _states(self, value: Any) -> list[tuple[TensorName, Any]] | None:
        if not issubclass(type(next(dict.__iter__(value), None)), torch.Tensor):
            return None
        self._add_models()
        return self._names.states(value)

    def _look_up(self, tensors: list[Tensor]) -> list[tuple[TensorName, bool] | None]:
        """Each name comes with whether it is of that very tensor, rather than of what it views."""
        self._add_models()
        if self._has_news and self._searches < MAX_SEARCHES:
            self._has_news, self._searches = False, self._searches + 1
            self._names.find_owners()
        places = list(map(place_in_memory, tensors))
        spans = [
            Span(tensor.device.replace("host", "cpu"), *device_array(layout).span)
            if tensor.size and storage.real() is not None
            else None
            for tensor, (storage, layout) in zip(tensors, places, strict=True)
        ]
        return [
            holder and (holder[0], layout_of(holder[1]) == layout)
            for holder, (_, layout) in zip(self._names.holders(spans), places, strict=True)
        ]

    def _add_models(self) -> None:
        models = list(self._sites.roots)
        if not (models or self._known):  # the code only works on a model's tensors
            variables = list(self._namespace.values())
            models = [each for each in variables if issubclass(type(each), torch.nn.Module)]
        for model in models:
            self._names.add_model(model)
            self._note(model)

    def _note(self, owner: Any) -> None:
        self._has_news |= id(owner) not in self._known
        self._known.add(id(owner))


def _plain(found: tuple[TensorName, bool]) -> str:
    """Like a name from the user's code, it has backticks only if it is several words."""
    name, is_whole = found
    if not is_whole:
        return f"a view of {name}"
    return str(name) if name.optimizer else str(name).strip("`")


def _is_own(text: str) -> bool:
    """Whether the user's own words say more than a name would: `p.grad` in a loop does not."""
    return bool(text) and not re.fullmatch(r"[\w.]+", text)


def in_model(line: LibraryLine) -> str:
    text = linecache.getline(line.path, line.lineno).strip()
    return f"In {line.function}, {line.path} line {line.lineno}{f': {text}' if text else '.'}"
