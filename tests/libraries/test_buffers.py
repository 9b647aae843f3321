"""The buffers of CuPy, RMM and PyTorch."""

import gc
import re

import numpy as np
import pytest

import gpudebug
from gpudebug.heap import search
from tests.support import rmm_on_host

MIB = 1 << 20


def held_here(columns=("path", "nbytes", "kind")):
    """The rows that the calling test's locals hold."""
    table = search.holders()
    table = table[table["path"].str.startswith("test_")]
    table = table.assign(path=table["path"].str.partition("(): ")[2])
    return [tuple(row) for row in table[list(columns)].to_numpy().tolist()]


@pytest.fixture(autouse=True)
def _no_garbage():
    """A block that an earlier test left claims addresses that the pretend GPU gives out again."""
    gc.collect()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def rmm(cp):
    rmm = pytest.importorskip("rmm")
    resource = rmm_on_host.base_resource()
    before = rmm.mr.get_per_device_resource(0)
    rmm.mr.set_per_device_resource(0, resource)
    yield rmm
    rmm.mr.set_per_device_resource(0, before)


def test_cupy_blocks(cp):
    whole, row = cp.empty(4 * MIB - 1, "u1"), cp.empty(3 * MIB, "u1")[:16]
    part, pointer = whole[:5], cp.cuda.alloc(2 * MIB)
    assert held_here() == [
        ("whole", 4 * MIB, "variable"),
        ("row", 3 * MIB, "view"),
        ("pointer", 2 * MIB, "variable"),
    ]
    del row, part, pointer


def test_cupy_kinds_of_memory(cp):
    managed_pool = cp.cuda.MemoryPool(cp.cuda.malloc_managed)
    managed_pool.malloc(8 * MIB)  # a segment, of which the array gets a part
    managed = managed_pool.malloc(4 * MIB)
    pinned = np.frombuffer(cp.cuda.alloc_pinned_memory(2 * MIB), "u1")
    unpooled = cp.cuda.Memory(MIB)
    assert held_here(["path", "nbytes", "device", "allocator", "memory"]) == [
        ("managed", 4 * MIB, "cuda:0", "cupy", "managed"),
        ("pinned", 2 * MIB, "host", "cupy", "pinned"),
        ("unpooled", MIB, "cuda:0", "cupy", "device"),
    ]
    del managed, pinned, unpooled


@pytest.mark.examples
def test_second_gpu_alone_is_touched(cp, host_cuda):
    gpudebug.release()  # what other tests left cached on the first
    cp.cuda.Device(1).use()
    try:
        far = cp.empty(MIB, "u1")
        host_cuda.contexts.clear()
        assert held_here(["path", "device"]) == [("far", "cuda:1")]
        del far
        assert gpudebug.release().returned_bytes >= MIB
        assert host_cuda.contexts <= {1}
    finally:
        cp.cuda.Device(0).use()


def test_what_a_pool_counts_but_no_object_explains_is_unknown(cp, pool):
    import ctypes

    def unknown():
        return gpudebug.holders().query("kind == 'unknown' and allocator == 'cupy'")["nbytes"].sum()

    before = unknown()  # on a GPU, what earlier tests left inside libraries
    block = cp.cuda.alloc(5 * MIB).mem  # the collector knows nothing of these
    address = id(block)
    ctypes.pythonapi.Py_IncRef(ctypes.c_void_p(address))
    del block
    added = unknown() - before
    ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))
    assert added == 5 * MIB


def test_rmm_buffers_and_cupy_arrays_in_them(cp, rmm):
    column = rmm.DeviceBuffer(size=2 * MIB)
    inner = rmm.DeviceBuffer(size=MIB)
    memory = cp.cuda.UnownedMemory(inner.ptr, MIB, inner, 0)
    array = cp.ndarray(MIB, "u1", cp.cuda.MemoryPointer(memory, 0))
    del inner, memory
    assert held_here(["path", "nbytes", "device", "allocator"]) == [
        ("column", 2 * MIB, "cuda:0", "rmm"),
        ("array", MIB, "cuda:0", "rmm"),
    ]
    del column, array


