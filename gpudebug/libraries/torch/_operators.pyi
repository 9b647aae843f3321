import array
from types import CodeType
from typing import Any

from numpy.typing import NDArray

from gpudebug.capture._recorder import Recorder
from gpudebug.libraries.torch.storages import InMemory, Storage

def stack_key(method: CodeType, /) -> int:
    """A hash of each frame's running instruction, and of `self` in the frames of this method."""

def is_mapped(low: int, high: int, /) -> bool:
    """Whether all this host memory can be read now. False too if it is over 1 GiB."""

class Check:
    """An operator whose inputs were plainly healthy. It keeps none of its tensors alive."""

    state: tuple[Any, int, int, bool, bool]
    time_ns: int

    def end(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, /) -> bool:
        """Returns whether its outputs are so too. It has then been counted and listed."""

    def formers(self) -> dict[int, tuple[tuple[Any, ...], NDArray[Any] | None]]:
        """By id, each input that it overwrote: its statistics, and a copy if that fitted."""

    def places(self) -> tuple[list[InMemory], list[InMemory]]:
        """Of its inputs, and of its outputs."""

class Watch:
    """Follows the writes to storages, and checks the operators that need no more than a pass."""

    def __init__(
        self,
        tensor_type: type,
        parameter_type: type,
        dtypes: dict[Any, Any],
        measure_bfloat16: tuple[Any, ...],
        storages: dict[int, Storage],
        most_copied_bytes: int,
        counts: array.array[int],
        origin_ns: int,
        /,
    ) -> None: ...
    def begin(
        self,
        tensors: tuple[tuple[int, str, bool, bool], ...],
        indexing: bool,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        place: int | None,
        state: tuple[Any, ...],
        /,
    ) -> Check | None:
        """None unless the inputs are finite, on the host, and in storages that are not followed.

        The first two are the `Operator`'s. Without a `place`, it is not listed. `state` is the
        first fields of a `Run`.
        """

    def stamp(self, storage: Any, counter: int = -1, /) -> int:
        """It changes with each write, and if `counter`, PyTorch's own, has changed."""

    def note_write(self, storage: Any, /) -> None: ...
    def open(self, path: bytes, recorder: Recorder, /) -> None:
        """Creates the file of rows."""

    def close(self) -> None: ...
    def listed_bytes(self) -> int: ...
