"""The idle blocks inside a CuPy pool. They belong to a stream, and to a segment of the driver's."""

import gc
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FreeBlock:
    stream: int
    nbytes: int
    segment_address: int
    segment_bytes: int


def free_blocks(pool: Any) -> list[FreeBlock]:
    """`pool` is a SingleDeviceMemoryPool. This makes no CUDA call."""
    return [
        FreeBlock(stream, chunk.size, chunk.mem.ptr, chunk.mem.size)
        for stream, arena in arenas(pool).items()
        for chunk in _chunks(pool, stream, arena)
    ]


def arenas(pool: Any) -> dict[int, Any]:
    """By stream: CuPy's list of its idle blocks. A per-thread default stream is negative."""
    found = {}
    for part in gc.get_referents(pool):
        for stream, entry in list(part.items()) if type(part) is dict else ():
            arena = entry() if isinstance(entry, weakref.ref) else entry
            if type(arena).__name__ == "_Arena":
                found[stream] = arena
    return found


def _chunks(pool: Any, stream: int, arena: Any) -> Iterator[Any]:
    if hasattr(pool, "_debug_arena_get_index"):
        yield from (chunk for _, chunk in pool._debug_arena_get_index(stream))
        return
    for bins in gc.get_referents(arena):  # CuPy 13: a list of sets, by size
        for chunks in list(bins) if type(bins) is list else ():
            yield from list(chunks or ())
