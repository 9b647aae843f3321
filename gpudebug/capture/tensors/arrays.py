"""Turns the CuPy and NumPy calls that the tracer sees into calls for the tensor log."""

import cmath
from contextlib import suppress
from typing import Any

import numpy as np

from gpudebug.analysis.tensors.nonfinite.calls import MeasuredCall, Role, Tensor, Values
from gpudebug.analysis.tensors.nonfinite.operations import role_of
from gpudebug.analysis.tensors.statistics import is_numeric
from gpudebug.capture.calls.borrowed import Unreadable, is_borrowed_on_device
from gpudebug.capture.calls.observer import ObservedCall, Operand
from gpudebug.capture.tensors.borrowed_values import values_of
from gpudebug.capture.tensors.kernels import DeviceArray
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.capture.tensors.user_frames import line_spells_nonfinite
from gpudebug.libraries.cupy.driver import CupyDriver
from gpudebug.store.calls import Form

MAX_ITEMS_SCANNED = 1000  # in the lists among a call's arguments
_OVERWRITING = ("fill", "copyto", "set")  # their first array is only a destination
_KERNEL_ROLES = {
    "RawKernel": Role.KERNEL,
    "_JitRawKernel": Role.KERNEL,
    "ElementwiseKernel": Role.ELEMENTWISE,
    "ufunc": Role.ELEMENTWISE,
}


class ArrayObserver:
    """The tracer's `Observer`: passes each call's inputs and outputs to the `TensorLog`."""

    def __init__(self, log: TensorLog) -> None:
        self._log = log

    def before(self, observed: ObservedCall) -> None:
        # A call that gets no rows and does not change its inputs matters only if its result is not
        # finite, so it is measured only in that case.
        if not (self._log.skimming and _can_wait(observed)):
            self._begin(observed)

    def after(self, observed: ObservedCall) -> None:
        if observed.state is None:
            if all(_is_finite_on_host(operand.array) for operand in observed.outputs):
                self._log.skip((observed.site, observed.target.name))
                return
            self._begin(observed)
        self._end(observed)

    def _begin(self, observed: ObservedCall) -> None:
        target, site = observed.target, observed.site
        op, role = _identify(observed)
        region = _region(observed)
        call = MeasuredCall(observed.call_id, op, role, site.filename, site.lineno, [])
        for operand in _read_operands(observed, role, region is not None):
            if tensor := self._tensor(operand, operand.array, operand.written or operand.reusable):
                call.inputs.append(tensor)
            else:
                call.foreign = True
        if role is Role.LOAD and call.inputs:
            call.role = Role.ELEMENTWISE if len(call.inputs) == 1 else Role.COMPUTE
        elif target.form is Form.SETITEM and region is None:
            call.role = Role.COMPUTE
        _scan_arguments(observed, call)
        if role is Role.LOAD or not all(map(cmath.isfinite, call.constants)):
            call.spelled = line_spells_nonfinite(site.lineno)
        observed.state = call, region
        self._log.before(call, (site, target.name), indexing=target.form is Form.GETITEM)

    def _end(self, observed: ObservedCall) -> None:
        (call, region), observed.state = observed.state, None
        if call.op == "launch":  # a CUDA graph, which may write to anything
            self._log.meter.forget()
        changed = {each.storage for each in observed.inputs if each.written or each.reusable} - {-1}
        # `out=` is both a result and a written input.
        for operand in {id(each.array): each for each in observed.outputs}.values():
            array = operand.array if region is None else operand.array[region]
            if tensor := self._tensor(operand, array, operand.storage in changed):
                if region is not None:
                    tensor.version = None
                call.outputs.append(tensor)
        self._log.after(call)

    def _tensor(self, operand: Operand, array: Any, written: bool) -> Tensor | None:
        dtype = array.dtype
        if not is_numeric(dtype):
            return None
        version = (operand.object_id, operand.version) if operand.object_id >= 0 else None
        unfollowed = ("item", *operand.home) if operand.home else object()
        if isinstance(array, np.generic):
            buffer = version or unfollowed
            return Tensor(dtype, (), "host", buffer, version, values_of(np.asarray(array)))
        device = "host" if isinstance(array, np.ndarray) else f"cuda:{array.data.device_id}"
        try:
            values, note = self._values(array)
        except Unreadable as error:
            values, note = None, self._log.meter.unreadable(error)
        whole = array.base is None or array.nbytes >= getattr(array.base, "nbytes", 0)
        buffer = operand.storage if operand.storage >= 0 else unfollowed
        return Tensor(dtype, array.shape, device, buffer, version, values, whole, written, note)

    def _values(self, array: Any) -> tuple[Values | None, str]:
        if isinstance(array, np.ndarray):
            if hasattr(array, "mask"):
                return None, "not measured: a masked array"
            return values_of(array), ""
        located = DeviceArray(array.data.ptr, array.dtype, array.shape, array.strides)
        borrowed = is_borrowed_on_device(array)
        return self._log.meter.on_device(CupyDriver, array.data.device_id, located, borrowed)


