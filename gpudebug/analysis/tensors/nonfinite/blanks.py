"""Follows memory from `empty` until it is filled, so that its garbage is blamed on no call."""

from dataclasses import dataclass

from gpudebug.analysis.tensors.nonfinite.calls import (
    INF,
    NAN,
    MeasuredCall,
    Reading,
    Role,
    Tensor,
    fingerprint,
)
from gpudebug.analysis.tensors.nonfinite.origins import Origin
from gpudebug.store.tables.tensors import UNINITIALISED


@dataclass(slots=True)
class Blank:
    """A buffer from `empty` that is not yet known to be filled."""

    origin: Origin
    unwritten_bytes: int


def follow_blanks(call: MeasuredCall) -> None:
    garbage = {}
    for tensor in call.inputs:
        if tensor.buffer.blank:
            tensor.note, garbage[tensor.buffer] = UNINITIALISED, tensor
    for output in call.outputs:
        if not (blank := output.buffer.blank):
            continue
        before = garbage.get(output.buffer)
        if before is None or (call.role is Role.KERNEL and _filled(before, output)):
            blank.unwritten_bytes -= output.nbytes
        elif output.written and not output.is_nonfinite:
            blank.unwritten_bytes -= output.nbytes if output.whole else 0
        else:
            output.note = UNINITIALISED
        if blank.unwritten_bytes <= 0:
            output.buffer.blank = None
            if before is not None:  # its earlier contents are not a cause
                before.reading = Reading()


def _filled(before: Tensor, after: Tensor) -> bool:
    """Whether a kernel's argument can be taken as all written, rather than as partly garbage.

    A pool hands a rerun the block that holds the last run's result, so no change counts as written.
    """
    if not after.is_nonfinite or any(after.count(kind) > before.count(kind) for kind in (NAN, INF)):
        return True
    return fingerprint(before.reading.statistics) == fingerprint(after.reading.statistics)
