"""What went into a call besides its arrays. It is looked for once the call has given NaN or inf."""

from typing import Any

import numpy as np

from gpudebug.analysis.tensors.nonfinite.calls import Buffer, HostValues, Role, Tensor
from gpudebug.capture.tensors import containers
from gpudebug.capture.tensors.arrays import MAX_TENSORS, ArrayReader, is_nonfinite_number
from gpudebug.capture.tensors.codes import Sight
from gpudebug.capture.tensors.pending import Pending
from gpudebug.store.calls import Form


def read_inside_objects(reader: ArrayReader, pending: Pending, result: Any) -> None:
    """Adds to the call the arrays and the numbers in the objects that it was given."""
    call = pending.call
    objects = [item for item in pending.objects if item is not result]
    if pending.aggregated and objects:
        objects = containers.selected_by(objects[0], pending.aggregated) or objects
    contents = [[x for _, x in reader.inside(item, 4, private=True)] for item in objects]
    inner = [x for found in contents for x in found]
    # A table may be built from an object that cannot be read, and that had the NaN already.
    call.foreign |= call.is_entered and bool(call.outputs[0].labels) and not all(contents)
    if call.escapes and isinstance(result, dict):  # such as an estimator's settings
        call.constants = [*call.constants, *filter(is_nonfinite_number, inner)]
    arrays = [x for x in inner if reader.sight(type(x)) is Sight.ARRAY][:MAX_TENSORS]
    # A single NaN is a setting, such as the value to give out of bounds.
    tensors = (t for x in arrays for t in reader.tensors(x) if t.device == "host" and t.size > 1)
    call.has_windows = any(map(containers.is_window, pending.objects))
    stored = _stored_by_the_call(reader, pending, result)
    call.hidden = [tensor for tensor in tensors if tensor.buffer not in stored]
    row = containers.picked_row(pending.objects[0], result) if pending.objects else None
    if row is not None:  # the blocks that are finite in that row explain nothing
        call.hidden = [t for t in call.hidden if not _is_finite_in(t, row)]


def _is_finite_in(block: Tensor, row: int) -> bool:
    return isinstance(block.values, HostValues) and bool(np.isfinite(block.values.array[row]).all())


def _stored_by_the_call(reader: ArrayReader, pending: Pending, result: Any) -> set[Buffer]:
    """A property may have cached its result, and an object may have copied what it was given."""
    call = pending.call
    is_cached = pending.place.target.form is Form.GETATTR and reader.is_new(result)
    is_given = any(t.is_nonfinite for t in call.inputs) or any(
        map(is_nonfinite_number, call.constants)
    )
    is_copied = result is None and is_given
    return {t.buffer for t in call.outputs if (is_cached or is_copied) and not t.buffer.taints}


def settle_role_without_inputs(pending: Pending) -> None:
    """Decides whether a call that was given no array has loaded its values, or computed them."""
    call = pending.call
    if call.inputs or pending.place.target.form is Form.SETITEM:
        return
    is_property = pending.place.target.form is Form.GETATTR and call.hidden
    is_new_table = call.outputs[0].labels and not any(t.labels for t in call.hidden)
    # Picking an item makes nothing, and nor does making a table out of lists.
    if (call.indexing and not is_property) or is_new_table:
        call.role = Role.LOAD
    if call.role is Role.LOAD and call.has_warned:
        call.role = Role.COMPUTE  # so it did arithmetic, on data that could not be seen
    is_of_text = pending.texts and not call.indexing  # `names.map(codes)`
    if is_of_text and not any(containers.blank_rows([x]).any() for x in pending.texts):
        call.role, call.foreign = Role.COMPUTE, False
