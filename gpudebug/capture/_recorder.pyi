"""The per-event path. Muting, the current call and pool ids are shared by all recorders."""

from collections.abc import Callable

class Recorder:
    """Writes one recording's events, lanes, stacks and reserved bytes to a folder."""

    origin_ns: int  # `time.monotonic_ns()` at time 0
    event_count: int
    dropped: int
    error: int  # the errno that stopped the log, or 0
    def __init__(self, folder: str, outer_frames: int) -> None: ...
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

    def record_reserved(self, pool_id: int, reserved_bytes: int, /) -> None: ...
    def filenames(self) -> list[str]:
        """The file of each code object that has been in a stack, in order of appearance."""

    def add_sink(self, fd: int, pool_id: int, /) -> None:
        """Writes each later event of this pool to `fd` as an RMM log row, before it returns."""

    def close(self) -> None: ...

def new_pool_id() -> int: ...
def mute() -> None:
    """Until the matching `unmute`, this thread's allocations, and their frees, go unrecorded."""

def unmute() -> None: ...
def set_call(call_id: int, /) -> int:
    """Tags this thread's events with a call (-1: none), and returns the tag that it replaces."""
