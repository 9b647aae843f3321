from types import CodeType
from typing import Any

from numpy.typing import NDArray

from gpudebug.capture._recorder import Recorder
from gpudebug.libraries.torch.storages import Layout, Seen

def stack_key(method: CodeType, /) -> int:
    """A hash of each frame's running instruction, and of `self` in the frames of this method."""

def host_view(layout: Layout, end: int, /) -> NDArray[Any] | None:
    """A read-only array that does not own its memory, or None if it would reach past `end`."""

class Rows:
    """The file of the healthy operators' rows. Once the disk is full, it takes no more."""

    def __init__(self, path: bytes, recorder: Recorder, /) -> None: ...
    def write(
        self,
        call_id: int,
        step: int,
        time_ns: int,
        place: int,
        inputs: list[Seen],
        outputs: list[Seen],
        /,
    ) -> None: ...
    def nbytes(self) -> int: ...
    def close(self) -> None: ...
