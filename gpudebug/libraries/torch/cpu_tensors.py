"""PyTorch's CPU tensors, as the device `host`. capture/_recorder_src/torch_hooks.c records them."""

import re
import sys
from contextlib import suppress

from gpudebug.capture import _recorder
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.heap import process

ALLOCATING_LIBRARY = "libc10.so"
MAPPING_LIBRARY = "libtorch_cpu.so"
_SHARED_MAPPING = re.compile(rb"^([0-9a-f]+)-\S+ rw-s .* /dev/shm/torch_", re.MULTILINE)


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
    with suppress(OSError):  # no /proc
        mappings = process.mappings()
        for address in _SHARED_MAPPING.findall(mappings) if b"/dev/shm/torch_" in mappings else ():
            _recorder.add_shared_block(int(address, 16))
    space = {"device": "host", "allocator": "torch", "memory": "host"}
    pools = ("default" if uses_malloc else "built-in", "shared")
    recorder.watch_torch(*(session.add_pool(pool=pool, **space) for pool in pools))


def _try_hooks() -> None:
    torch = sys.modules["torch"]
    before = _recorder.torch_calls_seen()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        torch.empty(1, dtype=torch.uint8, device="cpu")
    if any(now == then for now, then in zip(_recorder.torch_calls_seen(), before, strict=True)):
        raise LookupError("they do not come from its default allocator")
