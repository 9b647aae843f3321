"""Looks at JAX's arrays without keeping them alive, waiting for them or changing them."""

import sys
import threading
import weakref
from itertools import chain
from operator import attrgetter, call, methodcaller
from types import CodeType
from typing import Any, NamedTuple

from gpudebug.libraries.jax import devices

Ref = weakref.ReferenceType[Any]
Frames = tuple[list[CodeType], list[int]]  # innermost first: code, and its instruction's offset

# Above every real address, so that a key is never taken for one.
_FIRST_KEY = 1 << 62
_FACTS = attrgetter("traceback", "sharding")
_SIZE = methodcaller("on_device_size_in_bytes")
_THREAD_START = threading.Thread._bootstrap.__code__  # type: ignore[attr-defined]


class Shard(NamedTuple):
    """The part of an array that lies on one of this process's devices."""

    space: devices.Space
    nbytes: int
    # Stands for its address in recordings, as the real one is known only once it is computed.
    key: int


class Array(NamedTuple):
    """What is known of an array as soon as it has been asked for."""

    ref: Ref
    traceback: Any  # where it was made, or None. It holds code, and no frame.
    shards: list[Shard]
    is_spread: bool  # over several devices


class Failed(Exception):
    """The array's computation has failed, so it has no memory."""


def array_type() -> type:
    kind: type = sys.modules["jax._src.array"].ArrayImpl
    return kind


def live_refs() -> list[Ref]:
    """Of all that are neither deleted nor donated, the oldest first.

    No step of Python comes between the list of arrays and its end, so no other thread runs while
    they are held. An array has only one such reference, which therefore stands for it.
    """
    arrays = chain.from_iterable(map(methodcaller("live_arrays"), devices.backends()))
    return list(map(weakref.ref, arrays))[::-1]


def describe(ref: Ref) -> Array | None:
    """None for one that has gone, or that has no memory in this process."""
    try:
        traceback, sharding = _read(ref, _FACTS)
        identity, total_bytes = _read(ref, id), _read(ref, _SIZE)
    except (AttributeError, RuntimeError):
        return None
    count = len(sharding._device_assignment)
    shards = [
        Shard(
            devices.space_of(device, sharding.memory_kind),
            total_bytes // count,
            # An id is soon used again, but seldom by the same line.
            _FIRST_KEY | hash((identity, traceback, at)) % _FIRST_KEY,
        )
        for at, device in enumerate(sharding._addressable_device_assignment)
    ]
    return Array(ref, traceback, shards, count > 1) if shards and total_bytes else None


def _read(ref: Ref, getter: Any) -> Any:
    """`getter(ref())`, with no chance for another thread to run while the array is held."""
    return next(map(getter, map(call, [ref])))


def frames_of(traceback: Any) -> Frames:
    return ([], []) if traceback is None else traceback.raw_frames()


def is_main_threads(frames: Frames) -> bool:
    return bool(frames[0]) and frames[0][-1] is not _THREAD_START


def in_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def addresses(array: Array) -> list[int] | None:
    """By shard, or None until it has been computed. Raises `Failed`.

    For a moment this lends the buffer, and a call that donates it just then would fail. So ask
    only in the main thread, about its own arrays.
    """
    whole = array.ref()
    try:
        if whole is None or not whole.is_ready():
            return None
        whole.block_until_ready()  # it raises where asking for the address would abort the process
        if not array.is_spread:
            return [whole.unsafe_buffer_pointer()]
        # The array itself would keep its shards' objects, and `jax.live_arrays()` would list them.
        return [shard.unsafe_buffer_pointer() for shard in whole.clone()._arrays]
    except (RuntimeError, ValueError):
        raise Failed from None
