"""What gpudebug needs from an array library: a description, and an adapter to the process."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    import pandas as pd

    from gpudebug.capture.probe import Probe
    from gpudebug.heap.graph import Graph
    from gpudebug.heap.handle import Handle, Part

Row = dict[str, Any]


class PoolCounters(NamedTuple):
    device: str
    used_bytes: int
    reserved_bytes: int


@dataclass(frozen=True)
class SearchResult:
    """What a search of the heap has found by the time that a library describes its pools."""

    graph: "Graph"
    buffers: "pd.DataFrame"  # every library's, on the GPUs
    pools: list[Row]  # of the libraries before this one
    failed: Any  # an allocator that has just failed, or None


class Adapter:
    """Looks at one library in the running process. Each method's default says "nothing".

    The methods are called whether or not the user has imported the library. Only
    `allocate_for_trial` may import it, and none but that may create a CUDA context.
    """

    # Records its allocations.
    memory_probe: ClassVar["type[Probe] | None"] = None
    # Records its copies between host and GPU, and its waits.
    transfer_probe: ClassVar["type[Probe] | None"] = None
    # Notes what those allocations are for.
    role_probe: ClassVar["type[Probe] | None"] = None
    # Measures the tensors of its calls, where the call tracer does not see them.
    tensor_probe: ClassVar["type[Probe] | None"] = None
    # Its checks under %%check_gpu.
    check_probes: ClassVar[tuple["type[Probe]", ...]] = ()
    # Watches the steps of training.
    training_probe: ClassVar["type[Probe] | None"] = None
    # True if its C++ side holds its arrays' Python objects, so that "held by C code" says little.
    holds_its_own_arrays: ClassVar[bool] = False

    # Arrays and buffers.

    def untracked_types(self) -> tuple[type, ...]:
        """Types that stand for memory, and whose objects the garbage collector does not list."""
        return ()

    def caches(self) -> dict[str, tuple[type, ...]]:
        """The types that make up each cache that a release may clear, by the cache's name."""
        return {}

    def handles(self, graph: "Graph") -> Iterable["Handle"]:
        """The library's objects that keep memory alive."""
        return ()

    def origins(self) -> Iterable[Row]:
        """Where its live arrays were made, if it keeps that itself.

        A row has the address that recordings use, nbytes, filename, lineno, source and call.
        """
        return ()

    def parts(self, graph: "Graph") -> dict[int, "Part"]:
        """By node, the objects that the library has a better name for than the shortest path."""
        return {}

    # Pools and counters.

    def counters(self) -> Iterable[PoolCounters]:
        """Any thread may call this at any time, so it makes no CUDA call."""
        return ()

    def uses_gpu(self) -> bool:
        """Like `counters`, this makes no CUDA call."""
        return any(pool.reserved_bytes for pool in self.counters())

    def pool_states(self, found: SearchResult) -> Iterable[Row]:
        """A row of POOL_STATES for each pool that holds memory or has just failed."""
        return ()

    def scattered_pools(self, least_idle_bytes: int) -> Iterable[Row]:
        """The rows of pools whose idle blocks are spread over streams. It needs no search."""
        return ()

    def device_memory(self, device: str) -> tuple[int, int] | None:
        """The free and the total bytes of a GPU for which NVML has no figures."""
        return None

    # Release.

    def prepare_release(self, graph: "Graph", stale_caches: list[Any]) -> "ReleaseSteps":
        """`stale_caches` are the parts of any library's `caches` that alone keep some buffer."""
        return ReleaseSteps()

    # `gpudebug doctor`.

    def allocate_for_trial(self, nbytes: int) -> object:
        """Imports the library, and makes an array as a user would."""
        raise NotImplementedError


class ReleaseSteps(NamedTuple):
    """They run once the search has let go of its objects, with a garbage collection between."""

    clear_caches: Callable[[], object] = lambda: None
    return_idle_blocks: Callable[[], object] = lambda: None


@dataclass(frozen=True, kw_only=True)
class Library:
    """Titles and advice. They are plain data, so that a loaded file needs no library."""

    name: str  # its module, and its value in the `allocator` column
    title: str
    adapter: Callable[[], Adapter] = Adapter

    # What its pools are like.
    has_several_pools: bool = False  # on one device
    records_segments: bool = False  # and with each failure, how much the device had free
    limit_error: str = ""  # a regular expression for an error that says that a limit was hit
    never_shrinks: bool = False

    model_call: str = ""  # the end of the name of the file through which a model is called

    # Next steps for a verdict.
    raise_limit: str = "raise the limit"
    copy_method: str = ".copy()"
    share_pool: str = ""  # where it never shrinks, and another library needs its idle bytes
    count_usage: str = ""  # where its pool has no counter
    stop_preallocating: str = ""  # the setting, where its pool takes most of a GPU at once
    shrink_call: str = ""  # where its pool can be read only after a failed call has unwound

    # For `gpudebug doctor`.
    needs_gpu: bool = True
    install: str = ""  # `{cuda}` stands for CUDA's major version
    recommended: bool = False  # on a machine with a GPU
    has_rival_wheels: bool = False  # which install the same module, and break each other
    without_gpu: str = ""  # what still works


def pool_state(device: str, allocator: str, memory: str, used: int, reserved: int) -> Row:
    """The columns of POOL_STATES that every pool has."""
    space = {"device": device, "allocator": allocator, "memory": memory}
    return {**space, "used_bytes": used, "reserved_bytes": reserved, "counted": True}


def bytes_by_space(buffers: "pd.DataFrame") -> dict[Any, int]:
    """The buffers' total size, by device and kind of memory."""
    totals = buffers.groupby(["device", "memory"])["nbytes"].sum()
    return {key: int(nbytes) for key, nbytes in totals.items()}
