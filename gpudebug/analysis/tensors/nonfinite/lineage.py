"""Follows NaN and inf from call to call, to tell those that make them from those that pass them on.

Each buffer that holds one carries a taint, which names its origin. Calls come in execution order.
"""

import cmath
import itertools
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gpudebug.analysis.tensors.nonfinite import evidence
from gpudebug.analysis.tensors.nonfinite.calls import (
    INF,
    NAN,
    MeasuredCall,
    Reading,
    Role,
    Tensor,
    fingerprint,
)
from gpudebug.analysis.tensors.nonfinite.operations import family, fills
from gpudebug.analysis.tensors.nonfinite.origins import Cause, Origin, describe_place
from gpudebug.store.tables.tensors import UNINITIALISED, shape_text
from gpudebug.store.tensors.dtypes import dtype_name

T = TypeVar("T")
MAX_BUFFERS = 50_000
MAX_ORIGINS = 200
MAX_ROUTE = 4
_BLAME = [Cause.PRODUCED, Cause.INTERNAL, Cause.INPUT, Cause.UNINITIALISED, Cause.ASKED]


class Taint(NamedTuple):
    """Marks a buffer that holds NaN or inf with the origin of those values."""

    origin: Origin
    route: tuple[str, ...] = ()  # the first calls that passed it on


@dataclass(slots=True)
class _Blank:
    """A buffer from `empty` that is not yet known to be filled."""

    origin: Origin
    unwritten_bytes: int


