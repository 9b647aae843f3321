"""Knows two kinds of zero that surprise their user when something is divided by them.

An `eps` may be too small for its tensor's dtype, and a loss may have no label to count. The storage
gets the reason, and hands it on through operators that keep a zero a zero.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gpudebug.analysis.tensors.nonfinite.calls import MeasuredCall, Reading
from gpudebug.analysis.tensors.nonfinite.operations import family
from gpudebug.analysis.tensors.nonfinite.origins import Origin
from gpudebug.libraries.torch.naming import short_name
from gpudebug.libraries.torch.operator_runs import Run
from gpudebug.libraries.torch.operators import LABEL_LOSSES
from gpudebug.libraries.torch.storages import place_in_memory, tensors_in

_KEEPING_ZERO = ("sqrt", "power", "cast", "clone", "sum", "multiply", "add", "neg")
_FROM_ZERO = ("0 / 0", "a division by zero", "a division by zero or an overflow", "log(0)")


def lost_number(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Says so if the operator adds a number, or clamps to one, that is 0 in its tensor's dtype."""
    for number in (*args[1:2], kwargs.get("min")):
        if type(number) is float and 0 < number < 1e-7:
            dtype = next(tensors_in(args), torch).dtype
            if getattr(dtype, "is_floating_point", False) is True and number <= _least(dtype) / 2:
                return (
                    f"an `eps` of {number:g} vanishes in {short_name(dtype)}, "
                    f"whose smallest positive number is {_least(dtype):.2g}"
                )
    return ""


def reason_of(run: Run, call: MeasuredCall) -> Callable[[], str] | None:
    """Why the call's result may be zero. On a GPU that is known only once it has been fetched."""
    if run.place.adds_numbers and (lost := lost_number(run.args, run.kwargs)):
        return lambda: lost
    if LABEL_LOSSES.fullmatch(call.op):
        labels, ignored = call.inputs[1:2], run.arguments.get("ignore_index", -100)
        reason = labels and functools.partial(_all_ignored, labels[0].reading, ignored)
        return reason if reason and (labels[0].device != "host" or reason()) else None
    if family(call.op) in _KEEPING_ZERO and call.inputs:
        return place_in_memory(call.inputs[0])[0].why_zero
    return None


def explain(origin: Origin, call: MeasuredCall, reasons: list[Any]) -> None:
    """`reasons` are those of the call's inputs, and last that of its result."""
    *given, own = (reason() if reason else "" for reason in reasons)
    if LABEL_LOSSES.fullmatch(call.op) and own and not origin.parent:
        origin.reason = f"0 / 0: it is a mean, and {own}"
    elif origin.reason in _FROM_ZERO and (reason := next(filter(None, given[::-1]), "")):
        origin.reason += f": {reason}"


def _all_ignored(labels: Reading, ignored: int) -> str:
    found = labels.statistics
    if found and found.min == found.max == ignored:
        return f"all the labels are ignored (`ignore_index` is {ignored})"
    return ""


@functools.cache
def _least(dtype: Any) -> float:
    limits = torch.finfo(dtype)
    return float(limits.smallest_normal * limits.eps)
