"""Roles from PyTorch's history of a GPU, into which real training on the CPU is mirrored."""

import sys
import weakref
from contextlib import suppress

import pytest

import gpudebug
from gpudebug.capture import session
from gpudebug.libraries.torch import probe as torch_probe
from tests.support.findings import only

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from tests.support import torch_allocator  # noqa: E402
from tests.support.role_models import Net, own_models_only, train  # noqa: E402, F401

pytestmark = pytest.mark.usefixtures("own_models_only")
MIB = 1 << 20


class Mirror(TorchDispatchMode):
    """Gives each new storage a block at the same address on the stand-in for a GPU."""

    def __init__(self, allocator):
        super().__init__()
        self.cuda = allocator

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.numel():
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in self.cuda.segments:
                    self.allocate(storage.data_ptr(), storage.nbytes())
                    weakref.finalize(storage, self.free, storage.data_ptr())
        return result

    def allocate(self, address, nbytes):
        cuda, frames = self.cuda, self.frames()
        free_bytes = cuda.cudaMemGetInfo(0)[0]
        if nbytes > free_bytes:
            cuda._log(0, "oom", nbytes, device_free=free_bytes, frames=frames)
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")
        cuda.segments[address] = 0, nbytes, (nbytes, frames)
        cuda._log(0, "segment_alloc", nbytes, addr=address)
        cuda._log(0, "alloc", nbytes, addr=address, frames=frames)

    def free(self, address):
        self.cuda.free(address)
        self.cuda.empty_cache()

    def frames(self):
        """As on a GPU, the backward pass has only those of its own thread."""
        frames, frame = [], sys._getframe(3)
        while frame and frame.f_code.co_name != "_engine_run_backward":
            code = frame.f_code
            frames.append(
                {"filename": code.co_filename, "line": frame.f_lineno, "name": code.co_name}
            )
            frame = frame.f_back
        return frames


@pytest.fixture
def gpu(monkeypatch):
    if torch.backends.cuda.is_built():
        pytest.skip("the stand-in allocator needs a CPU build of PyTorch")
    monkeypatch.setattr(torch_probe, "_callback_queued", False)
    monkeypatch.setattr(session, "POLL_INTERVAL_S", 3600)
    for other in ("cupy", "rmm"):  # their stand-in has a cuda:0 of its own
        monkeypatch.delitem(sys.modules, other, raising=False)
    allocator = torch_allocator.Allocator(monkeypatch, devices=1)
    torch.cuda.init()
    return Mirror(allocator)


def fit(gpu, batch, kind=torch.optim.Adam, **model_options):
    with suppress(torch.OutOfMemoryError), gpudebug.record() as rec, gpu:
        model = Net(**model_options)
        train(model, kind(model.parameters()), batch, steps=1)
    return rec


@pytest.mark.parametrize("checkpointed", [(), ("blocks.0", "blocks.1")])
def test_a_gpus_split_is_that_of_the_same_tensors_on_the_cpu(gpu, checkpointed):
    rec = fit(gpu, 64, depth=2, checkpointed=checkpointed)
    # The model's own are the states of the random generator, which a checkpoint keeps on the host.
    table = rec.by_role().query("role != 'other' and module not in ('', 'model')")
    host, device = (
        table[table["device"] == name].set_index(["role", "module"]).filter(like="bytes")
        for name in ("host", "cuda:0")
    )
    assert {*device.itertuples(name=None)} == {*host.itertuples(name=None)}
    assert device.loc[("activations", "blocks.1.up"), "peak_bytes"] == 64 * 8 * 128 * 4
    assert device.loc[("gradients", "blocks.1.up"), "end_bytes"] == 33 * 128 * 4


def verdict(rec):
    found = rec.findings.query("kind == 'out_of_memory'")
    return " ".join(found["message"] + " Next: " + found["next_step"])


def test_the_verdicts_step_makes_the_activations_fit(gpu, monkeypatch):
    monkeypatch.setattr(torch_allocator, "CAPACITY", 6 * MIB)
    said = verdict(fit(gpu, 128, depth=6))
    assert "It failed in the forward pass of `blocks.4`. PyTorch held" in said
    assert "of activations, " in said and "of parameters" in said
    assert "Next: use a smaller batch" in said and "checkpoint `blocks.0` to `blocks.4`" in said
    assert not verdict(fit(gpu, 64, depth=6))
    assert not verdict(fit(gpu, 128, depth=6, checkpointed=[f"blocks.{n}" for n in range(5)]))


@pytest.mark.parametrize("batch", [1, 128])
def test_no_smaller_batch_is_advised_where_none_would_fit(gpu, monkeypatch, batch):
    monkeypatch.setattr(torch_allocator, "CAPACITY", 12 * MIB)
    said = verdict(fit(gpu, batch, width=256, depth=2))
    assert "less state than Adam" in said and "smaller batch" not in said
    assert not verdict(fit(gpu, 1, torch.optim.SGD, width=256, depth=2))


def test_no_grad_for_a_prediction_that_fails(gpu, monkeypatch):
    def predict(with_graph):
        with suppress(torch.OutOfMemoryError), gpudebug.record() as rec, gpu:
            torch.set_grad_enabled(with_graph)(Net(depth=6).eval())(torch.randint(50, (128, 8)))
        return rec

    monkeypatch.setattr(torch_allocator, "CAPACITY", 6 * MIB)
    assert "under `torch.no_grad()`" in only(predict(True), "out_of_memory").next_step
    assert not verdict(predict(False))
