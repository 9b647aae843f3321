"""Where `a[key] = ...` wrote. Its row in the tensors has only the values that were written."""

from typing import Any

import numpy as np

from gpudebug.store.calls import CallLog, Form, Ref, Scalar, Value, read_calls
from gpudebug.store.trace import Trace

Region = tuple[range, ...]  # the indices on each axis


def written_regions(trace: Trace) -> dict[int, Region]:
    """By call id, for the keys that are made of integers and slices."""
    return trace.derived(_find)


def region_text(region: Region) -> str:
    def axis(indices: range) -> str:
        if len(indices) == 1:
            return str(indices[0])
        stop = indices.stop if indices.stop >= 0 else ""
        return f"{indices.start}:{stop}" + ("" if indices.step == 1 else f":{indices.step}")

    return f"[{', '.join(map(axis, region))}]"


def _find(trace: Trace) -> dict[int, Region]:
    log, found = read_calls(trace), {}
    for call in log.calls:
        if call.target.form is Form.SETITEM and isinstance(target := call.args[0], Ref):
            if (layout := log.objects[target.id].layout) is None:
                continue
            try:
                found[call.id] = _region(log, layout.shape, call.args[1])
            except (TypeError, ValueError, IndexError):  # another kind of key: all of `a` has a row
                continue
    return found


def _region(log: CallLog, shape: tuple[int, ...], key: Value) -> Region:
    parts = [part for part in (key if type(key) is tuple else (key,)) if part is not None]
    at = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    rest = parts[at + 1 :]
    parts[at:] = [slice(None)] * (len(shape) - at - len(rest)) + rest
    region = []
    for size, part in zip(shape, parts, strict=True):
        if type(part) is slice:
            bounds = (part.start, part.stop, part.step)
            region.append(range(size)[slice(*(_number(log, each) for each in bounds))])
        else:
            index = range(size)[_number(log, part)]
            region.append(range(index, index + 1))
    return tuple(region)


def _number(log: CallLog, value: Value) -> Any:
    if isinstance(value, Ref) and (known := log.objects[value.id]).layout and known.scalar:
        value = Scalar(known.layout.dtype, known.scalar)
    if isinstance(value, Scalar):
        value = np.frombuffer(value.data, value.dtype)[0].item()
    if isinstance(value, bool):
        raise TypeError("a mask")
    return value
