"""The CUDA calls that measuring a PyTorch tensor needs."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpudebug.capture.tensors import kernels
from gpudebug.capture.tensors.driver import CAPTURE_IMPLICIT, DISABLE_TIMING
from gpudebug.capture.tensors.kernels import Launch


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
        return result[0] == CAPTURE_IMPLICIT or bool(_checked(result))

    def is_mapped(self, address: int) -> bool:
        attribute = self._api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        return not self._api.cuPointerGetAttribute(attribute, address)[0]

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
        return int(_checked(self._api.cuEventCreate(DISABLE_TIMING)))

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
    names = (kernels.MEASURE, kernels.GATHER, kernels.KEEP)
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
