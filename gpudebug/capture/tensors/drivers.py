"""The few CUDA calls that measuring needs, made through the library that the user has."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np

from gpudebug.capture.tensors import kernels
from gpudebug.capture.tensors.kernels import Launch

_DISABLE_TIMING = 2
_INFER_DIRECTION = 4
_OUT_OF_MEMORY = 2
_STICKY = (214, 220, 700, 702, 710, 714, 715, 716, 717, 718, 719)
_CAPTURE_IMPLICIT = 906  # the default stream, while a stream that it waits for is capturing


def is_sticky(error: BaseException) -> bool:
    """Whether this error of CuPy's or PyTorch's has left the CUDA context unusable."""
    if type(error).__name__ not in ("CUDARuntimeError", "CUDADriverError", "AcceleratorError"):
        return False
    return getattr(error, "status", getattr(error, "error_code", None)) in _STICKY


class Driver(Protocol):
    """One device. Handles and addresses are integers, and memory comes from no pool."""

    def selected(self) -> AbstractContextManager[object]:
        """Makes the device current. Every other method needs that."""

    def current_stream(self) -> int: ...
    def is_capturing(self, stream: int) -> bool: ...
    def allocate(self, nbytes: int, pinned: bool) -> int: ...
    def free(self, address: int, pinned: bool) -> None: ...
    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None: ...
    def zero(self, address: int, nbytes: int, stream: int) -> None: ...
    def launch(self, launch: Launch) -> None:
        """On the current stream."""

    def synchronize_stream(self, stream: int) -> None: ...
    def create_event(self) -> int: ...
    def record_event(self, event: int, stream: int) -> None: ...
    def wait_event(self, stream: int, event: int) -> None: ...
    def synchronize_event(self, event: int) -> None: ...
    def destroy_event(self, event: int) -> None: ...


class CupyDriver:
    def __init__(self, device: int) -> None:
        self._cupy = sys.modules["cupy"]
        self._device = device
        self._runtime = runtime = self._cupy.cuda.runtime
        self.synchronize_stream = runtime.streamSynchronize
        self.record_event = runtime.eventRecord
        self.synchronize_event = runtime.eventSynchronize
        self.destroy_event = runtime.eventDestroy

    def selected(self) -> AbstractContextManager[object]:
        return nullcontext() if self._runtime.getDevice() == self._device else self._switched()

    @contextmanager
    def _switched(self) -> Iterator[None]:
        # Not `with Device`, which goes back to the device of the enclosing `with`, or to 0.
        previous = self._runtime.getDevice()
        self._runtime.setDevice(self._device)
        try:
            yield
        finally:
            self._runtime.setDevice(previous)

    def current_stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream().ptr)

    def is_capturing(self, stream: int) -> bool:
        try:
            return bool(self._runtime.streamIsCapturing(stream))
        except self._runtime.CUDARuntimeError as error:
            if error.status == _CAPTURE_IMPLICIT:
                return True
            raise

    def allocate(self, nbytes: int, pinned: bool) -> int:
        try:
            runtime = self._runtime
            return int(runtime.hostAlloc(nbytes, 0) if pinned else runtime.malloc(nbytes))
        except self._runtime.CUDARuntimeError as error:
            raise (MemoryError if error.status == _OUT_OF_MEMORY else error) from None

    def free(self, address: int, pinned: bool) -> None:
        (self._runtime.freeHost if pinned else self._runtime.free)(address)

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        self._runtime.memcpyAsync(to, source, nbytes, _INFER_DIRECTION, stream)

    def zero(self, address: int, nbytes: int, stream: int) -> None:
        self._runtime.memsetAsync(address, 0, nbytes, stream)

    def launch(self, launch: Launch) -> None:
        job = np.frombuffer(launch.job, f"V{len(launch.job)}")
        _cupy_kernel(launch.name, launch.dtype)((launch.blocks,), (kernels.THREADS,), (job,))

    def create_event(self) -> int:
        return int(self._runtime.eventCreateWithFlags(_DISABLE_TIMING))

    def wait_event(self, stream: int, event: int) -> None:
        self._runtime.streamWaitEvent(stream, event, 0)


@functools.cache
def _cupy_kernel(name: str, dtype: np.dtype[Any]) -> Any:
    return sys.modules["cupy"].RawKernel(kernels.source(dtype), name)


class TorchDriver:
    """PyTorch cannot launch a kernel of ours, so this uses the bindings that it installs."""

    def __init__(self, device: int) -> None:
        from cuda.bindings import driver

        self._api = driver
        self._device = device
        self._context = _primary_context(device)

    @contextmanager
    def selected(self) -> Iterator[None]:
        # Relaxed, or a graph that another stream is capturing would be spoilt by our calls.
        relaxed = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _checked(self._api.cuCtxPushCurrent(self._context))
        mode = _checked(self._api.cuThreadExchangeStreamCaptureMode(relaxed))
        try:
            yield
        finally:
            self._api.cuThreadExchangeStreamCaptureMode(mode)
            self._api.cuCtxPopCurrent()

    def current_stream(self) -> int:
        return int(sys.modules["torch"].cuda.current_stream(self._device).cuda_stream)

    def is_capturing(self, stream: int) -> bool:
        result = self._api.cuStreamIsCapturing(stream)
        return result[0] == _CAPTURE_IMPLICIT or bool(_checked(result))

    def allocate(self, nbytes: int, pinned: bool) -> int:
        api = self._api
        return int(_checked(api.cuMemHostAlloc(nbytes, 0) if pinned else api.cuMemAlloc(nbytes)))

    def free(self, address: int, pinned: bool) -> None:
        _checked((self._api.cuMemFreeHost if pinned else self._api.cuMemFree)(address))

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        _checked(self._api.cuMemcpyAsync(to, source, nbytes, stream))

    def zero(self, address: int, nbytes: int, stream: int) -> None:
        _checked(self._api.cuMemsetD8Async(address, 0, nbytes, stream))

    def launch(self, launch: Launch) -> None:
        function = _driver_kernels(self._device, launch.dtype)[launch.name]
        arguments = (ctypes.c_char_p * 1)(launch.job)
        grid = (launch.blocks, 1, 1, kernels.THREADS, 1, 1)
        stream, address = self.current_stream(), ctypes.addressof(arguments)
        _checked(self._api.cuLaunchKernel(function, *grid, 0, stream, address, 0))

    def synchronize_stream(self, stream: int) -> None:
        _checked(self._api.cuStreamSynchronize(stream))

    def create_event(self) -> int:
        return int(_checked(self._api.cuEventCreate(_DISABLE_TIMING)))

    def record_event(self, event: int, stream: int) -> None:
        _checked(self._api.cuEventRecord(event, stream))

    def wait_event(self, stream: int, event: int) -> None:
        _checked(self._api.cuStreamWaitEvent(stream, event, 0))

    def synchronize_event(self, event: int) -> None:
        _checked(self._api.cuEventSynchronize(event))

    def destroy_event(self, event: int) -> None:
        _checked(self._api.cuEventDestroy(event))


def _checked(result: tuple[Any, ...]) -> Any:
    """The bindings return a status and then the call's outputs."""
    if result[0]:
        raise (MemoryError if "OUT_OF_MEMORY" in result[0].name else RuntimeError)(result[0].name)
    return result[-1]


@functools.cache
def _primary_context(device: int) -> Any:
    """It exists already, since the user has a tensor there."""
    from cuda.bindings import driver

    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))


@functools.cache
def _driver_kernels(device: int, dtype: np.dtype[Any]) -> dict[str, Any]:
    from cuda.bindings import driver

    binary = compile_kernels(dtype, *sys.modules["torch"].cuda.get_device_capability(device))
    module = _checked(driver.cuModuleLoadData(binary))
    names = (kernels.MEASURE, kernels.GATHER)
    return {name: _checked(driver.cuModuleGetFunction(module, name.encode())) for name in names}


def compile_kernels(dtype: np.dtype[Any], major: int, minor: int) -> bytes:
    from cuda.bindings import nvrtc

    text = kernels.source(dtype).encode()
    program = _checked(nvrtc.nvrtcCreateProgram(text, b"statistics.cu", 0, [], []))
    try:
        architecture = f"--gpu-architecture=sm_{major}{minor}".encode()
        if nvrtc.nvrtcCompileProgram(program, 1, [architecture])[0]:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(log.decode(errors="replace").rstrip("\0"))
        binary = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
