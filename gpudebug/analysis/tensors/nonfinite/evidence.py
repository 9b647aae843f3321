"""Why a call produced NaN or inf: the first index, the input values there, and the arithmetic."""

import cmath
import re
from contextlib import suppress
from typing import Any

import numpy as np

from gpudebug.analysis.tensors.nonfinite.calls import (
    CHUNK_ELEMENTS,
    INF,
    IS_KIND,
    NAN,
    HostValues,
    MeasuredCall,
    Role,
    Tensor,
    Values,
)
from gpudebug.analysis.tensors.nonfinite.operations import accumulates, family, role_of
from gpudebug.analysis.tensors.nonfinite.origins import Origin
from gpudebug.store.tensors.dtypes import float_limits

EMPTY_INPUT = "an empty input"
_HAD_OTHERS = "Those before it were in an operand already."
_INPUTS_SHOWN = 6
_PRIMARY = re.compile(r"[\w.]+(\[[^\[\]]*\]|\([^()]*\))?")  # an index may follow it as it stands
_NAN_FROM_INF = {
    "add": "inf - inf",
    "subtract": "inf - inf",
    "multiply": "0 * inf",
    "divide": "inf / inf",
    "sum": "inf - inf",
    "mean": "inf - inf",
    "cumsum": "inf - inf",
    "softmax": "inf - inf",
    "logsoftmax": "inf - inf",
}
_NAN_FROM_FINITE = {
    "log": "a negative input",
    "sqrt": "a negative input",
    "rsqrt": "a negative input",
    "log1p": "an input below -1",
    "arcsin": "an input outside [-1, 1]",
    "arccosh": "an input below 1",
    "acosh": "an input below 1",
    "divide": "0 / 0",
    "remainder": "a division by zero",
    "power": "a negative base with a fractional exponent",
}
_POLES = {"log": "log(0)", "log1p": "log(0)", "arcsin": "an input of ±1"}
_DIVIDING = ("divide", "reciprocal", "rsqrt", "power")


def gather(origin: Origin, call: MeasuredCall) -> None:
    """Fills in `origin`, as far as the call's values are still there."""
    output = call.outputs[origin.slot]
    values: list[Any] = [None] * len(call.inputs)
    if origin.index >= 0 and (new := first_new(call, output, origin.kind)) is not None:
        origin.index = max(new, origin.index)
    if call.role is Role.ELEMENTWISE and origin.index >= 0:
        values = [value_at(tensor, origin.first_index or (), output) for tensor in call.inputs]
        origin.input_values = tuple(None if value is None else str(value) for value in values)
    origin.reason = _reason(origin, call, values)
    origin.inputs = _describe_inputs(origin, call, values)
    divided = first_zero_by_zero(call, output) if origin.kind == NAN else None
    new = first_in_clean_summary(call, output, origin.kind) if divided is None else divided
    if new is None and origin.index > output.first(origin.kind):
        origin.inputs = f"{_HAD_OTHERS} {origin.inputs}".strip()
    elif new is not None:
        verb = "may be" if divided is None else "are"
        gaps = f"Those before it {verb} only missing values. " * (new > output.first(origin.kind))
        origin.index, origin.inputs = new, (gaps + origin.inputs).strip()
        origin.reason = origin.reason if divided is None else "0 / 0"
    if call.surroundings:
        is_explained = call.role is Role.ELEMENTWISE and origin.reason and not call.package
        with_warning = not is_explained and (divided is None or call.has_warned)
        origin.remarks = tuple(call.surroundings.remarks(origin.kind, with_warning))


def gather_fill(origin: Origin, call: MeasuredCall) -> None:
    """Points `origin` at the values that a call filled in, past those that were there before."""
    output, kind = call.outputs[origin.slot], origin.kind
    if (new := first_new(call, output, kind)) is None or new < 0:
        return
    if output.written:  # its subject is the part that was written to
        before = sum(t.count(kind) for t in call.inputs if t.buffer is output.buffer)
        origin.count = max(origin.count - before, 0)
    elif new > origin.index:
        origin.inputs = _HAD_OTHERS
    origin.index = new


def element_name(call: MeasuredCall, slot: int, position: tuple[int, ...], output: Tensor) -> str:
    """`scores[1, 1]`, for the element of an input that goes into this position of the output."""
    tensor = call.inputs[slot]
    if not (name := call.name_of(tensor)):
        return _unnamed(call, slot)
    own = _position_in(tensor, position, output)
    if not own or tensor.labels:
        return name
    return f"{name if _PRIMARY.fullmatch(name) else f'({name})'}{list(own)}"


