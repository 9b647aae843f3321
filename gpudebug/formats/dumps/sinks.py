"""Where a builder puts chunks: in memory that grows without moving its bytes, or in a file."""

import errno
import mmap
import os
import secrets
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpudebug.formats.dumps.container import ALIGNMENT, LENGTH_BYTES
from gpudebug.store.tensors.payload import file_bytes

_HUGE_PAGE = 2 << 20


class MemorySink:
    """Collects chunks in an anonymous mapping, so that each is copied only once."""

    def __init__(self) -> None:
        self._map = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self._shift: int | None = None

    def reserve(self, nbytes: int) -> None:
        needed = nbytes + ALIGNMENT
        if needed <= len(self._map):
            return
        if needed < 2 * _HUGE_PAGE:
            self._map.resize(needed)
            return
        # The kernel aligns a mapping of whole huge pages, and then moves it without splitting them.
        self._map.resize(needed + -needed % _HUGE_PAGE)
        with suppress(OSError):  # a kernel without huge pages is only slower
            self._map.madvise(mmap.MADV_HUGEPAGE)

    def write(self, offset: int, chunk: NDArray[np.uint8]) -> None:
        if self._shift is None:
            # Where the header's length is the first thing seen, align the payload that follows.
            length = int.from_bytes(chunk[:LENGTH_BYTES].tobytes(), "little") if offset == 0 else 0
            self._shift = -(LENGTH_BYTES + length) % ALIGNMENT
        self.reserve(offset + len(chunk))
        np.frombuffer(self._map, np.uint8, len(chunk), self._shift + offset)[:] = chunk

    def read_start(self, nbytes: int) -> bytes:
        return self._map[self._shift : (self._shift or 0) + nbytes]

    def finish(self, nbytes: int) -> NDArray[np.uint8]:
        return np.frombuffer(self._map, np.uint8, nbytes, self._shift or 0)

    def discard(self) -> None:
        self._map.close()


class FileSink:
    """Collects chunks in a file, which appears at `path` when the dump is complete.

    No descriptor stays open between chunks.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._partial = self._path.with_name(f".{secrets.token_hex(8)}.partial")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._partial.touch(exist_ok=False)
        self._remove_partial = weakref.finalize(self, self._partial.unlink, missing_ok=True)

    def reserve(self, nbytes: int) -> None:
        # Refuse at once what can never fit. A dump that nearly fits fails when it is written.
        disk = os.statvfs(self._partial)
        room = disk.f_bavail * disk.f_frsize + self._partial.stat().st_size
        if disk.f_blocks and nbytes > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write(self, offset: int, chunk: NDArray[np.uint8]) -> None:
        descriptor = os.open(self._partial, os.O_WRONLY)
        try:
            done = 0
            while done < len(chunk):
                done += os.pwrite(descriptor, chunk[done:].data, offset + done)
        finally:
            os.close(descriptor)

    def read_start(self, nbytes: int) -> bytes:
        with self._partial.open("rb") as file:
            return file.read(nbytes)

    def finish(self, nbytes: int) -> NDArray[np.uint8]:
        data = file_bytes(self._partial)
        self._partial.replace(self._path)
        return data

    def discard(self) -> None:
        self._remove_partial()
