"""CUDA's sticky errors: those after which every CUDA call of the process fails.

A kernel's fault is reported by whichever call comes next, under that call's own type of exception.
The same bad access can also get another code on another run, so all of these are one failure.
"""

from typing import NamedTuple

OUT_OF_MEMORY = 2  # the one error that gpudebug tells apart though it is not sticky


class Sticky(NamedTuple):
    """One error. The runtime and the driver give it the same code and the same text."""

    code: int
    name: str
    text: str
    deed: str  # completes "The kernel ..."

    def __str__(self) -> str:
        return f"error {self.code} ({self.name})"


STICKY = {
    error.code: error
    for error in map(
        Sticky._make,
        [
            (214, "cudaErrorECCUncorrectable", "uncorrectable ECC error", "met damaged memory"),
            (220, "cudaErrorNvlinkUncorrectable", "uncorrectable NVLink", "met an NVLink error"),
            (700, "cudaErrorIllegalAddress", "illegal memory access", "made an illegal access"),
            (702, "cudaErrorLaunchTimeout", "launch timed out", "ran past the GPU's time limit"),
            (710, "cudaErrorAssert", "device-side assert", "failed an assertion"),
            (714, "cudaErrorHardwareStackError", "hardware stack error", "damaged its stack"),
            (715, "cudaErrorIllegalInstruction", "illegal instruction", "ran a bad instruction"),
            (716, "cudaErrorMisalignedAddress", "misaligned address", "made a misaligned access"),
            (717, "cudaErrorInvalidAddressSpace", "shared address space", "made an illegal access"),
            (718, "cudaErrorInvalidPc", "invalid program counter", "jumped to a bad address"),
            (719, "cudaErrorLaunchFailure", "unspecified launch failure", "crashed"),
        ],
    )
}


def sticky_raised(error: BaseException | None) -> Sticky | None:
    """The sticky error that this exception of CuPy's or PyTorch's stands for, if any."""
    if type(error).__name__ not in ("CUDARuntimeError", "CUDADriverError", "AcceleratorError"):
        return None
    return STICKY.get(getattr(error, "status", getattr(error, "error_code", 0)))


def sticky_in(message: str) -> Sticky | None:
    """The sticky error that an exception's message tells of, if any."""
    if "cuda" not in message.lower():
        return None
    return next((e for e in STICKY.values() if e.name in message or e.text in message), None)
