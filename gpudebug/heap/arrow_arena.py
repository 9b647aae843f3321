"""Keeps our own tables from taking a gibibyte of a limited address space.

At its first use, Arrow's allocator reserves that much for good, or 128 MiB if it is refused.
Its setting for the size is read only when the library is loaded.
"""

import mmap
from contextlib import suppress

import pyarrow as pa

from gpudebug.heap import states

_ARENA_BYTES = 1 << 30
_LEFT_FREE_BYTES = 900 << 20  # too little for the arena, but other threads can go on
_FLAGS = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)


def start_small() -> None:
    """Makes that first use while most of the room is taken. Without a limit it does nothing."""
    pool = pa.default_memory_pool()
    if pool.backend_name != "mimalloc" or pool.max_memory():
        return
    rooms = [row["limit_bytes"] - row["limited_bytes"] for row in states.host_limits()]
    if (room := min(rooms, default=0)) >= _ARENA_BYTES:
        with suppress(OSError, MemoryError), mmap.mmap(-1, room - _LEFT_FREE_BYTES, _FLAGS):
            pa.allocate_buffer(1)