def is_part(call: MeasuredCall, tensor: Tensor) -> bool:
    """Whether it is one of several blocks of a table, or variables of a Dataset."""
    siblings = sum(each.position == tensor.position for each in call.inputs)
    return bool(tensor.labels) and tensor.position >= 0 and siblings > 1


def may_explain(call: MeasuredCall, given: Tensor, output: Tensor, kind: str) -> bool:
    """False if both are of tables, and the input has the kind only in other columns."""
    ours = output.labels.columns() if output.labels else None
    theirs = given.labels.columns() if given.labels else None
    if not (ours and theirs and isinstance(given.values, HostValues)) or call.indexing:
        return True
    if call.role is Role.ELEMENTWISE:  # a series, which is no part, goes into every column
        return not (is_part(call, given) and set(theirs).isdisjoint(ours))
    everywhere = {
        name for t in (*call.inputs, *call.hidden) if t.labels for name in t.labels.columns()
    }
    if call.role is not Role.COMPUTE or not everywhere.issuperset(ours) or not given.count(kind):
        return True
    return count_in_columns(given, output, kind) > 0


def count_in_columns(given: Tensor, output: Tensor, kind: str) -> int:
    """How many an input has in the columns of the result; all that it has, if that is not known."""
    ours = set(output.labels.columns()) if output.labels else None
    theirs = given.labels.columns() if given.labels else None
    if not (ours and theirs and given.count(kind) and isinstance(given.values, HostValues)):
        return given.count(kind)
    if len(theirs) == 1:  # such as a Dataset's variable, of any shape
        return given.count(kind) * (theirs[0] in ours)
    if given.shape[1:] != (len(theirs),):
        return given.count(kind)
    counts = IS_KIND[kind](given.values.array).sum(axis=0)
    return int(sum(count for name, count in zip(theirs, counts, strict=True) if name in ours))


def picks_sound_columns(call: MeasuredCall) -> bool:
    """The other columns of the table are then none of the call's business."""
    if not (call.indexing and call.outputs) or any(t.is_nonfinite for t in call.outputs):
        return False
    tensors = (*call.outputs, *(tensor for tensor in call.inputs if tensor.is_nonfinite))
    length = call.outputs[0].shape[:1]
    return all(t.labels and t.labels.has_rows and t.shape[:1] == length for t in tensors)


def _unnamed(call: MeasuredCall, slot: int) -> str:
    if not call.wording().expression:  # as in a dump, whose files are numbered so
        return f"input {slot}"
    ordinal = ("first ", "second ", "third ")[slot : slot + 1] or (f"{slot + 1}th ",)
    return f"its {ordinal[0] * (len(call.inputs) > 1)}operand"


def first_new(call: MeasuredCall, output: Tensor, kind: str) -> int | None:
    """The index of the first element of this kind that no input had there, or -1.

    None if the values are gone, or cannot be laid side by side.
    """
    is_elementwise = call.role is Role.ELEMENTWISE
    carriers = [
        t for t in call.inputs if t.count(kind) and (is_elementwise or t.shape == output.shape)
    ]
    spread_out = [_broadcast(tensor, output) for tensor in carriers]
    if not (carriers and all(spread_out) and output.values):
        return None
    test = IS_KIND[kind]
    others = [values.chunks() for values in spread_out if values]
    for number, chunk in enumerate(output.values.chunks()):
        new = test(chunk)
        for other in others:
            new &= ~test(next(other))
        if new.any():
            return number * CHUNK_ELEMENTS + int(new.argmax())
    return -1


def first_zero_by_zero(call: MeasuredCall, output: Tensor) -> int | None:
    """The index of a NaN that a library is seen to have made so, from values that were there."""
    if not (call.divisions and output.labels and isinstance(output.values, HostValues)):
        return None
    array = output.values.array
    given = (*call.inputs, *call.hidden)
    carriers = [t for t in given if t.count(NAN) and may_explain(call, t, output, NAN)]
    had = _summarised(call, output, NAN)
    outermost_first = np.argsort([-abs(step) for step in array.strides], kind="stable")
    for offset in (offset for offset, size in call.divisions if size == array.size):
        in_memory = np.unravel_index(offset, [array.shape[axis] for axis in outermost_first])
        position = tuple(int(in_memory[at]) for at in np.argsort(outermost_first))
        # The mean of nothing but missing values is 0 / 0 too.
        is_missing = any(_may_lack(call, t, position, output) for t in carriers)
        if np.isnan(array[position]) and not (is_missing if had is None else had[position]):
            return int(np.ravel_multi_index(position, array.shape)) if position else 0
    return None


