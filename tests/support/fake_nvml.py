"""Pretend GPUs behind pynvml's own functions, structures and errors.

    with fake_nvml.installed(Card(used=3 << 30, processes={os.getpid(): 1 << 30})) as machine:
        machine.cards[0].temperature = 90

A field set to None is not supported. A field may be a function, which is called at each reading.
"""

import contextlib
import itertools
import os
import uuid
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import pynvml

from gpudebug.heap import cuda_driver, nvml

_serials = itertools.count(1)


@dataclass(eq=False)
class Card:
    name: str = "NVIDIA H100 80GB HBM3"
    total: int = 80 << 30
    used: int = 0
    reserved: int = 0  # None: a driver without the second version of the memory call
    processes: dict = field(default_factory=dict)
    utilization: int = 0
    temperature: int = 35
    milliwatts: int = 70_000
    clock_events: int = pynvml.nvmlClocksEventReasonGpuIdle
    capability: tuple = (9, 0)
    instances: list = field(default_factory=list)  # MIG instances, as Cards
    uuid: str = field(default_factory=lambda: str(uuid.UUID(int=next(_serials) << 100)))


class Machine:
    def __init__(self, cards):
        self.cards = list(cards)
        self.cuda_version = 13000
        self.cuda = None  # the Cards in CUDA's order, once the process uses CUDA
        self.contexts = []  # those of them on which it has a context

    def cuda_devices(self):
        if self.cuda is None:
            return None
        return [cuda_driver.CudaDevice(card.uuid, card in self.contexts) for card in self.cuda]

    def functions(self):
        return {
            "nvmlInit": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "580.00",
            "nvmlSystemGetCudaDriverVersion": lambda: self.cuda_version,
            "nvmlDeviceGetCount": lambda: len(self.cards),
            "nvmlDeviceGetHandleByIndex": lambda index: self.cards[index],
            "nvmlDeviceGetUUID": lambda c: ("GPU-" if c in self.cards else "MIG-") + c.uuid,
            "nvmlDeviceGetName": _reader("name"),
            "nvmlDeviceGetCudaComputeCapability": _reader("capability"),
            "nvmlDeviceGetMigMode": lambda card: [int(bool(card.instances))] * 2,
            "nvmlDeviceGetMaxMigDeviceCount": lambda card: 7,
            "nvmlDeviceGetMigDeviceHandleByIndex": _instance,
            "nvmlDeviceGetMemoryInfo": _memory,
            "nvmlDeviceGetComputeRunningProcesses": _processes,
            "nvmlDeviceGetUtilizationRates": lambda card: pynvml.c_nvmlUtilization_t(
                gpu=_reader("utilization")(card)
            ),
            "nvmlDeviceGetTemperature": _reader("temperature"),
            "nvmlDeviceGetPowerUsage": _reader("milliwatts"),
            "nvmlDeviceGetCurrentClocksEventReasons": _reader("clock_events"),
            "nvmlDeviceGetCurrentClocksThrottleReasons": _reader("clock_events"),
        }


@contextlib.contextmanager
def installed(*cards):
    machine = Machine(cards)
    with (
        mock.patch.multiple(pynvml, **machine.functions()),
        mock.patch.object(cuda_driver, "devices", machine.cuda_devices),
        mock.patch.dict(os.environ),
    ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.pop("CUDA_DEVICE_ORDER", None)
        nvml.forget()
        try:
            yield machine
        finally:
            nvml.forget()


def _reader(name):
    def read(card, *_):
        value = getattr(card, name)
        if value is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return value() if callable(value) else value

    return read


def _instance(card, slot):
    if slot >= len(card.instances):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return card.instances[slot]


def _memory(card, version=None):
    total, used = _reader("total")(card), _reader("used")(card)
    if not version:
        used += card.reserved or 0
        return pynvml.c_nvmlMemory_t(total=total, used=used, free=total - used)
    reserved = _reader("reserved")(card)
    free = total - used - reserved
    return pynvml.c_nvmlMemory_v2_t(total=total, used=used, reserved=reserved, free=free)


def _processes(card):
    listed = _reader("processes")(card)
    return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in listed.items()]
