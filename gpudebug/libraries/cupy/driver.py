"""The CUDA calls that measuring a CuPy array needs."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from gpudebug.capture.tensors import kernels
from gpudebug.capture.tensors.driver import CAPTURE_IMPLICIT, DISABLE_TIMING
from gpudebug.capture.tensors.kernels import Launch
from gpudebug.cuda_errors import OUT_OF_MEMORY

_INFER_DIRECTION = 4
_UNREGISTERED = 0
_ONE_ARGUMENT = ctypes.c_char_p * 1


class CupyDriver:
    def __init__(self, device: int) -> None:
        self._cupy = sys.modules["cupy"]
        self._device = device
        self._runtime = runtime = self._cupy.cuda.runtime
        self._get_stream = self._cupy.cuda.get_current_stream
        self._launch = self._cupy.cuda.driver.launchKernel
        self.get_device = runtime.getDevice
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
        return int(self._get_stream().ptr)

    def is_capturing(self, stream: int) -> bool:
        try:
            return bool(self._runtime.streamIsCapturing(stream))
        except self._runtime.CUDARuntimeError as error:
            if error.status == CAPTURE_IMPLICIT:
                return True
            raise

    def is_mapped(self, address: int) -> bool:
        return bool(self._runtime.pointerGetAttributes(address).type != _UNREGISTERED)

    def allocate(self, nbytes: int, pinned: bool) -> int:
        try:
            runtime = self._runtime
            return int(runtime.hostAlloc(nbytes, 0) if pinned else runtime.malloc(nbytes))
        except self._runtime.CUDARuntimeError as error:
            raise (MemoryError if error.status == OUT_OF_MEMORY else error) from None

    def free(self, address: int, pinned: bool) -> None:
        (self._runtime.freeHost if pinned else self._runtime.free)(address)

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        self._runtime.memcpyAsync(to, source, nbytes, _INFER_DIRECTION, stream)

    def zero(self, address: int, nbytes: int, stream: int) -> None:
        self._runtime.memsetAsync(address, 0, nbytes, stream)

    def launch(self, launch: Launch) -> None:
        """Not by calling the RawKernel, which takes several times as long."""
        name, dtype, blocks, job = launch
        arguments = _ONE_ARGUMENT(job)
        function, stream = _function(name, dtype, self._device).ptr, self._get_stream().ptr
        address = ctypes.addressof(arguments)
        self._launch(function, blocks, 1, 1, kernels.THREADS, 1, 1, 0, stream, address, 0)

    def create_event(self) -> int:
        return int(self._runtime.eventCreateWithFlags(DISABLE_TIMING))

    def wait_event(self, stream: int, event: int) -> None:
        self._runtime.streamWaitEvent(stream, event, 0)


@functools.cache
def _function(name: str, dtype: np.dtype[Any], device: int) -> Any:
    """That device must be current."""
    return sys.modules["cupy"].RawKernel(kernels.source(dtype), name).kernel
