"""How another probe watches the arrays that go into and come out of traced calls."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.effects import leaves
from gpudebug.capture.calls.memory import is_array
from gpudebug.store.calls import Site, Target


@dataclass(slots=True)
class Operand:
    """A NumPy or CuPy array, or a NumPy scalar. Keep no reference to it past the call."""

    array: Any  # None in `after`, if `reusable`
    object_id: int  # in the call log; -1 for a scalar that no traced call made
    storage: int  # shared by the views of one buffer; -1 for a scalar
    version: int  # the same id and version mean the same contents, as far as the tracer can tell
    written: bool = False  # an in-place target or `out=`: an input whose contents are replaced
    # A temporary whose memory NumPy may take for the result. Holding it would stop that, and so
    # change the cell's allocations: look at it, or copy it, in `before`.
    reusable: bool = False
    # In a tuple that the log follows as a whole, such as a SciPy result: its id, and the position.
    home: tuple[int, int] | None = None


@dataclass(slots=True)
class ObservedCall:
    """One call as an `Observer` sees it. `before` and `after` get the same object."""

    call_id: int
    target: Target
    site: Site
    inputs: list[Operand]  # in the order of the arguments, containers flattened
    function: Any  # the ufunc, kernel or other callable; None for an operator or indexing
    args: list[Any]  # a method's receiver comes first; in `after`, reusable inputs are None
    kwargs: dict[str, Any]
    on_device: bool  # some input is a CuPy array, or the function is CuPy's
    outputs: list[Operand] = field(default_factory=list)  # in `after`: results, then written inputs
    state: Any = None  # for the observer to keep data from `before` to `after`


class Observer(Protocol):
    """Sees each traced call before and after it runs.

    It is called in the calling thread, with allocation capture muted and tracing paused. A
    `GpudebugError` from it is raised in the user's frame, with none of ours beneath it. Any other
    exception becomes a note, and ends the observing.
    """

    def before(self, call: ObservedCall) -> None:
        """The call and its inputs are on disk, and it is about to run."""

    def after(self, call: ObservedCall) -> None:
        """The call has returned. This is not called if it raised."""


def operands(
    values: Iterable[Any], written: Iterable[Any] = (), reusable: Iterable[Any] = ()
) -> list[Operand]:
    """The arrays and NumPy scalars among these values, and in the containers among them."""
    written_ids, reusable_ids = set(map(id, written)), set(map(id, reusable))
    values = list(values)
    homes = {
        id(item): (entry[0], position)
        for value in values
        if isinstance(value, tuple) and (entry := _taps.find(value))
        for position, item in enumerate(leaves([value]))
    }
    return [
        Operand(
            array,
            *(_taps.find(array) or (-1, -1, 0))[:3],
            id(array) in written_ids,
            id(array) in reusable_ids,
            homes.get(id(array)),
        )
        for array in leaves(values)
        if is_array(array) or isinstance(array, np.generic)
    ]
