"""The per-call path. One tracer runs at a time; the taps call its methods for all that is rare."""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

TAPS: dict[str, Callable[..., Any]]
MOST_KEPT: int  # operands of one call; those of a longer one go through `spread`

# An object's id, its storage's id, version and key.
_Entry = tuple[int, int, int, int]
_Range = tuple[float, float, float]  # a minimum, a maximum and a number of elements

def add_site(form: int, kept: int, keywords: tuple[str, ...], info: object, /) -> int: ...
def start(
    tracer: object, recorder: object, path: bytes, origin_ns: int, max_calls: int, /
) -> None: ...
def halt() -> None:
    """The taps log no more calls. They still check them, and follow objects."""

def close_log() -> int:
    """Later records are dropped. Returns the errno that had stopped the log, or 0."""

def stop() -> None: ...
def write(kind: int, payload: bytes, /) -> None: ...
def remember_constant(value: object, index: int, /) -> None:
    """From now on this very object is logged as that constant, without asking."""

def set_device_array_type(array_type: type, /) -> None: ...
def call_count() -> int: ...
def current_call() -> int: ...
def close_open_call(error: BaseException | None, /) -> None: ...
def untraced_code_runs() -> None: ...
def traced_callable(site: int, function: object, is_exit: bool, /) -> Callable[..., Any]: ...
def track(thing: object, key: int, watched: bool, /) -> _Entry:
    """Objects with one `key` share a storage. A `watched` one is checked for untraced writes."""

def find(thing: object, /) -> _Entry | None: ...
def refresh(thing: object, /) -> _Entry | None:
    """`find`, once the storage has been checked, if untraced code has run since its last use."""

def forget(thing: object, /) -> None: ...
def mark_written(thing: object, /) -> None: ...
def mark_used(thing: object, /) -> None:
    """Its fingerprint is taken anew, as after a write, but its version stays."""

def last_origin() -> int:
    """What `Tracer.origin` answered for the latest untraced call, or -1."""

def origin_of(array: object, /) -> int:
    """The same for the call in which an array was born."""

def watch_births(array_type: type, /) -> None: ...
def was_born(array: object, /) -> bool: ...
def members(key: int, limit: int = ..., /) -> list[Any]:
    """The live objects of a storage, newest first."""

def get_state(key: int, /) -> Any: ...
def set_state(key: int, state: object, partial: bool, /) -> None:
    """`state` lasts as long as the storage. New views of a `partial` one are left to Python."""

def span(array: object, /) -> tuple[int, int, int]:
    """The addresses of a NumPy array's first item, its lowest byte, and the end of its highest."""

def is_owned(array: object, /) -> bool:
    """Whether a NumPy array lies in memory that it, or an array among its bases, allocated."""

def memory(low: int, high: int, /) -> memoryview:
    """Reading it crashes if the memory is gone. borrowed.py knows when it cannot be."""

def copy_memory(address: int, to: object, /) -> None:
    """Fills the buffer `to`. Raises OSError if the memory is gone."""

def start_swapping(tapped: dict[int, CodeType], originals: dict[int, CodeType], /) -> None:
    """Each maps the id of one kind of code to the other. `__code__` now gives originals."""

def swap_code(function: FunctionType, /) -> bool: ...
def stop_swapping() -> None:
    """Every swapped function gets its original code back."""

def start_checking(checker: object, make_twin: object, rows: bytes, counts: object, /) -> None: ...
def stop_checking() -> None: ...
def inspect_with(inspector: object | None, /) -> None:
    """Calls are shown to this `Inspector`, which is asked anew about each place. None ends that."""

def listed_bytes() -> int:
    """The size of the rows that the taps have written to the file `rows`."""

def enclosing() -> tuple[int, int, Any, list[Any] | None] | None:
    """This thread's innermost open check: its place, the id of its frame, its token and events."""

def warned() -> dict[int, list[Any]]:
    """By the id of its place, the events of the last library call there that had any."""

def block(array: object, /) -> tuple[Any, Any, tuple[int, int, int] | None]:
    """The twin, an object that lasts as long as the array's memory, and a stamp of the contents.

    The third is given once, for memory from `empty`: that call's place and id, and the unwritten
    bytes.
    """

def note_written(array: object, /) -> bool:
    """Changes the stamp. Returns whether it is the first write to memory that is older."""

def restamp_all() -> None: ...
def twins() -> list[Any]:
    """What `block` has made for all the memory that is alive."""

def passes() -> int:
    """How many arrays the taps have measured."""

LANE_BYTES: int
LANE_CLAIMS_BYTES: int

def open_lane(lane: object, array_type: type, device: int, memory: tuple[int, ...], /) -> None:
    """`memory` is what `Workspace.share_slot` gave."""

def lane_bytes_used() -> int:
    """Of its claims and records, which lie at the start of its memory."""

def settle_lane(downloaded: object, slot_claim: int, /) -> list[tuple[Any, ...]]:
    """Writes the rows of the lane's healthy calls, and returns the others."""

def fits(arithmetic: int, a: _Range, b: _Range, type_number: int, /) -> bool: ...
def all_tracked() -> list[Any]: ...
def running_code(function: FunctionType, /) -> CodeType: ...
def functions_by_file(is_wanted: Callable[[str], bool], /) -> dict[str, list[FunctionType]]:
    """The live functions of the wanted files, by the file of their code."""
