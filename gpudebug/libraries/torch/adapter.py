"""PyTorch in the running process."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from gpudebug.heap import cuda_driver
from gpudebug.heap.graph import Graph
from gpudebug.heap.handle import Handle, Part
from gpudebug.libraries.library import (
    Adapter,
    PoolCounters,
    ReleaseSteps,
    Row,
    SearchResult,
    pool_state,
)
from gpudebug.libraries.torch import counters
from gpudebug.libraries.torch.assert_probe import AssertProbe
from gpudebug.libraries.torch.handles import torch_handles
from gpudebug.libraries.torch.parts import torch_parts
from gpudebug.libraries.torch.probe import TorchProbe
from gpudebug.libraries.torch.roles.probe import RoleProbe
from gpudebug.libraries.torch.tensor_probe import TorchTensorProbe
from gpudebug.libraries.torch.training.probe import TrainingProbe
from gpudebug.libraries.torch.transfers import TorchTransferProbe


class TorchAdapter(Adapter):
    memory_probe = TorchProbe
    transfer_probe = TorchTransferProbe
    role_probe = RoleProbe
    tensor_probe = TorchTensorProbe
    check_probes = (AssertProbe,)
    training_probe = TrainingProbe
    holds_its_own_arrays = True  # the bases of views, and gradients

    def handles(self, graph: Graph) -> Iterable[Handle]:
        return torch_handles(graph)

    def parts(self, graph: Graph) -> dict[int, Part]:
        return torch_parts(graph)

    def counters(self) -> Iterator[PoolCounters]:
        # The other allocators ask CUDA, or count nothing.
        if self.uses_gpu() and sys.modules["torch.cuda"].get_allocator_backend() == "native":
            for ordinal, counted in enumerate(counters.read()):
                yield PoolCounters(f"cuda:{ordinal}", counted.used_bytes, counted.reserved_bytes)

    def uses_gpu(self) -> bool:
        return counters.cuda_started()

    def pool_states(self, found: SearchResult) -> Iterator[Row]:
        if not self.uses_gpu():
            return
        with suppress(RuntimeError, KeyError):  # a pluggable allocator keeps no statistics
            for ordinal, counted in enumerate(counters.read()):
                if counted.reserved_bytes or counted.failures:
                    sizes = counted.used_bytes, counted.reserved_bytes
                    yield {
                        **pool_state(f"cuda:{ordinal}", "torch", "device", *sizes),
                        "requested_bytes": counted.requested_bytes,
                        "split_bytes": counted.split_bytes,
                        **_limit(ordinal, counted.reserved_bytes),
                    }

    def device_memory(self, device: str) -> tuple[int, int] | None:
        with suppress(RuntimeError, KeyError):
            # Asking about a GPU that has no context would create one.
            held = {pool.device for pool in self.counters() if pool.reserved_bytes}
            if self.uses_gpu() and device in held | cuda_driver.devices_with_context():
                free, total = sys.modules["torch.cuda"].mem_get_info(device)
                return free, total
        return None

    def prepare_release(self, graph: Graph, stale_caches: list[Any]) -> ReleaseSteps:
        return ReleaseSteps(return_idle_blocks=_empty_cache)

    def allocate_for_trial(self, nbytes: int) -> object:
        import torch

        return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def _limit(ordinal: int, reserved_bytes: int) -> Row:
    cuda = sys.modules["torch.cuda"]
    with cuda.device(ordinal):  # some versions set the device to answer, and leave it set
        fraction = getattr(cuda, "get_per_process_memory_fraction", lambda _: 1)(ordinal)
    if fraction >= 1:
        return {}
    limit = int(fraction * cuda.get_device_properties(ordinal).total_memory)
    return {"limit_bytes": limit, "limited_bytes": reserved_bytes}


def _empty_cache() -> None:
    if not counters.cuda_started():
        return
    cuda = sys.modules["torch.cuda"]
    with suppress(RuntimeError, KeyError):  # a pool that stays full is reported as such
        holding = [at for at, counted in enumerate(counters.read()) if counted.reserved_bytes]
        if holding:
            # It frees every device's blocks from the current one, which would get a context.
            with cuda.device(holding[0]):
                cuda.empty_cache()
