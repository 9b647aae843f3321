"""The per-event path. Muting, the current call and pool ids are shared by all recorders."""

from types import CodeType
from typing import Any

import numpy as np
from numpy.typing import NDArray

OVER_BUDGET: int  # in place of an errno: the bound refused a write

class Recorder:
    """Writes one recording's events, lanes, stacks and reserved bytes to a folder."""

    origin_ns: int  # `time.monotonic_ns()` at time 0
    event_count: int  # with those that were folded
    dropped: int
    error: int  # the errno that stopped the log, or 0
    boundary: CodeType | None
    bound_bytes: int  # the most that the folder may hold
    used_bytes: int
    uncounted_file_bytes: int  # that PyTorch has mapped since, and that are in no block
    # What was given up to stay within the bound.
    thinned_reserved: bool
    merged_lanes: bool
    merged_transfers: bool
    shortened_stacks: bool
    lost_frames: bool
    def __init__(self, folder: bytes, boundary: CodeType | None, /) -> None:
        """A stack ends below the innermost frame that runs `boundary`."""

    def codes_since(self, first: int, /) -> list[CodeType]:
        """Those that have been in a stack, in order of appearance."""

    def set_bound(self, bound_bytes: int, /) -> None: ...
    def spend(self, nbytes: int, essential: bool, /) -> bool:
        """Counts bytes that are about to be written, or returns False if they do not fit.

        Only what is essential may use the last quarter of the bound. Negative bytes are given back.
        """

    def group_pool(self, pool_id: int, by_label: int, by_space: int, by_device: int, /) -> None:
        """Names the first pool of each group that this one is in. Folding keeps their peaks."""

    def watch_cupy_transfers(
        self, folder: bytes, capsules: dict[str, object], functions: dict[str, object], /
    ) -> list[str]:
        """Hooks the compiled modules whose paths begin with `folder`, or raises LookupError.

        Returns the names of the functions whose calls from Python it cannot see.
        """

    def unwatch_cupy_transfers(self) -> None: ...
    def watch_torch_transfers(self, copying: str, second: str, third: str, /) -> None:
        """Comes after `hook_torch`. Raises LookupError if the first library cannot be hooked."""

    def unwatch_torch_transfers(self) -> None: ...
    def import_events(self, records: NDArray[np.uint8], pool_of_lane: NDArray[np.int32], /) -> None:
        """Appends to the log of imported events. Raises OSError once that log has stopped."""

    def fold_imported(self) -> None:
        """Folds that log, if it is due."""

    def record(
        self,
        action: int,
        pool_id: int,
        address: int,
        nbytes: int,
        requested_bytes: int,
        stream: int,
        /,
    ) -> None:
        """One event, with this thread's id, stack and call. Muting applies."""

    def stack_id(self, codes: list[CodeType], offsets: list[int], /) -> int:
        """Of a stack that ran earlier: the innermost frame first, each with its `f_lasti`."""

    def record_sampled(
        self, action: int, pool_id: int, address: int, nbytes: int, stack_id: int, /
    ) -> None:
        """An event that was noticed afterwards, so it has no thread or call and is never muted."""

    def record_reserved(self, pool_id: int, reserved_bytes: int, /) -> None: ...
    def add_sink(self, fd: int, pool_id: int, suffix: bytes, /) -> None:
        """Writes each later event of this pool to `fd` at once: an RMM log row, then `suffix`."""

    def watch_numpy(self, pool_id: int, /) -> None: ...
    def unwatch_numpy(self) -> None: ...
    def watch_cupy(
        self,
        observer: object,
        targets: list[tuple[str, object]],
        base_memory: type,
        current_stream: object,
        /,
    ) -> None: ...
    def unwatch_cupy(self) -> None: ...
    def cupy_pool_id(self, key: object, device: int, counter: object, /) -> int:
        """Tells the observer of the pool, if it is new."""

    def hook_torch(self, allocating: str, mapping: str, /) -> bool:
        """Takes the file names of the libraries that call `alloc_cpu`, and `mmap`.

        Returns whether the memory comes from malloc, without which older blocks have no size.
        Raises LookupError if the hooks do not fit.
        """

    def watch_torch(self, pool_id: int, shared_pool_id: int, mapped_pool_id: int, /) -> None:
        """Begins to record what the hooks see."""

    def adopt_torch_block(self, address: int, nbytes: int, is_shared: bool, /) -> int | None:
        """Tells the hooks of a live block. Returns a lane for it, if it is older than they are."""

    def adopt_file_part(self, mapping_address: int, address: int, nbytes: int, /) -> int | None:
        """Makes it a block, once. It is recorded, or gets a lane if its mapping is older."""

    def unhook_torch(self) -> None: ...
    def close(self) -> None: ...

class RmmTap:
    upstream: Any
    retired: bool
    listeners: list[tuple[Recorder, int, Any]]  # each with a pool id, and anything
    def __init__(
        self, upstream: object, pool_size: object, on_failure: object, on_revival: object, /
    ) -> None: ...
    def allocate(self, nbytes: int, stream: object, /) -> int: ...
    def deallocate(self, address: int, nbytes: int, stream: object, /) -> None: ...
    def disown(self, address: int, /) -> None:
        """Stops keeping the upstream resource alive for this block."""
    @staticmethod
    def retire(resource: object, /) -> None:
        """Keeps it for good. Its `tap` lets go of the upstream resource after its last block."""
    @staticmethod
    def set_torch_allocate(address: int, /) -> None:
        """Names the C function whose blocks keep no resource alive."""

FRONT_BYTES: int  # of the guard before a padded block

class Padded:
    """Keeps a block alive whose middle the user has. `address` and `nbytes` are what they see."""

    outer: Any  # the MemoryPointer that the wrapped allocator gave
    address: int
    nbytes: int  # as requested
    rear: int  # the bytes of the guard that starts at the requested end
    device: int
    serial: int  # `padded_count()` when it was made

class PaddingAllocator:
    """Stands in for a CuPy allocator. Its blocks are `memory_type(ptr, size, Padded, device)`."""

    __wrapped__: Any
    def __init__(
        self, allocator: object, memory_type: type, pointer_type: type, owner: object, /
    ) -> None:
        """`owner` has `is_retired`, `lift_limit(allocator, padding)` and `had_no_room()`."""

    def __call__(self, nbytes: int, /) -> Any: ...

def unpadded(address: int, nbytes: int, /) -> tuple[int, int]:
    """What the user sees of a block, whether or not it is padded."""

def padding_in(pool_key: object, device: int, /) -> int:
    """How many of a pool's used bytes are guards. The key is a weak reference, or a type."""

def is_padding() -> bool:
    """Whether this thread's allocator is serving an enlarged request."""

def padded_count() -> int: ...

class muted:
    """Keeps this thread's allocations, and their later frees, out of every recording."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

def is_in_numpy_block(address: int, /) -> bool:
    """Whether it lies in a live block of 64 KiB or more that a running recording saw NumPy make."""

def numpy_allocator_name() -> str:
    """Of the data allocator that the user's code gets in this context."""

def torch_calls_seen() -> tuple[int, int]:
    """How many of this thread's allocations, and of its frees, have passed PyTorch's hooks."""

def new_pool_id() -> int: ...
def mute() -> None:
    """Until the matching `unmute`, this thread's allocations, and their frees, go unrecorded."""

def unmute() -> None: ...
def is_muted() -> bool: ...
def set_call(call_id: int, /) -> int:
    """Tags this thread's events with a call (-1: none), and returns the tag that it replaces."""