class Lineage:
    """Takes calls in execution order, and collects the origins of their NaN and inf."""

    def __init__(self) -> None:
        self.origins: dict[int, Origin] = {}  # those worth reporting
        self.found_nan = False  # a call has produced one, so the search is over
        self._taints: dict[str, OrderedDict[Hashable, Taint]] = {
            NAN: OrderedDict(),
            INF: OrderedDict(),
        }
        self._blanks: OrderedDict[Hashable, _Blank] = OrderedDict()
        self._latest: dict[str, Origin] = {}  # by kind, the last to be produced
        self._listed_at: dict[Hashable, Origin] = {}  # the first at each site
        self._ids = itertools.count()
        self._news: list[Origin] = []

    def add(self, call: MeasuredCall) -> list[Origin]:
        """Marks uninitialised tensors, and returns the entries of `origins` that changed."""
        if call.role is Role.ALLOCATE:
            self._allocate(call)
            return []
        if self._blanks:
            self._follow_blanks(call)
        if any(_nonfinite(tensor) for tensor in (*call.inputs, *call.outputs)) or any(
            tensor.reading.statistics is None for tensor in call.outputs
        ):
            self._confirm(call)
            carried = {kind: self._carried(call, kind) for kind in (INF, NAN)}
            for slot, output in enumerate(call.outputs):
                if not _is_view(output, call):
                    for kind in (INF, NAN):
                        self._judge(call, slot, kind, carried)
        for output in call.outputs:
            if output.written and output.whole and output.reading.statistics:
                for kind, taints in self._taints.items():
                    if taints and not output.count(kind):
                        taints.pop(output.buffer, None)
        news, self._news = self._news, []
        return news

    def _allocate(self, call: MeasuredCall) -> None:
        for slot, output in enumerate(call.outputs):
            output.note = UNINITIALISED
            origin = self._origin(call, "output", slot, NAN, Cause.UNINITIALISED)
            if output.size:
                _remember(self._blanks, output.buffer, _Blank(origin, output.nbytes))

    def _follow_blanks(self, call: MeasuredCall) -> None:
        garbage = {}
        for tensor in call.inputs:
            if tensor.buffer in self._blanks:
                tensor.note, garbage[tensor.buffer] = UNINITIALISED, tensor
        for output in call.outputs:
            if not (blank := self._blanks.get(output.buffer)):
                continue
            before = garbage.get(output.buffer)
            if before is None or (call.role is Role.KERNEL and _filled(before, output)):
                blank.unwritten_bytes -= output.nbytes
            elif output.written and not _nonfinite(output):
                blank.unwritten_bytes -= output.nbytes if output.whole else 0
            else:
                output.note = UNINITIALISED
            if blank.unwritten_bytes <= 0:
                del self._blanks[output.buffer]
                if before is not None:  # its earlier contents are not a cause
                    before.reading = Reading()

    def _confirm(self, call: MeasuredCall) -> None:
        """Before a call is blamed, checks that untraced code has not changed its inputs."""
        if self.found_nan or not any(self._suspects(call, kind) for kind in (NAN, INF)):
            return
        for tensor in call.inputs:
            if tensor.values and tensor.reading.statistics and tensor.size:
                tensor.reading.statistics = tensor.values.statistics()

    def _suspects(self, call: MeasuredCall, kind: str) -> bool:
        place = (call.op, call.module, call.filename, call.lineno)
        return (
            any(tensor.count(kind) for tensor in call.outputs[: call.private_from])
            and not any(tensor.count(kind) for tensor in call.inputs)
            and not any(_is(value, kind) for value in call.constants)
            and (kind, Cause.PRODUCED, *place) not in self._listed_at
        )

    def _carried(self, call: MeasuredCall, kind: str) -> Taint | None:
        """The taint of this kind among the inputs that is the most likely cause."""
        found = []
        for slot, tensor in enumerate(call.inputs):
            taint = self._taints[kind].get(tensor.buffer)
            if tensor.reading.statistics is None:
                found += [taint] if taint else []
            elif tensor.count(kind):
                if taint is None and tensor.buffer in self._blanks:
                    taint = Taint(self._blanks[tensor.buffer].origin)
                else:
                    taint = taint or Taint(self._came_in(call, "input", slot, kind))
                    _remember(self._taints[kind], tensor.buffer, taint)
                found.append(taint)
        for origin in (taint.origin for taint in found):
            if origin.cause is Cause.INTERNAL and origin.formula != call.formula:
                origin.cause = Cause.PRODUCED  # it was not masked after all
                self._alarm(origin)
        return min(found, key=_rank, default=None)

    def _judge(
        self, call: MeasuredCall, slot: int, kind: str, carried: dict[str, Taint | None]
    ) -> None:
        output, taint = call.outputs[slot], carried[kind]
        if output.reading.statistics is None:
            if taint and output.written:
                self._taint(output, kind, taint)
            return
        if not output.count(kind):
            return
        if call.private_from is not None and slot >= call.private_from:
            taint = Taint(self._origin(call, "output", slot, kind, Cause.ASKED))
        elif taint and not _makes_more(call, output, kind):
            self._spread(taint.origin, call, kind)
            if kind == INF and len(taint.route) <= MAX_ROUTE:
                step = describe_place(call.op, call.filename, call.lineno, call.module)
                if step not in taint.route:
                    taint = Taint(taint.origin, (*taint.route, step))
        else:
            taint = Taint(self._explain(call, slot, kind, carried[INF] if kind == NAN else None))
        self._taint(output, kind, taint)

    def _explain(self, call: MeasuredCall, slot: int, kind: str, parent: Taint | None) -> Origin:
        """The origin of non-finite values in an output that the inputs do not account for."""
        scalars = [value for value in call.constants if _is(value, kind)]
        output = call.outputs[slot]
        if call.role is Role.LOAD and not call.inputs:
            return self._came_in(call, "output", slot, kind)
        if scalars:
            if call.spelled or fills(call.op) or scalars == [-cmath.inf]:
                return self._origin(call, "output", slot, kind, Cause.ASKED)
            if kind in self._latest:  # it has been through `float()`
                return self._latest[kind]
            origin = self._came_in(call, "output", slot, kind)
            origin.reason = f"the Python number {scalars[0]}"
            self._spread(origin, call, kind)
            return origin
        if not call.inputs_known:
            if fills(call.op) or (_only_negative_inf(output, kind) and family(call.op) != "log"):
                return self._origin(call, "output", slot, kind, Cause.ASKED)
            if kind in self._latest:
                return self._latest[kind]
            parent = Taint(self._latest[INF]) if INF in self._latest else None
        elif call.foreign or any(_unmeasured(tensor) for tensor in call.inputs):
            return self._came_in(call, "output", slot, kind)
        return self._produced(call, slot, kind, parent)

    def _produced(self, call: MeasuredCall, slot: int, kind: str, parent: Taint | None) -> Origin:
        cause = Cause.PRODUCED if call.formula is None else Cause.INTERNAL
        origin = self._origin(call, "output", slot, kind, cause)
        origin.spread, origin.formula = True, call.formula
        if parent:
            origin.parent, origin.route = parent.origin, parent.route
        if self._is_news(origin):
            evidence.gather(origin, call)
        elif first := self._listed_at.get(origin.site):
            origin.reason = first.reason
        if cause is Cause.PRODUCED:
            self._alarm(origin)
        return origin

    def _came_in(self, call: MeasuredCall, io: str, slot: int, kind: str) -> Origin:
        tensor = (call.inputs if io == "input" else call.outputs)[slot]
        typed = call.spelled and call.role is Role.LOAD and (kind == INF or tensor.size == 1)
        asked = typed or (fills(call.op) and tensor.size == 1) or _only_negative_inf(tensor, kind)
        origin = self._origin(call, io, slot, kind, Cause.ASKED if asked else Cause.INPUT)
        if not asked and self._is_news(origin):
            self._list(origin)
        return origin

    def _spread(self, origin: Origin, call: MeasuredCall, kind: str) -> None:
        moves = call.role is Role.LOAD or family(call.op) == "cast"
        if origin.spread or moves or origin.cause is Cause.ASKED:
            return
        origin.spread = True
        origin.route = (describe_place(call.op, call.filename, call.lineno, call.module),)
        if origin.cause is Cause.UNINITIALISED:
            origin.kind = kind
        if origin.origin_id in self.origins or self._is_news(origin):
            self._list(origin)

    def _alarm(self, origin: Origin) -> None:
        self._latest[origin.kind] = origin
        first_nan = origin.kind == NAN and not self.found_nan
        self.found_nan |= first_nan
        if first_nan or self._is_news(origin):
            if origin.parent and origin.parent.origin_id not in self.origins:
                self._list(origin.parent)
            self._list(origin)

    def _is_news(self, origin: Origin) -> bool:
        room = MAX_ORIGINS if origin.cause in _BLAME[:2] else MAX_ORIGINS // 2
        return len(self.origins) < room and origin.site not in self._listed_at

    def _list(self, origin: Origin) -> None:
        self._listed_at.setdefault(origin.site, origin)
        self.origins[origin.origin_id] = origin
        self._news.append(origin)

    def _taint(self, output: Tensor, kind: str, taint: Taint) -> None:
        elsewhere = None if output.whole else self._taints[kind].get(output.buffer)
        _remember(self._taints[kind], output.buffer, min(taint, elsewhere or taint, key=_rank))

    def _origin(self, call: MeasuredCall, io: str, slot: int, kind: str, cause: Cause) -> Origin:
        tensor = (call.inputs if io == "input" else call.outputs)[slot]
        found = tensor.reading.statistics
        index = -1 if found is None else found.first_nan if kind == NAN else found.first_inf
        place = (call.call_id, io, slot, call.op, call.module, call.filename, call.lineno)
        form = (dtype_name(tensor.dtype), shape_text(tensor.shape))
        count = tensor.count(kind) if index >= 0 else 0
        return Origin(next(self._ids), kind, cause, *place, *form, count, index)


