"""What calls do besides returning a result: write to arguments, touch files, read the clock."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.memory import is_array, is_device_array, place_of
from gpudebug.capture.calls.names import package_of
from gpudebug.capture.calls.randomness import GENERATORS
from gpudebug.store.calls import READS_A_FILE, WRITES_A_FILE, Form, Target

RAW_POINTER = "a raw pointer"
# The writes that can be foretold, so that a tensor is measured and kept before it is overwritten.
# No replay relies on these lists: `Watch` and replay/survey.py learn what a call really wrote.
WRITING_METHODS = frozenset(
    {"sort", "partition", "fill", "put", "resize", "itemset", "setfield", "setflags", "set"}
    | {"scatter_add", "scatter_max", "scatter_min", "harden_mask", "soften_mask", "shrink_mask"}
    | {"unshare_mask", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
)
# These change their first argument.
WRITING_FUNCTIONS = frozenset(
    {"copyto", "put", "putmask", "place", "put_along_axis", "fill_diagonal", "shuffle", "at"}
    | {"scatter_add", "scatter_max", "scatter_min", "set_fill_value", "harden_mask", "soften_mask"}
    | {"mask_rows", "mask_cols", "mask_rowcols", "assign_fields_by_name"}
)
WRITING_OPERATORS = frozenset(
    {"setitem", "setattr", "next", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod"}
    | {"ipow", "imatmul", "iand", "ior", "ixor", "ilshift", "irshift"}
)
_FILE_READERS = frozenset(
    {"load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "open_memmap", "load_npz"}
    | {"recfromcsv", "recfromtxt", "DataSource", "read_array", "fromtextfile"}
)
FILE_WRITERS = frozenset(
    {"save", "savez", "savez_compressed", "savetxt", "save_npz", "tofile", "dump", "write_array"}
    | {"flush", "savemat", "mmwrite", "hb_write", "write", "debug_dot_print"}
)
_FILE_MODULES = ("scipy.io", "scipy.datasets")
_CLOCK_WORDS = ("now", "today")
_MAY_READ_CLOCK = ("datetime64", "get_elapsed_time", "memGetInfo")
_PLAIN_CUPY_MODULES = ("cupy", "cupy.fft", "cupy.linalg")
_SPECIAL_CASES = ("ids", "RawModule")
_KERNEL_TYPES = ("RawKernel", "ElementwiseKernel", "ReductionKernel")
_LOWEST_DEVICE_ADDRESS = 1 << 32


def short_name(target: Target) -> str:
    return target.name.rpartition(".")[2]


def package(target: Target, receiver: Any) -> str:
    if target.form is Form.FUNCTION:
        return target.module.partition(".")[0]
    return package_of(receiver if isinstance(receiver, type) else type(receiver))


def is_special(target: Target, receiver: Any) -> bool:
    """Whether such a call may have an effect that this module describes, or use random state."""
    name = short_name(target)
    listed = name in _FILE_READERS or name in FILE_WRITERS
    is_random = target.module in ("numpy.random", "numpy.matlib")
    is_plain_cupy = is_device_array(receiver) or target.module in _PLAIN_CUPY_MODULES
    is_plain = is_plain_cupy or package(target, receiver) == "numpy"
    return listed or is_random or name in _MAY_READ_CLOCK or name in _SPECIAL_CASES or not is_plain


def skip_reason(target: Target, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    name = short_name(target)
    if name in FILE_WRITERS:
        return WRITES_A_FILE
    if name in _FILE_READERS or target.module.startswith(_FILE_MODULES):
        return READS_A_FILE
    if name == "RawModule" and kwargs.get("path"):
        return READS_A_FILE
    if name == "ids":  # a masked array's addresses
        return RAW_POINTER
    if name == "datetime64":
        is_now = any(isinstance(value, str) and value.lower() in _CLOCK_WORDS for value in args)
        return "reads the clock" if is_now else ""
    if name in _MAY_READ_CLOCK:
        return "measures the device"
    return RAW_POINTER if addresses(target, args, kwargs) else ""


def addresses(target: Target, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    """The integers among the arguments of a kernel or a CUDA call that are pointers."""
    receiver = args[0] if args else None
    if not is_kernel(receiver) and not target.module.startswith(("cupy.cuda", "cupy_backends")):
        return []
    numbers = [int(v) for v in leaves([args, kwargs]) if type(v) in (int, np.uint64, np.int64)]
    return [n for n in numbers if _LOWEST_DEVICE_ADDRESS <= n < 1 << 57 and _is_address(n)]


def arrays_at(address: int) -> list[Any]:
    buffers = ((a, place_of(a).buffer) for a in _taps.all_tracked() if is_device_array(a))
    return [array for array, (low, high) in buffers if low <= address < high]


def _is_address(number: int) -> bool:
    """Whether the number points into a traced array, or into any mapped memory."""
    if arrays_at(number):
        return True
    ranges = (
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines()
    )
    return any(int(low, 16) <= number < int(high, 16) for low, high in ranges)


def further_writes(target: Target, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The writes that depend on the call's arguments. The taps already know the others."""
    receiver = args[0] if args and target.form is Form.METHOD else None
    if is_kernel(receiver) and target.name == "__call__":
        outputs = [args[1 + getattr(receiver, "nin", 0) :], kwargs]
        return [value for value in leaves(outputs) if is_device_array(value)]
    return [
        *(value for value in leaves(kwargs.get("output")) if is_array(value)),
        *(value for value in (*args, *kwargs.values()) if isinstance(value, GENERATORS)),
    ]


def is_kernel(value: Any) -> bool:
    return type(value).__name__ in _KERNEL_TYPES and package_of(type(value)) == "cupy"


def is_raw(kernel: Any) -> bool:
    """Whether a custom kernel indexes its arrays itself, and so can go astray."""
    if not hasattr(kernel, "in_params"):
        return True
    return any(parameter.raw for parameter in (*kernel.in_params, *kernel.out_params))


def leaves(value: Any, depth: int = 4, whole: bool = False) -> Iterator[Any]:
    """The items inside a container, or the value itself if it is not a container.

    `whole`: a traced object that is also a container, such as a SciPy result, counts as an item.
    """
    if isinstance(value, tuple | list | dict) and depth and not (whole and _taps.find(value)):
        for item in list(value.values() if isinstance(value, dict) else value):
            yield from leaves(item, depth - 1, whole)
    else:
        yield value
