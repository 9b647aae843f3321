"""The balance sheet, over the ways in which NVML falls short."""

import ctypes
import os

import pytest

from gpudebug.analysis.diagnosis import balance
from gpudebug.heap import cuda_driver, search, states
from gpudebug.views.holders import current_sheets
from tests.support import fake_nvml, rmm_on_host
from tests.support.fake_nvml import Card

MIB = 1 << 20
ME, OTHER = os.getpid(), os.getpid() + 1


@pytest.fixture
def array(device):
    """100 MiB in use and 50 cached."""
    kept = device(100)
    device(50)
    return kept


def card(processes, used=1000, reserved=24, **fields):
    listed = processes and {pid: size and size * MIB for pid, size in processes.items()}
    return Card(
        total=4096 * MIB, used=used * MIB, reserved=reserved * MIB, processes=listed, **fields
    )


def sheets(*cards, cuda=None):
    with fake_nvml.installed(*cards) as machine:
        machine.cuda = cuda or list(cards)
        machine.contexts = machine.cuda[:1]
        return current_sheets(search.survey())


@pytest.mark.parametrize(
    ("processes", "outside", "others", "unsplit", "driver"),
    [
        ({ME: 400, OTHER: 600}, 250, 600, 0, 24),
        ({ME: 990}, 840, 0, 0, 34),
        ({OTHER: 1000}, 850, 0, 0, 24),  # we, under the host's id
        ({ME: 400}, 250, 600, 0, 24),  # a container hides the other
        ({OTHER: 400, OTHER + 1: 600}, 0, 0, 850, 24),  # either may be us
        ({}, 0, 0, 850, 24),
        (None, 0, 0, 850, 24),  # not supported
        ({ME: None}, 0, 0, 850, 24),
        ({ME: 0, OTHER: 0}, 0, 0, 850, 24),  # less than our pool cannot be right
    ],
)
def test_it_adds_up(array, processes, outside, others, unsplit, driver):
    (sheet,) = sheets(card(processes))
    assert (sheet.in_use, sheet.cached) == ({"cupy": 100 * MIB}, {"cupy": 50 * MIB})
    parts = [
        sheet.outside_bytes,
        sheet.other_process_bytes,
        sheet.unsplit_bytes,
        sheet.driver_bytes,
    ]
    assert parts == [size * MIB for size in (outside, others, unsplit, driver)]
    assert 150 * MIB + sum(parts) + sheet.free_bytes == sheet.total_bytes == 4096 * MIB


def test_cudas_numbering_counts_and_unused_gpus_are_left_out(array):
    first, second = card({}, used=3000), card({ME: 1000})
    (sheet,) = sheets(first, second, cuda=[second, first])
    assert (sheet.device, sheet.free_bytes) == ("cuda:0", 3072 * MIB)


def test_a_mig_instance_is_the_device(array):
    instance = card({ME: 1000})
    (sheet,) = sheets(Card(instances=[instance], used=None), cuda=[instance])
    assert sheet.total_bytes == 4096 * MIB


def test_managed_memory_is_listed_apart_and_not_blamed_on_others(cp, array):
    managed = cp.cuda.malloc_managed(600 * MIB)
    (sheet,) = sheets(card({ME: 400}))
    assert (sheet.in_use, sheet.other_process_bytes) == ({"cupy": 100 * MIB}, 0)
    assert balance.describe(sheet)[1].strip() == (
        "Managed memory of CuPy, on the GPU or the host: 600.0 MiB in use + 0 B cached"
    )
    del managed


def test_without_nvml_another_gpu_gets_its_pools_only(cp, array, host_cuda):
    with cp.cuda.Device(1):
        far = cp.empty(MIB, "u1")
    host_cuda.calls.clear()
    first, second = sheets()
    assert first.total_bytes == host_cuda.capacity[0]
    assert balance.describe(second) == [
        "cuda:1  1.0 MiB in use + 0 B cached; the rest is unknown without NVML"
    ]
    assert "setDevice" not in [name for name, _ in host_cuda.calls]
    del far


@pytest.fixture
def rmm(cp, host_cuda):
    rmm = pytest.importorskip("rmm")
    yield rmm
    rmm.mr.set_per_device_resource(0, rmm.mr.CudaMemoryResource())


def install_pool(rmm, upstream):
    """Of 128 MiB. It is never destroyed, since the collector may clear its callbacks first."""
    pool = rmm.mr.FixedSizeMemoryResource(upstream, MIB, 128)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
    rmm.mr.set_per_device_resource(0, pool)
    return pool


@pytest.mark.parametrize("counted_below", [True, False])
def test_an_rmm_pool_with_no_size_of_its_own_is_not_called_context(rmm, counted_below):
    upstream = rmm_on_host.base_resource()
    if counted_below:
        upstream = rmm.mr.StatisticsResourceAdaptor(upstream)
    install_pool(rmm, upstream)
    (sheet,) = sheets(card({ME: 1000}))
    assert sheet.cached == ({"rmm": 128 * MIB} if counted_below else {})
    assert ("RMM's pool (size unknown)" in balance.describe(sheet)[0]) != counted_below
    assert ("context and libraries" in balance.describe(sheet)[0]) == counted_below


@pytest.mark.parametrize("kind", ["ArenaMemoryResource", "CudaAsyncMemoryResource"])
def test_the_driver_tells_the_size_of_an_arena_and_of_an_async_pool(rmm, kind, monkeypatch):
    """Neither can be made without a GPU, so a pool of another kind takes its name."""
    rmm.mr.set_per_device_resource(0, base := rmm_on_host.base_resource())
    older = rmm.DeviceBuffer(size=2 * MIB)
    pool = install_pool(rmm, base)
    buffer = rmm.DeviceBuffer(size=MIB)
    answers = {(buffer.ptr, 12): 128 * MIB, (buffer.ptr, 17): 99, (99, 5): 128 * MIB}
    answers[older.ptr, 12] = 2 * MIB
    monkeypatch.setattr(rmm.mr, kind, type(pool))
    for function in ("pointer_attribute", "pool_attribute"):
        monkeypatch.setattr(cuda_driver, function, lambda *asked: answers.get(asked))
    (sheet,) = sheets(card({ME: 1000}))
    assert sheet.outside_bytes == 872 * MIB


def test_without_nvml_pytorch_is_asked(monkeypatch):
    pytest.importorskip("torch")
    from tests.support.torch_allocator import Allocator

    allocator = Allocator(monkeypatch)
    allocator.allocate(2 * MIB, device=1)
    assert states.device_states({"cuda:1"})[0]["free_bytes"] == 1022 * MIB
    states.device_states({"cuda:0"})
    assert allocator.contexts == {1}
