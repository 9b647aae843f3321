"""The few CUDA calls that measuring needs, made through the library that the user has."""

from contextlib import AbstractContextManager
from typing import Protocol

from gpudebug.capture.tensors.kernels import Launch

DISABLE_TIMING = 2
_STICKY = (214, 220, 700, 702, 710, 714, 715, 716, 717, 718, 719)
CAPTURE_IMPLICIT = 906  # the default stream, while a stream that it waits for is capturing


def is_sticky(error: BaseException) -> bool:
    """Whether this error of CuPy's or PyTorch's has left the CUDA context unusable."""
    if type(error).__name__ not in ("CUDARuntimeError", "CUDADriverError", "AcceleratorError"):
        return False
    return getattr(error, "status", getattr(error, "error_code", None)) in _STICKY


class Driver(Protocol):
    """CUDA calls on one device. Handles and addresses are integers, and no pool is used."""

    def selected(self) -> AbstractContextManager[object]:
        """Makes the device current. Every other method needs that."""

    def current_stream(self) -> int: ...
    def is_capturing(self, stream: int) -> bool: ...
    def is_mapped(self, address: int) -> bool:
        """Whether CUDA knows of memory at this address."""

    def allocate(self, nbytes: int, pinned: bool) -> int: ...
    def free(self, address: int, pinned: bool) -> None: ...
    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None: ...
    def zero(self, address: int, nbytes: int, stream: int) -> None: ...
    def launch(self, launch: Launch) -> None:
        """Launches a kernel on the current stream."""

    def synchronize_stream(self, stream: int) -> None: ...
    def create_event(self) -> int: ...
    def record_event(self, event: int, stream: int) -> None: ...
    def wait_event(self, stream: int, event: int) -> None: ...
    def synchronize_event(self, event: int) -> None: ...
    def destroy_event(self, event: int) -> None: ...
