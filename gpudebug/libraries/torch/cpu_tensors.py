"""PyTorch's CPU tensors, as the device `host`. capture/_recorder_src/torch_hooks.c records them."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from gpudebug.capture import _recorder
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.libraries.torch import host_memory
from gpudebug.store.tables.memory import OLDER_BLOCKS

ALLOCATING_LIBRARY = "libc10.so"
MAPPING_LIBRARY = "libtorch_cpu.so"

# The addresses that each recording has listed.
_listed: "weakref.WeakKeyDictionary[SessionWriter, set[int]]" = weakref.WeakKeyDictionary()


def watch(session: SessionWriter) -> None:
    """Records them until `unhook_torch`, or says why it cannot."""
    recorder = session.recorder
    try:
        uses_malloc = recorder.hook_torch(ALLOCATING_LIBRARY, MAPPING_LIBRARY)
        _try_hooks()
    except LookupError as error:
        recorder.unhook_torch()
        session.note("unseen", f"PyTorch's CPU tensors are not traced: {error}.")
        return
    space = {"device": "host", "allocator": "torch", "memory": "host"}
    pools = ("default" if uses_malloc else "built-in", "shared")
    recorder.watch_torch(*(session.add_pool(pool=pool, **space) for pool in pools))
    for mapping in host_memory.shared_mappings():  # so that their unmapping counts as a free
        recorder.adopt_torch_block(mapping.start, len(mapping), True)


def list_older(session: SessionWriter, storages: Iterable[Any]) -> None:
    """Counts these `UntypedStorage`s as live from the start, even if they are never freed.

    It passes over those that the recording saw made, and those that are not PyTorch's host memory.
    """
    listed, owners = _listed.setdefault(session, set()), host_memory.Owners()
    for storage in storages:
        if storage.device.type != "cpu" or not (nbytes := storage.nbytes()):
            continue
        is_private = owners.is_private(storage)
        address = storage.data_ptr() if is_private else owners.mapping_of(storage)
        if address and address not in listed:
            lane_id = session.recorder.adopt_torch_block(address, nbytes, not is_private)
            if lane_id is not None:
                listed.add(address)
                row = {"lane_id": lane_id, "address": address, "nbytes": nbytes, "stack_id": -1}
                session.append(OLDER_BLOCKS, **row)


def _try_hooks() -> None:
    torch = sys.modules["torch"]
    before = _recorder.torch_calls_seen()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        torch.empty(1, dtype=torch.uint8, device="cpu")
    if any(now == then for now, then in zip(_recorder.torch_calls_seen(), before, strict=True)):
        raise LookupError("they do not come from its default allocator")
