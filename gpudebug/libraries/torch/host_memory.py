"""Tells whose memory a CPU storage has: PyTorch's own, shared memory, a file's or another's.

`resizable()` does not tell, since `Tensor.numpy()` and `torch.load` turn it off for PyTorch's own.
"""

import bisect
import ctypes
import functools
import mmap
import re
import sys
from contextlib import suppress
from typing import Any

from gpudebug.capture.muting import muted
from gpudebug.heap import inert, process

_SHARED_FILES = b" /dev/shm/torch_"
_SHARED_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) rw-s .*" + _SHARED_FILES, re.MULTILINE)
_FILE_MAPPING = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) .* /(?!dev/shm/torch_|dev/zero)", re.MULTILINE
)


class Owners:
    """Looks at CPU storages that are alive now. Make a new one for each batch of them."""

    def is_private(self, storage: Any) -> bool:
        """Whether it has its memory from PyTorch's CPU allocator, and frees it."""
        return _owner_of(storage) == _usual_owner()

    def mapping_of(self, storage: Any) -> int | None:
        """The address of its shared memory, if it has any."""
        base = sys.modules["torch._C"].StorageBase
        if not base.is_shared(storage):  # which is true of a mapped file too
            return None
        page = base.data_ptr(storage) // mmap.PAGESIZE * mmap.PAGESIZE  # a header may come first
        return page if page in self._mappings else None

    def file_of(self, storage: Any) -> int | None:
        """The address of the mapped file that it lies in, if any."""
        if self.is_private(storage):
            return None
        address = sys.modules["torch._C"].StorageBase.data_ptr(storage)
        after = bisect.bisect(self._files, address, key=lambda mapping: mapping.start)
        return self._files[after - 1].start if after and address in self._files[after - 1] else None

    @functools.cached_property
    def _files(self) -> list[range]:
        return _mappings_like(_FILE_MAPPING, b"/")

    @functools.cached_property
    def _mappings(self) -> set[int]:
        return {mapping.start for mapping in shared_mappings()}


def shared_mappings() -> list[range]:
    """The addresses of what `share_memory_()` made, here or in a process that sent it."""
    return _mappings_like(_SHARED_MAPPING, _SHARED_FILES)


def _mappings_like(pattern: re.Pattern[bytes], sure_part: bytes) -> list[range]:
    with suppress(OSError):  # no /proc
        if sure_part in (mappings := process.mappings()):
            found = pattern.findall(mappings)
            return [range(int(start, 16), int(end, 16)) for start, end in found]
    return []


@functools.cache
def _usual_owner() -> tuple[int | None, ...] | None:
    """None if storages are not laid out as expected."""
    with muted():
        owner = _owner_of(sys.modules["torch"].UntypedStorage(1, device="cpu"))
    return owner if owner.count(None) == 2 else None


def _owner_of(storage: Any) -> tuple[int | None, ...]:
    """The C++ storage's data, its deleter and the deleter's argument, with None for the data."""
    base = sys.modules["torch._C"].StorageBase
    _, _, *words = (ctypes.c_size_t * 5).from_address(inert.field(base, "_cdata", storage))
    return tuple(None if word == words[0] else word for word in words)
