"""PyTorch's CPU tensors, as the device `host`. capture/_recorder_src/torch_hooks.c records them."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from gpudebug.capture import _recorder
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.libraries.torch import host_memory
from gpudebug.store.tables.memory import OLDER_BLOCKS
from gpudebug.units import format_bytes

ALLOCATING_LIBRARY = "libc10.so"
MAPPING_LIBRARY = "libtorch_cpu.so"
MIN_NOTED_FILE_BYTES = 16 << 20

_trials = 0
# The addresses that each recording has listed.
_listed: "weakref.WeakKeyDictionary[SessionWriter, set[int]]" = weakref.WeakKeyDictionary()


def watch(session: SessionWriter) -> None:
    """Records them until `stop`, or says why it cannot."""
    recorder = session.recorder
    try:
        uses_malloc = recorder.hook_torch(ALLOCATING_LIBRARY, MAPPING_LIBRARY)
        _try_hooks()
    except LookupError as error:
        recorder.unhook_torch()
        session.note("unseen", f"PyTorch's CPU tensors are not traced: {error}.")
        return
    space = {"device": "host", "allocator": "torch", "memory": "host"}
    pools = ("default" if uses_malloc else "built-in", "shared", "mapped")
    recorder.watch_torch(*(session.add_pool(pool=pool, **space) for pool in pools))
    for mapping in host_memory.shared_mappings():  # so that their unmapping counts as a free
        recorder.adopt_torch_block(mapping.start, len(mapping), True)


def stop(session: SessionWriter) -> None:
    session.recorder.unhook_torch()
    if (nbytes := session.recorder.uncounted_file_bytes) >= MIN_NOTED_FILE_BYTES:
        session.note(
            "unseen",
            f"Not counted: {format_bytes(nbytes)} of files that PyTorch has mapped, as safetensors "
            "and torch.load(mmap=True) do. The system reads their pages as they are used.",
        )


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
                _add_older(session, lane_id, address, nbytes)


def count_mapped(session: SessionWriter, weights: Iterable[Any]) -> None:
    """Counts those of a model's `UntypedStorage`s that lie in a mapped file.

    A model reads all of its weights, so they take memory. A mapped data set may not.
    """
    owners = host_memory.Owners()
    for storage in weights:
        if storage.device.type == "cpu" and (mapping := owners.file_of(storage)):
            address, nbytes = storage.data_ptr(), storage.nbytes()
            lane_id = session.recorder.adopt_file_part(mapping, address, nbytes)
            if lane_id is not None:
                _add_older(session, lane_id, address, nbytes)


def _add_older(session: SessionWriter, lane_id: int, address: int, nbytes: int) -> None:
    session.append(OLDER_BLOCKS, lane_id=lane_id, address=address, nbytes=nbytes, stack_id=-1)


def calls_seen() -> tuple[int, ...]:
    """The allocations and frees so far, without the trials that each recording makes."""
    return tuple(count - _trials for count in _recorder.torch_calls_seen())


def _try_hooks() -> None:
    global _trials
    torch = sys.modules["torch"]
    before = _recorder.torch_calls_seen()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        torch.empty(1, dtype=torch.uint8, device="cpu")
    if any(now == then for now, then in zip(_recorder.torch_calls_seen(), before, strict=True)):
        raise LookupError("they do not come from its default allocator")
    _trials += 1
