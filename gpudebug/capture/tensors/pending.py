"""A call that the taps have shown to Python, from its beginning to its end."""

import weakref
from dataclasses import dataclass, field
from typing import Any, Self

from gpudebug.analysis.tensors.nonfinite.calls import Buffer, MeasuredCall, Tensor
from gpudebug.capture.tensors.codes import Trait
from gpudebug.capture.tensors.containers import Part, indexed_by
from gpudebug.capture.tensors.places import Place
from gpudebug.store.calls import Form


@dataclass(slots=True)
class Pending:
    """It holds no container, since pandas counts the references to those."""

    call: MeasuredCall
    place: Place
    is_held: bool  # its arguments may be kept alive until it ends, unlike those of untraced code
    keywords: tuple[str, ...]
    arguments: list[Any] = field(default_factory=list)  # its numbers and text; None for the rest
    has_integers: bool = False  # among its arguments, or in their lists
    written: list[Any] = field(default_factory=list)  # arrays
    region: tuple[Any, ...] | None = None  # of the one that `a[key] = value` writes to
    watched: list[tuple[Tensor, Part]] = field(default_factory=list)  # inputs that may change
    reused: list[Buffer] = field(default_factory=list)  # of temporaries that NumPy may overwrite
    objects: list[Any] = field(default_factory=list)  # that may hold arrays
    aggregated: list[Any] | None = None  # the names of the columns that its keywords pick
    texts: list[Any] = field(default_factory=list)  # the blocks of tables that have no numbers
    receiver: weakref.ref[Any] | None = None  # a container that the call may change
    arrays: list[Any] = field(default_factory=list)  # last first, as a list frees them in reverse

    @classmethod
    def begin(cls, places: list[Place], head: tuple[int, ...], keywords: Any) -> Self:
        """`head` is what `head_of` in checks.c gives."""
        place_id, ordinal, call_id, step, run, time_ns, is_listed, is_held, _ = head
        place = places[place_id]
        call = MeasuredCall(call_id, place.op, place.role, place.filename, place.info.lineno, [])
        call.ordinal, call.step, call.run, call.time_ns = ordinal, step, run, time_ns
        call.listed, call.indexing = bool(is_listed), bool(place.traits & Trait.INDEXES)
        call.wording, call.package, call.scopes = place.wording, place.package, place.scopes
        call.is_entered = place.is_entered
        call.lines = place.info.first_line, place.info.last_line
        call.follows_last = call.foreign = place.scopes[0].partition(".")[0] == "torch"
        return cls(call, place, bool(is_held), keywords or ())

    def changed(self, result: Any) -> Any:
        """The container that the call may have changed, going by what it returned, or None."""
        receiver = self.receiver and self.receiver()
        if receiver is None and self.place.target.form is Form.SETITEM and self.objects:
            receiver = indexed_by(self.objects[0])
        return receiver if result is None or result is receiver else None


def handed_back(events: list[Any] | None) -> list[Buffer]:
    """Among a running call's events, the buffers that its callbacks have returned."""
    return [event for event in events or () if type(event) is Buffer]


def around(outer: Pending | None, events: list[Any] | None) -> list[Buffer]:
    """The buffers that have gone into a running call, or have been handed back to it."""
    return [tensor.buffer for tensor in (outer.call.inputs if outer else ())] + handed_back(events)