def test_objects_that_are_still_being_made(cp, rmm):
    seen = []

    def allocate(nbytes, stream):
        seen.append(search.holders())
        raise MemoryError

    bare = [
        cp.cuda.MemoryPointer.__new__(cp.cuda.MemoryPointer),
        cp.cuda.Memory.__new__(cp.cuda.Memory),
    ]
    rmm.mr.set_per_device_resource(0, rmm.mr.CallbackMemoryResource(allocate, print))
    with pytest.raises(MemoryError):
        rmm.DeviceBuffer(size=MIB)
    with pytest.raises(MemoryError), cp.cuda.using_allocator(lambda n: allocate(n, None)):
        cp.empty(MIB)
    assert [table["path"].str.contains("bare").sum() for table in seen] == [0, 0]
    del bare


def test_torch_tensors_views_and_shared_memory(torch):
    shared = torch.from_numpy(np.zeros(3 * MIB, "u1"))
    row = torch.zeros(2 * MIB, dtype=torch.uint8)[:8]
    lent = torch.zeros(MIB, dtype=torch.uint8).numpy()
    odd = [torch.empty(MIB, device="meta"), torch.zeros(0)]
    assert held_here() == [
        ("shared", 3 * MIB, "variable"),
        ("row", 2 * MIB, "view"),
        ("lent", MIB, "variable"),
    ]
    del shared, row, lent, odd


def test_torch_gradients_and_saved_activations(torch):
    unpacked = []
    layer = torch.nn.Linear(256, 1024, bias=False)
    layer(torch.ones(1, 256)).sum().backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), unpacked.append):
        losses = [torch.ones(MIB, requires_grad=True).add(1).exp().sum()]
    assert sorted(held_here(["path", "nbytes"])) == [
        ("layer.weight", MIB),
        ("layer.weight.grad", MIB),
        ("losses[0]", 4),
        ("losses[0].grad_fn.<saved for backward>", 4 * MIB),
        ("losses[0].grad_fn.<saved for backward>", 4 * MIB),
    ]
    assert not unpacked
    del losses


def test_torch_subclasses_and_modes_are_not_called(torch):
    calls = []

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    spy, sparse = torch.zeros(MIB).as_subclass(Spy), torch.ones(1024).to_sparse()
    calls.clear()
    assert held_here(["path"]) == [("spy",), ("sparse.indices()",), ("sparse.values()",)]
    assert not calls
    del spy, sparse


def test_a_tensor_in_a_cycle_stays_a_cycle_and_is_released(torch):
    gc.disable()
    try:
        ring = [torch.zeros(5 * MIB, dtype=torch.uint8)[1:]]
        ring.append(ring)
        del ring
        for _ in range(2):  # the first search leaves Python objects on PyTorch's side
            assert gpudebug.holders().query("nbytes == 5 * @MIB")["kind"].tolist() == ["cycle"]
        assert gpudebug.release().freed_bytes >= 5 * MIB
        assert gpudebug.holders().query("nbytes == 5 * @MIB").empty
    finally:
        gc.enable()


def test_a_models_tensors_have_the_names_that_pytorch_gives_them(torch):
    model = torch.nn.Module()
    model.h = torch.nn.ModuleList([torch.nn.Linear(512, 512, bias=False)])
    opt = torch.optim.SGD(model.parameters(), momentum=0.9)
    model.h[0](torch.ones(512)).sum().backward()
    opt.step()
    paths = {re.sub(r"\w+\(\): ", "", path) for path in search.holders()["path"]}
    assert paths >= {
        "model.h.0.weight",
        "model.h.0.weight.grad",
        "opt.state[model.h.0.weight]['momentum_buffer']",
    }
    del model
    paths = {re.sub(r"\w+\(\): ", "", path) for path in search.holders()["path"]}
    assert "opt.param_groups[0]['params'][0]" in paths