def _can_wait(observed: ObservedCall) -> bool:
    return not (
        observed.on_device
        or role_of(observed.target.name) is Role.ALLOCATE
        or any(operand.written or operand.reusable for operand in observed.inputs)
    )


def _is_finite_on_host(array: Any) -> bool:
    if not isinstance(array, np.ndarray | np.generic):
        return False
    if array.dtype.kind in "biu" or not is_numeric(array.dtype):
        return True
    try:
        found = values_of(np.asarray(array)).statistics()
    except Unreadable:
        return False
    return found.first_nan == found.first_inf == -1


def _identify(observed: ObservedCall) -> tuple[str, Role]:
    name, function = observed.target.name, observed.function
    if name == "__call__":
        function = observed.args[0]
        names = (getattr(function, attribute, None) for attribute in ("name", "__name__"))
        name = next((each for each in names if each and isinstance(each, str)), name)
    if isinstance(function, type) and issubclass(function, np.generic):
        return name, Role.LOAD
    if "." in name:  # `add.reduce`
        return name, Role.COMPUTE
    role = _KERNEL_ROLES.get(type(function).__name__)
    return name, role if role and not getattr(function, "signature", None) else role_of(name)


def _region(observed: ObservedCall) -> tuple[Any, ...] | None:
    """For `a[key] = ...`, the index that gives a view of just what is written, if there is one."""
    if observed.target.form is not Form.SETITEM or not hasattr(observed.args[0], "strides"):
        return None
    key = observed.args[1] if isinstance(observed.args[1], tuple) else (observed.args[1],)
    for part in key:
        basic = part is None or part is ... or isinstance(part, int | np.integer | slice)
        if not basic or isinstance(part, bool):
            return None
    return key if any(part is ... for part in key) else (*key, ...)


def _read_operands(observed: ObservedCall, role: Role, has_region: bool) -> list[Operand]:
    """The inputs whose values the call reads, unlike a destination or a model for a shape."""
    inputs, target = list(observed.inputs), observed.target
    if has_region:
        value = observed.args[2]
        return [each for each in inputs[1:] if each.array is value or each.storage >= 0]
    if target.name.endswith("_like"):
        return inputs[1:]
    written = [slot for slot, operand in enumerate(inputs) if operand.written]
    if not written or "where" in observed.kwargs:
        return inputs
    if target.name in _OVERWRITING:
        del inputs[written[0]]
    elif "out" in observed.kwargs or (role is Role.ELEMENTWISE and observed.function is not None):
        del inputs[written[-1]]
    return inputs


def _scan_arguments(observed: ObservedCall, call: MeasuredCall) -> None:
    """Finds the Python numbers, and whether there is data that is not among the inputs."""
    arrays = {id(operand.array) for operand in observed.inputs}
    indexing = observed.target.form in (Form.GETITEM, Form.SETITEM)
    indexing = indexing and id(observed.args[0]) in arrays  # not `np.r_[...]`
    items = observed.args[2:] if indexing else [*observed.args, *observed.kwargs.values()]
    constants: list[complex] = []
    given = list(items)
    for item in items:
        if id(item) in arrays:
            continue
        if isinstance(item, float | complex) or (type(item) is int and item == 0):
            constants.append(item)
        elif isinstance(item, list | tuple) and len(items) + len(item) <= MAX_ITEMS_SCANNED:
            items += item
        elif isinstance(item, list | tuple) or (
            hasattr(type(item), "__array__") and not isinstance(item, np.generic)
        ):
            call.foreign = True
    call.constants = constants
    if call.role is Role.ELEMENTWISE and len(items) > len(given) and not call.foreign:
        with suppress(ValueError, OverflowError):  # the call itself will say what is wrong
            call.constant_arrays = [np.array(item, complex) for item in given if _is_numbers(item)]


def _is_numbers(item: Any) -> bool:
    if type(item) in (list, tuple):
        return all(map(_is_numbers, item))
    return type(item) in (bool, int, float, complex)