def _may_lack(call: MeasuredCall, given: Tensor, position: tuple[int, ...], output: Tensor) -> bool:
    """Whether an input's missing values may be behind this element of the result."""
    if given.shape == output.shape:
        value = value_at(given, position, output)
        return value is None or bool(np.isnan(value))
    if is_part(call, given) or call.role is Role.ELEMENTWISE:
        return False
    has_same_rows = given.labels and given.labels.has_rows and given.shape[:1] == output.shape[:1]
    if has_same_rows and isinstance(given.values, HostValues):
        return bool(np.isnan(given.values.array[position[0]]).any())
    return True


def first_in_clean_summary(call: MeasuredCall, output: Tensor, kind: str) -> int | None:
    """The index of one that a reduction of labelled data made from values that had none."""
    had = _summarised(call, output, kind)
    if had is None or not isinstance(output.values, HostValues):
        return None
    is_bad = IS_KIND[kind](output.values.array)
    # If all is lost, it is likelier that the given ones have spread.
    is_new = is_bad & ~had & ~is_bad.all()
    return int(is_new.argmax()) if is_new.any() else None


def _summarised(call: MeasuredCall, output: Tensor, kind: str) -> Any:
    """Which elements of a reduction's result were given the kind, or None if that is not known."""
    if call.role is not Role.COMPUTE or call.indexing or not output.labels:
        return None
    found = None
    for tensor in (each for each in (*call.inputs, *call.hidden) if each.count(kind)):
        if not (tensor.labels and isinstance(tensor.values, HostValues)):
            return None
        had = output.labels.summarised(tensor.labels, IS_KIND[kind](tensor.values.array))
        if had is None or had.shape != output.shape:
            return None
        found = had if found is None else found | had
    return found


def _broadcast(tensor: Tensor, output: Tensor) -> Values | None:
    if tensor.shape == output.shape or tensor.values is None:
        return tensor.values
    with suppress(ValueError):
        whole = np.concatenate([chunk.copy() for chunk in tensor.values.chunks()])
        return HostValues(np.broadcast_to(whole.reshape(tensor.shape), output.shape))
    return None


def value_at(tensor: Tensor, position: tuple[int, ...], output: Tensor) -> Any:
    """The element of `tensor` that goes into this position of the output, if it is known."""
    if tensor.samples:
        return tensor.samples.get(int(np.ravel_multi_index(position, output.shape)))
    if tensor.values is None or (own := _position_in(tensor, position, output)) is None:
        return None
    return tensor.values.at(int(np.ravel_multi_index(own, tensor.shape)) if own else 0)


def _position_in(
    tensor: Tensor, position: tuple[int, ...], output: Tensor
) -> tuple[int, ...] | None:
    """By the labels if both have them, or else by broadcasting."""
    if tensor.labels and output.labels:
        with suppress(KeyError):
            return tensor.labels.find(output.labels, position)
        return None
    if (skipped := len(position) - len(tensor.shape)) < 0:
        return None
    axes = list(zip(tensor.shape, output.shape[skipped:], position[skipped:], strict=True))
    fits = all(length in (1, full) for length, full, _ in axes)
    return tuple(at % length for length, _, at in axes) if fits else None


def _lacks_label(origin: Origin, call: MeasuredCall) -> bool:
    """Whether one operand has nothing at the labels where the result is NaN."""
    labels = call.outputs[origin.slot].labels
    found: dict[int, bool] = {}  # by operand
    for tensor in call.inputs if labels and call.role is Role.ELEMENTWISE else ():
        if tensor.labels and labels:
            found.setdefault(tensor.position, False)
            with suppress(KeyError):
                tensor.labels.find(labels, origin.first_index or ())
                found[tensor.position] = True
    return not all(found.values())