def _nonfinite(tensor: Tensor) -> bool:
    found = tensor.reading.statistics
    return found is not None and bool(found.nan_count or found.posinf_count or found.neginf_count)


def _is(value: complex, kind: str) -> bool:
    return not isinstance(value, int) and (cmath.isnan if kind == NAN else cmath.isinf)(value)


def _is_view(output: Tensor, call: MeasuredCall) -> bool:
    return not output.written and any(t.buffer == output.buffer for t in call.inputs)


def _only_negative_inf(tensor: Tensor, kind: str) -> bool:
    """Whether -inf is the only non-finite value. Such data is assumed to be a mask."""
    found = tensor.reading.statistics
    return kind == INF and found is not None and not found.posinf_count


def _unmeasured(tensor: Tensor) -> bool:
    return tensor.reading.statistics is None and tensor.note != UNINITIALISED


def _filled(before: Tensor, after: Tensor) -> bool:
    """Whether a kernel's argument can be taken as all written, rather than as partly garbage.

    A pool hands a rerun the block that holds the last run's result, so no change counts as written.
    """
    if not _nonfinite(after) or any(after.count(kind) > before.count(kind) for kind in (NAN, INF)):
        return True
    return fingerprint(before.reading.statistics) == fingerprint(after.reading.statistics)


def _makes_more(call: MeasuredCall, output: Tensor, kind: str) -> bool:
    """Whether an elementwise call gave more non-finite values than it was given."""
    if call.role is not Role.ELEMENTWISE:
        return False
    given = 0
    for tensor in call.inputs:
        if (found := tensor.reading.statistics) is None:
            return False
        count = tensor.count(kind)
        if kind == INF and family(call.op) in ("exp", "log"):  # neither keeps -inf infinite
            count = found.posinf_count
        given += count * max(1, output.size // max(1, tensor.size))
    return output.count(kind) > given


def _rank(taint: Taint) -> tuple[int, int]:
    return _BLAME.index(taint.origin.cause), taint.origin.origin_id


def _remember(entries: OrderedDict[Hashable, T], key: Hashable, value: T) -> None:
    entries[key] = value
    entries.move_to_end(key)
    if len(entries) > MAX_BUFFERS:
        entries.popitem(last=False)
