"""Tells CuPy's own work from custom and foreign kernels, and describes their launches."""

import math
from dataclasses import dataclass
from types import FrameType
from typing import Any

from gpudebug.capture.calls import effects
from gpudebug.capture.calls.memory import is_device_array
from gpudebug.capture.checks.calls import CheckedCall
from gpudebug.capture.tensors.places import Place
from gpudebug.heap.inert import attributes
from gpudebug.store.calls import Form
from gpudebug.store.filenames import is_user_file
from gpudebug.units import format_count

_OWN_PACKAGES = ("cupy", "cupyx", "cupy_backends", "gpudebug")
_ARRAY_PACKAGES = ("cupy", "cupyx", "numpy", "scipy")


@dataclass(frozen=True, slots=True)
class Writer:
    """A kernel, or a call of other code that may write where it likes."""

    name: str
    threads: int = 0  # if known
    shape: str = ""
    is_kernel: bool = True

    def __str__(self) -> str:
        return f"The kernel `{self.name}`" if self.is_kernel else f"`{self.name}`"

    @property
    def size(self) -> str:
        return f"{format_count(self.threads, 'thread')}{self.shape}"


def is_array_routine(place: Place) -> bool:
    """Whether it is an operator or a routine of an array library, which takes no raw address."""
    if place.target.form not in (Form.FUNCTION, Form.METHOD):
        return True
    module = place.scopes[0]
    is_low_level = module.startswith(("cupy.cuda", "cupyx.jit")) or place.target.name == "__call__"
    return module.partition(".")[0] in _ARRAY_PACKAGES and not is_low_level


def module_of_frame(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def is_cupys_own(frame: FrameType | None) -> bool:
    """Or ours. What `--into` names is not."""
    is_own = module_of_frame(frame).partition(".")[0] in _OWN_PACKAGES
    return frame is not None and is_own and not is_user_file(frame.f_code.co_filename)


def on_grid(name: str, grid: Any, block: Any) -> Writer:
    shapes = [each if isinstance(each, tuple | list) else [each] for each in (grid, block)]
    try:
        sizes = [[int(length) for length in shape] for shape in shapes]
    except (TypeError, ValueError):  # the launch will say what is wrong
        return Writer(name)
    grid, block = ("x".join(map(str, size)) for size in sizes)
    threads = math.prod(map(math.prod, sizes))
    return Writer(name, threads, f" (a grid of {grid}, with blocks of {block})")


def raw_launch(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Writer, Any]:
    """With the kernel's arguments."""
    given = dict(zip(("grid", "block", "args"), args, strict=False)) | kwargs
    return on_grid(name, given.get("grid"), given.get("block")), given.get("args")


def elementwise_launch(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Writer:
    pairs = zip((*kernel.in_params, *kernel.out_params), args, strict=False)
    shapes = [array.shape[::-1] for kind, array in pairs if not kind.raw and is_device_array(array)]
    axes = range(max(map(len, shapes), default=0))
    broadcast = math.prod(max(shape[axis] for shape in shapes if shape[axis:]) for axis in axes)
    size = kwargs.get("size")
    return Writer(kernel.name, int(size) if hasattr(size, "__index__") else broadcast)  # type: ignore[arg-type]


def writer_of(call: CheckedCall) -> Writer:
    """Numba's `kernel[grid, block]` is an object that knows all three."""
    callee = call.operands[0] if call.place.target.name == "__call__" else call.function
    known = attributes(callee)
    if "dispatcher" in known and "griddim" in known:
        function = attributes(known["dispatcher"]).get("py_func")
        name = getattr(function, "__name__", call.where.op)
        return on_grid(name, known["griddim"], known.get("blockdim"))
    if effects.is_kernel(callee):
        return Writer(callee.name)
    return Writer(call.place.wording().callee or call.expression, is_kernel=False)
