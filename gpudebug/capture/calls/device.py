"""The tracer's dealings with CUDA: reading arrays safely, and describing CuPy's objects."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpudebug.capture.calls.borrowed import Unreadable, check_mapped, is_borrowed_on_device
from gpudebug.capture.calls.memory import CHUNK_BYTES, Extent, place_of
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.cuda_errors import sticky_raised
from gpudebug.libraries.cupy.driver import CupyDriver
from gpudebug.store.calls import Made, Named
from gpudebug.store.tables.endings import CUDA_FAULTS

_DEVICE_TO_HOST = 2


class Launch(NamedTuple):
    """A custom kernel's launch on a device that was idle and sound, as in CUDA_FAULTS."""

    kernel: str
    call_id: int
    filename: str
    lineno: int


class Cuda:
    """Reads device arrays, and tracks graph captures and CUDA errors, which can forbid that.

    It reads with plain copies to pageable memory, so it launches no kernel and takes nothing from
    the user's pools.
    """

    def __init__(self, session: SessionWriter) -> None:
        self._session = session
        self.broken = False
        self.capture_call: int | None = None  # the traced `begin_capture` that is in force
        self.after_capture: list[Callable[[], object]] = []
        self.devices: set[int] = set()

    def note_error(self, error: BaseException | None, cause: Launch | None = None) -> None:
        if not self.broken and (sticky := sticky_raised(error)):
            self.broken = self._session.cuda_has_failed = True
            known = cause._asdict() if cause else {}
            self._session.append(CUDA_FAULTS, code=sticky.code, message=str(error), **known)

    def wait(self, cause: Launch | None = None) -> bool:
        """Waits for the current device if that is allowed, and returns whether all went well.

        A fault is only noted. It is sticky, so the user's next CUDA call meets it too.
        """
        if not self.can_read(cause):
            return False
        try:
            sys.modules["cupy"].cuda.runtime.deviceSynchronize()
        except RuntimeError as error:
            self.note_error(error, cause)
            return False
        return True

    def can_read(self, cause: Launch | None = None) -> bool:
        if self.broken or self.capture_call is not None:
            return False
        try:
            return not sys.modules["cupy"].cuda.get_current_stream().is_capturing()
        # The default stream also fails while another stream is capturing.
        except RuntimeError as error:
            self.note_error(error, cause)
            return False

    def read(self, array: Any, extent: Extent) -> Iterator[memoryview]:
        """Waits for the whole device first, since any stream may be writing there."""
        if not extent.nbytes:
            return
        if not self.can_read():
            raise Unreadable("after a CUDA error" if self.broken else "during stream capture")
        cuda, device = sys.modules["cupy"].cuda, array.data.device_id
        chunk = np.empty(min(extent.nbytes, CHUNK_BYTES), np.uint8)
        try:
            with _selected(cuda.runtime, device):
                cuda.runtime.deviceSynchronize()
                if is_borrowed_on_device(array):
                    check_mapped(*extent, CupyDriver(device).is_mapped)
            for start in range(extent.low, extent.high, len(chunk)):
                size = min(len(chunk), extent.high - start)
                with _selected(cuda.runtime, device):
                    cuda.runtime.memcpy(chunk.ctypes.data, start, size, _DEVICE_TO_HOST)
                yield chunk[:size].data
        except cuda.runtime.CUDARuntimeError as error:
            self.note_error(error)
            raise Unreadable("after a CUDA error") from None

    def to_host(self, array: Any) -> NDArray[Any]:
        is_borrowed_on_device(array)  # refuses an oversized view before room is made for it
        place = place_of(array)
        data, filled = np.empty(place.span.nbytes, np.uint8), 0
        for chunk in self.read(array, place.span):
            data[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        strides = array.strides if array.size else None
        return np.ndarray(array.shape, array.dtype, data, place.first - place.span.low, strides)

    def names(self) -> dict[str, str]:
        if self.broken or not self.devices:
            return {}
        properties = sys.modules["cupy"].cuda.runtime.getDeviceProperties
        return {
            f"cuda:{device}": properties(device)["name"].decode() for device in sorted(self.devices)
        }


@contextmanager
def _selected(runtime: Any, device: int) -> Iterator[None]:
    previous = runtime.getDevice()
    if previous == device:
        yield
        return
    runtime.setDevice(device)
    try:
        yield
    finally:
        runtime.setDevice(previous)


def recipe(thing: Any) -> Made | Named | None:
    """How to make a stream, event, device or kernel like this one."""
    cupy = sys.modules["cupy"]
    cuda = cupy.cuda
    if isinstance(thing, cuda.Stream | cuda.ExternalStream):
        if thing.ptr in (cuda.Stream.null.ptr, cuda.Stream.ptds.ptr):
            return Named("cupy.cuda", "Stream.ptds" if thing.ptr else "Stream.null")
        return _made(
            "cupy.cuda", "Stream", non_blocking=bool(getattr(thing, "is_non_blocking", False))
        )
    if isinstance(thing, cuda.Event):
        return _made("cupy.cuda", "Event")
    if isinstance(thing, cuda.Device):
        return _made("cupy.cuda", "Device", thing.id)
    if isinstance(thing, cupy.RawKernel | cupy.RawModule):
        return _raw_recipe(thing, isinstance(thing, cupy.RawModule))
    if isinstance(thing, cupy.ElementwiseKernel):
        return _made(
            *("cupy", "ElementwiseKernel", *_parameters(thing), thing.operation, thing.name),
            **_chosen(thing, "preamble", "no_return", "return_tuple"),
            **({} if thing.reduce_dims else {"reduce_dims": False}),
            **thing.kwargs,
        )
    if isinstance(thing, cupy.ReductionKernel):
        expressions = thing.map_expr, thing.reduce_expr, thing.post_map_expr
        return _made(
            *("cupy", "ReductionKernel", *_parameters(thing), *expressions),
            *(thing.identity or None, thing.name),
            **_chosen(thing, "reduce_type", "preamble", "options"),
            **({} if thing.reduce_dims else {"reduce_dims": False}),
        )
    return None


def _raw_recipe(thing: Any, is_module: bool) -> Made | None:
    if thing.code is None:  # loaded from a file
        return None
    options = _chosen(thing, "options", "enable_cooperative_groups")
    if thing.backend != "nvrtc":
        options["backend"] = thing.backend
    if is_module:
        return _made(
            "cupy", "RawModule", code=thing.code, **options, **_chosen(thing, "name_expressions")
        )
    state = thing.__getstate__()
    options |= {name: True for name in ("translate_cucomplex", "jitify") if state[name]}
    if not state["name_expressions"]:
        return _made("cupy", "RawKernel", thing.code, thing.name, **options)
    module = _made(
        "cupy", "RawModule", code=thing.code, name_expressions=state["name_expressions"], **options
    )
    return _made("cupy", "RawModule.get_function", module, thing.name)


def _made(module: str, name: str, /, *args: Any, **kwargs: Any) -> Made:
    return Made(Named(module, name), args, tuple(kwargs.items()))


def _chosen(thing: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(thing, name) for name in names if getattr(thing, name)}


def _parameters(kernel: Any) -> list[str]:
    def declaration(parameter: Any) -> str:
        kind = parameter.ctype if parameter.dtype is None else np.dtype(parameter.dtype).name
        return f"{'raw ' if parameter.raw else ''}{kind} {parameter.name}"

    return [", ".join(map(declaration, group)) for group in (kernel.in_params, kernel.out_params)]