def _reason(origin: Origin, call: MeasuredCall, values: list[Any]) -> str:
    name = family(call.op)
    if name in ("reduce", "accumulate", "reduceat"):  # as in `np.divide.reduce`
        name = family(call.wording().callee.rpartition(".")[0]) or name
    known = [complex(value) for value in values if value is not None]
    known += _constants_at(origin, call)
    known_at = {
        t.position for t, value in zip(call.inputs, values, strict=True) if value is not None
    }
    # A DataFrame is several inputs, of which one has the element.
    complete = all(
        value is not None or (tensor.labels and tensor.position in known_at)
        for tensor, value in zip(call.inputs, values, strict=True)
    )
    if origin.kind == NAN:
        if _lacks_label(origin, call):
            return "labels that are not in both operands"
        if complete and not any(map(cmath.isinf, known)):
            origin.parent, origin.route = (None, ()) if call.inputs else (origin.parent, ())
        if origin.parent or any(map(cmath.isinf, known)):
            return _NAN_FROM_INF.get(name, "an infinite input") if call.inputs_known else ""
        if any(not tensor.size for tensor in call.inputs):
            return EMPTY_INPUT
        is_complex = call.outputs[origin.slot].dtype.kind == "c"
        if is_complex and name in _DIVIDING and (any(known) or name != "divide"):
            return "a division by zero" if 0 in known else ""  # which gives inf + NaN j
        return _NAN_FROM_FINITE.get(name, "")
    if name in _POLES:
        return _POLES[name]
    if name in _DIVIDING and not (complete and call.inputs_known and 0 not in known):
        unseen = [t for t, value in zip(call.inputs, values, strict=True) if value is None]
        if 0 in known:
            return "a division by zero"
        if not call.inputs_known or any(_may_hold_zero(tensor) for tensor in unseen):
            return "a division by zero or an overflow"
    if call.role is not Role.ELEMENTWISE and not accumulates(call.op):
        return ""
    dtype = call.outputs[origin.slot].dtype
    largest = float(float_limits(dtype.name).max)
    is_unknown = call.role is Role.ELEMENTWISE and role_of(call.op) is not Role.ELEMENTWISE
    return f"{'a pole or ' if is_unknown else ''}an overflow ({dtype.name} ends at {largest:.5g})"


def _constants_at(origin: Origin, call: MeasuredCall) -> list[complex]:
    """The Python numbers that went into the origin's first element."""
    if call.constant_arrays and origin.index >= 0:
        shape = call.outputs[origin.slot].shape
        with suppress(ValueError):  # an argument that is no operand, such as a shape
            return [np.broadcast_to(a, shape).flat[origin.index] for a in call.constant_arrays]
    return [value for value in call.constants if not isinstance(value, int) or not value]


def _may_hold_zero(tensor: Tensor) -> bool:
    return tensor.reading.statistics is None or tensor.reading.statistics.zero_count > 0


def _describe_inputs(origin: Origin, call: MeasuredCall, values: list[Any]) -> str:
    if not call.inputs_known:
        return "Its inputs were not dumped, so it may only have passed the value on."
    there, ranges = [], []
    shown = {t.position for t, value in zip(call.inputs, values, strict=True) if value is not None}
    shown.discard(-1)
    for slot, (tensor, value) in enumerate(zip(call.inputs[:_INPUTS_SHOWN], values, strict=False)):
        found = tensor.reading.statistics
        if value is not None:
            name = element_name(call, slot, origin.first_index or (), call.outputs[origin.slot])
            there.append(f"{name} was {value!s}")
        elif found and tensor.size and tensor.position not in shown and not is_part(call, tensor):
            span = f"ran from {found.min:.6g} to {found.max:.6g}"
            if found.min == found.max:
                span = f"was {'all ' * (tensor.size > 1)}{found.min:.6g}"
            span += f" apart from {found.inf_count:,} inf" * bool(found.inf_count)
            name = call.name_of(tensor) or _unnamed(call, slot)
            ranges.append(f"{name} {span if found.min <= found.max else 'was not finite'}")
    sentences = []
    if call.inputs and not any(t.count(NAN) or t.count(INF) for t in call.inputs):
        negative = origin.reason == "a negative input" and origin.count
        verb = "value was" if origin.count == 1 else "values were"
        sentences.append(
            f"The inputs were finite{f'; {origin.count:,} {verb} negative' if negative else ''}"
        )
    sentences += [f"There, {', '.join(dict.fromkeys(there))}"] if there else []
    sentences += [f"Going in, {', '.join(dict.fromkeys(ranges))}"] if ranges else []
    return " ".join(f"{sentence}." for sentence in sentences)
