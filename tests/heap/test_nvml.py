import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpudebug.heap import nvml
from tests.support import fake_nvml
from tests.support.fake_nvml import Card


def names():
    return [(gpu.device, gpu.name) for gpu in nvml.gpus()]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (None, "abc"),
        ("2,0", "ca"),
        (" 1, 2", "bc"),
        ("", ""),
        ("-1", ""),
        ("0,7,1", "a"),
        ("1,junk,0", "b"),
        ("GPU-cc,GPU-aaaa", "ca"),
        ("GPU-", ""),
    ],
)
def test_cuda_visible_devices_selects_and_orders(selection, expected):
    with fake_nvml.installed(*[Card(name, uuid=name * 8) for name in "abc"]):
        if selection is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = selection
        assert names() == [(f"cuda:{ordinal}", name) for ordinal, name in enumerate(expected)]


def test_the_newest_card_comes_first_unless_bus_order_is_asked_for():
    with fake_nvml.installed(Card("old", capability=(7, 5)), Card("new")):
        assert names() == [("cuda:0", "new"), ("cuda:1", "old")]
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        assert names() == [("cuda:0", "old"), ("cuda:1", "new")]


def test_once_cuda_is_in_use_its_own_order_wins_over_the_environment():
    with fake_nvml.installed(Card("a"), Card("b")) as machine:
        machine.cuda = machine.cards[::-1]
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # set too late to have any effect
        nvml.identify()
        assert names() == [("cuda:0", "b"), ("cuda:1", "a")]


def test_a_mig_instance_has_its_own_memory_and_its_cards_temperature():
    slices = [Card(name, total=10 << 30, utilization=None, temperature=None) for name in "xy"]
    with fake_nvml.installed(Card(instances=slices, temperature=61)):
        assert names() == [("cuda:0", "x")]
        os.environ["CUDA_VISIBLE_DEVICES"] = f"MIG-{slices[1].uuid}"
        (gpu,) = nvml.gpus()
        assert (gpu.name, nvml.memory(gpu).total_bytes) == ("y", 10 << 30)
        assert (nvml.temperature_c(gpu), nvml.utilization_percent(gpu)) == (61, None)


@pytest.mark.parametrize("reserved", [5, None])
def test_memory_adds_up_on_new_and_old_drivers(reserved):
    with fake_nvml.installed(Card(total=100, used=30, reserved=reserved)):
        expected = nvml.Memory(100, 30, reserved or 0, 70 - (reserved or 0))
        assert nvml.memory(nvml.gpus()[0]) == expected


def test_this_process_is_found_by_id_or_as_the_only_one_in_a_container():
    card = Card(processes={os.getpid(): 7, 1: 9})
    with fake_nvml.installed(card) as machine:
        assert nvml.process_bytes(nvml.gpus()[0]) == 7
        card.processes = {os.getpid() + 1: 11}
        assert nvml.process_bytes(nvml.gpus()[0]) is None
        machine.cuda = machine.contexts = [card]
        nvml.identify()
        assert nvml.process_bytes(nvml.gpus()[0]) == 11


def test_being_idle_is_not_throttling():
    with fake_nvml.installed(Card(), Card(clock_events=0x24)):
        reasons = [nvml.throttle_reasons(gpu) for gpu in nvml.gpus()]
        assert reasons == [[], ["power cap", "thermal"]]


def test_readings_recorded_on_an_h200_under_load():
    recorded = json.loads((Path(__file__).parent / "data" / "nvml_h200.json").read_text())["busy"]
    card = Card(
        **{name: recorded["MemoryInfo"][name] for name in ("total", "used", "reserved")},
        processes={p["pid"]: p["usedGpuMemory"] for p in recorded["ComputeRunningProcesses"]},
        utilization=recorded["UtilizationRates"]["gpu"],
        temperature=recorded["Temperature"],
        milliwatts=recorded["PowerUsage"],
        clock_events=recorded["CurrentClocksEventReasons"],
    )
    with fake_nvml.installed(card):
        (gpu,) = nvml.gpus()
        assert nvml.memory(gpu).free_bytes == recorded["MemoryInfo"]["free"]
        assert 0.99 < sum(nvml.processes(gpu).values()) / nvml.memory(gpu).used_bytes <= 1
        assert (nvml.utilization_percent(gpu), nvml.temperature_c(gpu)) == (98, 48)
        assert (nvml.power_w(gpu), nvml.throttle_reasons(gpu)) == (419.614, [])
        assert nvml.cuda_major_version() == 13


@pytest.mark.gpu
def test_a_real_gpu_is_read_without_starting_cuda_and_matched_once_it_has_started():
    script = """
from gpudebug.heap import cuda_driver, nvml
nvml.identify()
before = nvml.gpus()[0]
assert nvml.memory(before).total_bytes > 0 and cuda_driver.devices() is None
import cupy
array = cupy.ones(1 << 28, "u1")
nvml.identify()
after = nvml.gpus()[0]
assert (after.uuid, after.has_context) == (before.uuid, True)
assert nvml.memory(after).used_bytes >= array.nbytes
"""
    subprocess.run([sys.executable, "-c", script], check=True)
