"""Raises an ordinary error before an operator whose kernel would hit a device-side assert."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from gpudebug.analysis.findings import Kind, Severity
from gpudebug.capture.checks.calls import CallCheck, CheckedCall, When
from gpudebug.capture.checks.log import Where
from gpudebug.capture.checks.words import element
from gpudebug.capture.interrupts import uninterrupted
from gpudebug.capture.muting import muted
from gpudebug.capture.probes.checks import ChecksProbe
from gpudebug.capture.session_writer import active
from gpudebug.capture.tensors.places import Place
from gpudebug.errors import DeviceAssertError
from gpudebug.libraries.torch import assert_rules, recipes
from gpudebug.libraries.torch.assert_rules import Demand
from gpudebug.libraries.torch.eager_mode import EagerMode
from gpudebug.libraries.torch.elements import Variables, has_own_values
from gpudebug.libraries.torch.operator_sites import OperatorSites
from gpudebug.libraries.torch.operator_words import OperatorWords
from gpudebug.libraries.torch.patches import never_compiled
from gpudebug.libraries.torch.tensor_names import in_model
from gpudebug.store.tables.checks import ASSERTS_CHECKED

_CustomNode = torch.autograd.function.BackwardCFunction


class AssertMode(EagerMode, CallCheck):
    """It sees operators as a dispatch mode, and `one_hot` as a check of calls.

    On the CPU, that function refuses a bad label before it runs any operator that has a rule.
    """

    def __init__(self, checks: ChecksProbe) -> None:
        super().__init__()
        self.is_on = True
        self._checks = checks
        self._tally = checks.log.tally("the arguments of {}", "PyTorch operator")
        self._operators: dict[int, tuple[Any, Any, Any]] = {}  # hashing one would run Python code

    @never_compiled(nor_its_calls=True)
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        _, run, rule = self._operators.get(id(func)) or self._learn(func)
        if rule and not _is_in_formula():
            name = func._schema.name.rpartition("::")[2]
            if message := self._refusal(name, lambda: rule(args, kwargs), func, args, kwargs):
                raise DeviceAssertError(message)
        return run(*args, **kwargs)

    def _learn(self, func: Any) -> tuple[Any, Any, Any]:
        """`_op` leaves no frame between the user's line and the modes beneath this one."""
        self._checks.session.meta[ASSERTS_CHECKED] = True
        run = func._op if type(func) is torch._ops.OpOverload else func
        known = self._operators[id(func)] = func, run, assert_rules.rule_of(func)
        return known

    def wants(self, place: Place, function: Any) -> When:
        return When.ALWAYS if function is torch.nn.functional.one_hot else When.NEVER

    def before(self, call: CheckedCall) -> None:
        given = dict(zip(("self", "num_classes"), call.args, strict=False)) | call.kwargs
        labels = given.setdefault("self", given.get("input"))
        is_valid = isinstance(labels, torch.Tensor) and type(given.get("num_classes", -1)) is int
        operator, args = torch.ops.aten.one_hot.default, (labels, given.get("num_classes", -1))
        demands = functools.partial(assert_rules.one_hot, given)
        if is_valid and (message := self._refusal("one_hot", demands, operator, args, {})):
            raise DeviceAssertError(message)

    @uninterrupted
    def _refusal(self, op: str, demands: Callable[[], Iterable[Demand]], *called: Any) -> str:
        """The message of the error to raise, or "". `called` is the operator, args and kwargs."""
        checks = self._checks
        if not self.is_on or checks.session not in active:
            return ""
        try:
            with muted(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                readable = [each for each in demands() if self._can_read(each)]
                self._tally.count += bool(readable)
                for demand in readable:
                    if (broken := demand.breaks(demand.tensor.data)).any():
                        return self._report(op, demand, broken, called)
        except torch.cuda.OutOfMemoryError:
            checks.calls.failed(MemoryError())
        except Exception as error:
            checks.calls.failed(error)
        return ""

    def _can_read(self, demand: Demand) -> bool:
        tensor = demand.tensor
        for each in (tensor, demand.subject):
            if each is not None and not has_own_values(each):  # it has rules of its own
                if not each.is_meta:
                    self._checks.log.leave_out("sparse, nested and wrapped tensors")
                return False
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            self._checks.log.leave_out("calls captured in a CUDA graph")
            return False
        return bool(tensor.numel())

    def _report(self, op: str, demand: Demand, broken: Any, called: tuple[Any, ...]) -> str:
        log, sources = self._checks.log, self._checks.session.sources
        site, _ = OperatorSites(sources).forward()
        words = OperatorWords(sources, site, op, 0)
        scopes = log.here().scopes
        where = Where(site.filename, site.lineno, op, None, words, (), scopes, site.module)
        first = int(broken.reshape(-1).byte().argmax())
        position = [int(each) for each in np.unravel_index(first, tuple(broken.shape))]
        variables, found, value = Variables(words().expression), demand.noun, None
        if broken.shape == demand.tensor.shape:
            value = demand.tensor.data[tuple(position)].item()
            found += f" {_exactly(value)}"
        name, position = variables.locate(demand.tensor, position)
        subject = variables.name_of(demand.subject)
        rule = demand.rule.format(f"`{subject}`" if subject else "the tensor")
        place = element(name, position, f"the {demand.plural}")
        problem = f"{found} {'at' if position else 'in'} {place}; {rule}"
        message = problem.replace("`", "")
        culprit = f"`{site.module}`" if site.module else f"`{words().expression or op}`"
        details = list(map(in_model, site.in_model))
        if (count := int(broken.sum())) > 1:
            details.append(f"{count:,} of the {broken.numel():,} {demand.plural} are invalid.")
        details.append("On a GPU this ends in a device-side assert, and the kernel must restart.")
        is_number = isinstance(value, int | float) and math.isfinite(value)
        evidence = {"value": value if is_number else str(value), "at": position}
        if not log.has(Kind.INDEX, where, demand.noun):
            evidence |= recipes.of_refused(self._checks.session, *called)
        log.report(
            *(Severity.ERROR, Kind.INDEX, where, f"{culprit} at {where} was given {problem}."),
            *(details, demand.advice),
            arrays=(name, subject),
            topic=demand.noun,
            evidence=evidence,
            raised=message,
        )
        return "" if log.is_ignored(where, (name, subject)) else message


def _exactly(value: float) -> str:
    """Briefly, but 1.0000001 is not 1."""
    brief = f"{value:.6g}"
    return str(value) if isinstance(value, int) else f"{value:.9g}" if brief == "1" else brief


def _is_in_formula() -> bool:
    """Autograd's own derivatives use the indices that the forward pass has checked."""
    node = torch._C._current_autograd_node()
    return node is not None and not isinstance(node, _CustomNode)
