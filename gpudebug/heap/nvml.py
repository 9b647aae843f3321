"""The one place that talks to NVML. It creates no CUDA context, and any thread may call it.

A reading that the driver or the device does not offer is None.
"""

import functools
import itertools
import os
from dataclasses import dataclass, replace
from typing import Any

from gpudebug.heap import cuda_driver
from gpudebug.log import get_logger

# Why clocks are held down. Being idle (bit 0) is not throttling.
THROTTLE_REASONS = {
    0x002: "application clocks",
    0x004: "power cap",
    0x008: "hardware slowdown",
    0x010: "sync boost",
    0x020: "thermal",
    0x040: "hardware thermal",
    0x080: "power brake",
    0x100: "display clocks",
    0x200: "board limit",
    0x400: "reliability",
}

_cuda_devices: list[cuda_driver.CudaDevice] | None = None


@dataclass(frozen=True)
class Gpu:
    """A GPU or MIG instance that this process can use."""

    uuid: str
    name: str
    handle: Any
    board: Any  # the handle of the whole card: `handle`, except for a MIG instance
    device: str = ""  # "cuda:0", as this process's CUDA counts
    has_context: bool = False  # as of the last `identify()`


@dataclass(frozen=True)
class Memory:
    """total = used + reserved + free, over all processes."""

    total_bytes: int
    used_bytes: int
    reserved_bytes: int  # the driver's own; old drivers count it as used
    free_bytes: int


def identify() -> None:
    """Takes the order of the GPUs from CUDA, if it is in use. Not for background threads."""
    global _cuda_devices
    _cuda_devices = cuda_driver.devices()


def gpus() -> list[Gpu]:
    """The GPUs that this process can use, in CUDA's order; none without NVML.

    Until `identify()` has found CUDA in use, the order is worked out from the environment.
    """
    if _cuda_devices is None:
        visible = _visible(
            os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")
        )
        return list(visible)
    by_uuid = {
        gpu.uuid.partition("-")[2]: gpu
        for card, instances in _installed()
        for gpu in (card, *instances)
    }
    return [
        replace(by_uuid[device.uuid], device=f"cuda:{ordinal}", has_context=device.has_context)
        for ordinal, device in enumerate(_cuda_devices)
        if device.uuid in by_uuid
    ]


def memory(gpu: Gpu) -> Memory | None:
    read = "nvmlDeviceGetMemoryInfo"
    info = _ask(read, gpu.handle, _library().nvmlMemory_v2) or _ask(read, gpu.handle)
    return info and Memory(info.total, info.used, getattr(info, "reserved", 0), info.free)


def processes(gpu: Gpu) -> dict[int, int | None] | None:
    """Bytes by process id. In a container these may be the host's ids."""
    listed = _ask("nvmlDeviceGetComputeRunningProcesses", gpu.handle)
    return None if listed is None else {entry.pid: entry.usedGpuMemory for entry in listed}


def process_bytes(gpu: Gpu) -> int | None:
    """What `nvidia-smi` shows for this process, or None if it is not listed."""
    listed = processes(gpu) or {}
    if gpu.has_context and len(listed) == 1:  # ours, whatever id a container gives it
        return next(iter(listed.values()))
    return listed.get(os.getpid())


def utilization_percent(gpu: Gpu) -> int | None:
    rates = _ask("nvmlDeviceGetUtilizationRates", gpu.handle)
    return None if rates is None else int(rates.gpu)


def temperature_c(gpu: Gpu) -> int | None:
    degrees: int | None = _ask(
        "nvmlDeviceGetTemperature", gpu.board, _library().NVML_TEMPERATURE_GPU
    )
    return degrees


def power_w(gpu: Gpu) -> float | None:
    milliwatts = _ask("nvmlDeviceGetPowerUsage", gpu.board)
    return None if milliwatts is None else float(milliwatts / 1000)


def throttle_reasons(gpu: Gpu) -> list[str] | None:
    bits = _ask("nvmlDeviceGetCurrentClocksEventReasons", gpu.board)
    if bits is None:  # its name before driver 535
        bits = _ask("nvmlDeviceGetCurrentClocksThrottleReasons", gpu.board)
    return None if bits is None else [name for bit, name in THROTTLE_REASONS.items() if bits & bit]


def driver_version() -> str | None:
    version: str | None = _ask("nvmlSystemGetDriverVersion")
    return version


def cuda_major_version() -> int | None:
    """The newest CUDA that the driver can run."""
    version = _ask("nvmlSystemGetCudaDriverVersion")
    return None if version is None else int(version) // 1000


def forget() -> None:
    """The next call starts NVML and lists the GPUs afresh."""
    global _cuda_devices
    _cuda_devices = None
    for cached in (_library, _installed, _visible):
        cached.cache_clear()


@functools.cache
def _library() -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception as error:  # NVMLError, whose module may be what failed to import
        get_logger("VITALS").debug("NVML is not available: %s", error)
        return None
    return pynvml


def _ask(function: str, *arguments: Any) -> Any:
    library = _library()
    if not hasattr(library, function):
        return None
    try:
        return getattr(library, function)(*arguments)
    except library.NVMLError:
        return None


def _describe(handle: Any, board: Any) -> Gpu:
    identity = _ask("nvmlDeviceGetUUID", handle) or ""
    return Gpu(identity, _ask("nvmlDeviceGetName", handle) or "GPU", handle, board)


@functools.cache
def _installed() -> list[tuple[Gpu, list[Gpu]]]:
    """Each card that we may open, in bus order, with its MIG instances."""
    cards = []
    for index in range(_ask("nvmlDeviceGetCount") or 0):
        if (board := _ask("nvmlDeviceGetHandleByIndex", index)) is None:
            continue
        partitioned = (_ask("nvmlDeviceGetMigMode", board) or [False])[0]
        slots = range(_ask("nvmlDeviceGetMaxMigDeviceCount", board) or 0) if partitioned else ()
        handles = [_ask("nvmlDeviceGetMigDeviceHandleByIndex", board, slot) for slot in slots]
        instances = [_describe(handle, board) for handle in handles if handle is not None]
        cards.append((_describe(board, board), instances))
    return cards


@functools.cache
def _visible(selection: str | None, order: str | None) -> list[Gpu]:
    cards = _installed()
    if order != "PCI_BUS_ID" and len(cards) > 1:
        # CUDA puts the fastest first by a rule that it does not publish; equals keep bus order.
        cards = sorted(cards, key=lambda card: _generation(card[0]), reverse=True)
    usable = [instances[0] if instances else card for card, instances in cards]

    def select(entry: str) -> Gpu | None:
        entry = entry.strip()
        if entry.isdecimal():
            return usable[int(entry)] if int(entry) < len(usable) else None
        named = [(card.uuid, gpu) for (card, _), gpu in zip(cards, usable, strict=True)]
        named += [(gpu.uuid, gpu) for _, instances in cards for gpu in instances]
        matches = [gpu for identity, gpu in named if entry and identity.startswith(entry)]
        return matches[0] if len(matches) == 1 else None

    # CUDA ignores all that follows an entry that names no device.
    wanted = usable if selection is None else map(select, selection.split(","))
    chosen = [gpu for gpu in itertools.takewhile(bool, wanted) if gpu]
    return [replace(gpu, device=f"cuda:{ordinal}") for ordinal, gpu in enumerate(chosen)]


def _generation(gpu: Gpu) -> tuple[int, ...]:
    return tuple(_ask("nvmlDeviceGetCudaComputeCapability", gpu.handle) or ())


os.register_at_fork(after_in_child=forget)
