"""Follows NaN and inf from call to call, to tell those that make them from those that pass them on.

Each buffer that holds one carries a taint, which names its origin. Calls come in execution order.
"""

import cmath
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from gpudebug.analysis.tensors.nonfinite import evidence, spreading
from gpudebug.analysis.tensors.nonfinite.blanks import Blank, follow_blanks
from gpudebug.analysis.tensors.nonfinite.calls import (
    INF,
    NAN,
    Buffer,
    MeasuredCall,
    Role,
    Tensor,
    is_number_of,
)
from gpudebug.analysis.tensors.nonfinite.operations import family, fills
from gpudebug.analysis.tensors.nonfinite.origins import Cause, Excuse, Origin, place_of, quoted
from gpudebug.analysis.tensors.nonfinite.taints import (
    Carried,
    Taint,
    infs_behind,
    likeliest,
    rank,
    taints_of,
)
from gpudebug.store.tables.tensors import UNINITIALISED, shape_text
from gpudebug.store.tensors.dtypes import dtype_name

MAX_ORIGINS = 200
MAX_STREAKS = 2_000
MAX_ROUTE = 4
MAX_REACHED = 3
MAX_WIDENINGS = 2
MAX_STEPS = 8


@dataclass(slots=True)
class _Streak:
    """An expression that makes NaN or inf on each turn of a loop has one origin: the first turn."""

    origin: Origin
    run: int
    period: int
    count: int
    is_steady: bool = False  # its count has stayed the same, so a rise is something new


class Lineage:
    """Takes calls in execution order, and collects the origins of their NaN and inf.

    `is_expected(call, input)` says whether the user has asked to ignore what a call gives, or else
    what that input of it holds.
    """

    def __init__(
        self, is_expected: Callable[[MeasuredCall, Tensor | None], bool] = lambda *_: False
    ) -> None:
        self.origins: dict[int, Origin] = {}  # those worth reporting
        self.found_nan = False  # a call has produced one
        self.nonfinite_calls = 0
        self.last_seen: dict[str, Taint] = {}  # by kind, in any call
        self.escaped: dict[str, Taint] = {}  # by kind, the last to become a Python number
        self.unlisted: list[Origin] = []  # made by the last call; they may be listed later
        self.unused: set[Origin] = set()  # in a table that has only been grouped, or the like
        self._is_expected = is_expected
        self._latest: dict[str, Origin] = {}  # by kind, the last to be produced
        self._listed_at: set[Hashable] = set()
        self._streaks: dict[Hashable, _Streak] = {}
        self._ids = itertools.count()
        self._news: dict[int, Origin] = {}

    def add(self, call: MeasuredCall) -> list[Origin]:
        """Marks uninitialised tensors, and returns the entries of `origins` that changed."""
        self.unlisted = []
        if call.role is Role.ALLOCATE:
            for output in call.outputs:
                output.note = UNINITIALISED
                self.allocated(call, output.buffer, output.nbytes)
            return []
        tensors = (*call.inputs, *call.outputs)
        if any(tensor.buffer.blank for tensor in tensors):
            follow_blanks(call)
        is_nonfinite = any(tensor.is_nonfinite for tensor in (*tensors, *call.hidden))
        is_nonfinite = is_nonfinite and not evidence.picks_sound_columns(call)
        if is_nonfinite and call.only_wraps:
            self._set_aside(call)
        elif is_nonfinite or any(tensor.reading.statistics is None for tensor in call.outputs):
            self.nonfinite_calls += any(t.is_nonfinite and not t.note for t in tensors)
            self._confirm(call)
            carried = {kind: self._carried(call, kind) for kind in (INF, NAN)}
            for taint, given in carried[NAN]:
                if given and taint.is_loud and (deed := _decided_by_nan(call, given)):
                    self.reach(taint, f"{place_of(call)}, which {deed}")
            for slot, output in enumerate(call.outputs):
                if not _is_view(output, call):
                    for kind in (INF, NAN):
                        self._judge(call, slot, kind, carried)
        for output in call.outputs:
            if (
                output.buffer.taints
                and output.written
                and output.whole
                and output.reading.statistics
            ):
                for kind in (INF, NAN):
                    if not output.count(kind):
                        output.buffer.taints.pop(kind, None)
        self.unlisted = [origin for origin in self.unlisted if origin.origin_id not in self.origins]
        return self.take_news()

    def allocated(self, call: MeasuredCall, buffer: Buffer, unwritten_bytes: int) -> None:
        place = (call.call_id, "output", 0, call.op, call.module, call.filename, call.lineno)
        if unwritten_bytes:
            origin = Origin(next(self._ids), NAN, Cause.UNINITIALISED, *place, "", "[]", 0, -1)
            buffer.blank = Blank(origin, unwritten_bytes)

    def reach(
        self, taint: Taint, result: str, always: bool = False, holder: Tensor | None = None
    ) -> None:
        """A result holds these values. With `always`, it matters even if they are only a fill."""
        if holder:
            taint = taint.seen_in(holder, taint.origin.kind).narrowed_to(holder, [])
        origin = taint.origin
        matters = taint.is_loud or (always and origin.excuse is not Excuse.IGNORED)
        if origin.cause is Cause.INTERNAL:
            origin.cause = Cause.PRODUCED  # it was not masked after all
        if matters and not origin.mattered:
            origin.mattered, origin.reached, origin.spread_at = True, (), taint.spread_at
            origin.remarks += taint.remarks_on(result, holder)
            origin.used_at = taint.through
        elif origin.mattered and not matters:
            return
        elif not (origin.mattered or origin.reached):
            origin.used_at = taint.through
        is_wanted = origin.origin_id in self.origins or (matters and self._has_room_for(origin))
        is_news = result not in origin.reached and len(origin.reached) < MAX_REACHED
        if is_wanted and (is_news or not result):
            origin.reached += (result,) * bool(result)
            self._list(origin)
        for inf in origin.other_infs if origin.mattered else ():
            is_listed = inf.cause is Cause.PRODUCED and inf.origin_id in self.origins
            if is_listed and not inf.reached and inf is not origin.parent:
                inf.reached = (origin.place,)
                self._list(inf)
        for other in taint.joined:
            self.reach(other, result, always)

    def last_escaped(self, kind: str) -> Taint | None:
        """What Python's own arithmetic may have made this kind from."""
        return self.escaped.get(kind) or (self.escaped.get(INF) if kind == NAN else None)

    def take_news(self) -> list[Origin]:
        news, self._news = self._news, {}
        return list(news.values())

    def _has_room_for(self, origin: Origin) -> bool:
        """Of the many that one line may leave in a list of results, the earliest is enough."""
        rivals = (o for o in self.origins.values() if o.mattered and o.site == origin.site)
        is_first = all(origin.origin_id < rival.origin_id for rival in rivals)
        return is_first and len(self.origins) < 4 * MAX_ORIGINS

    def _confirm(self, call: MeasuredCall) -> None:
        """Before a call is blamed, checks that untraced code has not changed its inputs."""
        if any(self._suspects(call, kind) for kind in (NAN, INF)):
            for tensor in call.inputs:
                if tensor.values and tensor.reading.statistics and tensor.size:
                    tensor.reading.statistics = tensor.values.statistics()

    def _suspects(self, call: MeasuredCall, kind: str) -> bool:
        place = (call.op, call.module, call.filename, call.lineno)
        return (
            any(tensor.count(kind) for tensor in call.outputs[: call.private_from])
            and not any(tensor.count(kind) for tensor in call.inputs)
            and not any(is_number_of(kind, value) for value in call.constants)
            and (kind, Cause.PRODUCED, *place) not in self._listed_at
        )

    def _carried(self, call: MeasuredCall, kind: str) -> Carried:
        """The taints of this kind that go into the call, each with its tensor if it has one."""
        found: Carried = []
        for slot, tensor in enumerate((*call.inputs, *call.hidden)):
            taint = tensor.buffer.taints.get(kind)
            if tensor.count(kind) and taint is None:
                taint = self._first_seen(call, slot, tensor, kind)
            elif tensor.count(kind) and taint and not taint.missing and taint.is_outside(tensor):
                taint = taint._replace(missing=self._first_seen(call, slot, tensor, kind))
                tensor.buffer.taints[kind] = taint
            if taint and (tensor.count(kind) or tensor.reading.statistics is None):
                if taint.origin.excuse is not Excuse.IGNORED and self._is_expected(call, tensor):
                    self._ignore(taint.origin)
                found.append((taint.seen_in(tensor, kind), tensor))
                if taint.origin in self.unused:
                    self._take_up(taint, call, tensor, kind)
        handed = taints_of(call.sources, kind)
        found += [(t, None) for t in handed if call.is_entered or not t.origin.is_midway]
        for origin in (taint.origin for taint, _ in found):
            if origin.cause is Cause.INTERNAL and origin.formula != call.formula:
                origin.cause = Cause.PRODUCED  # it was not masked after all
                self._alarm(origin)
        if found:
            self.last_seen[kind] = min((taint for taint, _ in found), key=rank)
        return found

    def _set_aside(self, call: MeasuredCall) -> None:
        """Makes the origins of a table's values, which are news only once a call uses them."""
        for (slot, tensor), kind in itertools.product(enumerate(call.inputs), (INF, NAN)):
            if tensor.count(kind) and kind not in tensor.buffer.taints:
                self._first_seen(call, slot, tensor, kind)

    def _take_up(self, taint: Taint, call: MeasuredCall, given: Tensor, kind: str) -> None:
        origin = taint.origin
        fits = (evidence.may_explain(call, given, output, kind) for output in call.outputs)
        if not (given in call.inputs or any(fits)):
            return
        self.unused.discard(origin)
        picked = (t for t in call.outputs if _is_view(t, call) and t.buffer is given.buffer)
        origin.used_at = taint.seen_in(next(picked, given), kind).through
        if self._is_news(origin):
            self._list(origin)

    def _first_seen(self, call: MeasuredCall, slot: int, tensor: Tensor, kind: str) -> Taint | None:
        """The taint of an input that holds values of which nothing is known yet."""
        if tensor.buffer.blank:
            return Taint(tensor.buffer.blank.origin)
        taint = min(taints_of(call.around, kind), key=rank, default=None)
        if taint is None and slot < len(call.inputs):
            taint = Taint(self._came_in(call, "input", slot, kind))
        elif taint is None:  # it has no row, so the result stands for it
            slots = [slot for slot, output in enumerate(call.outputs) if output.count(kind)]
            taint = Taint(self._came_in(call, "output", slots[0], kind)) if slots else None
        if taint:
            tensor.buffer.taints[kind] = taint
        return taint

    def _judge(
        self,
        call: MeasuredCall,
        slot: int,
        kind: str,
        carried: dict[str, Carried],
    ) -> None:
        output = call.outputs[slot]
        fitting = [
            x for x in carried[kind] if not x[1] or evidence.may_explain(call, x[1], output, kind)
        ]
        fitting = [x for x in fitting if not (x[1] and spreading.is_left_out(call, x[1], kind))]
        taint = likeliest(fitting, output, kind)
        if output.reading.statistics is None:
            if taint and output.written:
                self._taint(call, output, kind, taint)
            return
        if not output.count(kind):
            return
        inner = None
        if kind in output.buffer.taints and not output.written and not call.escapes:
            inner = output.buffer.taints[kind].origin
            if call.is_entered or not inner.is_midway:
                return  # a call beneath this one made it
            del output.buffer.taints[kind]
            if all(each.origin is not inner for each, _ in carried[kind]):
                self._ignore(inner)
        if call.private_from is not None and slot >= call.private_from:
            cause = Cause.ASKED if kind == INF else Cause.UNINITIALISED  # it may not be all filled
            taint = Taint(self._origin(call, "output", slot, kind, cause))
        elif taint and not spreading.makes_more(call, output, kind):
            taint = self._pass_on(taint.narrowed_to(output, call.inputs), call, output, kind)
        else:
            # An inf beneath an entered call was followed there, to any NaN that it led to.
            infs = [x for x in carried[INF] if kind == NAN and (x[1] or not inner)]
            new = self._explain(call, slot, kind, infs_behind(infs, output))
            if taint and new.origin.cause is Cause.PRODUCED and taint.is_lost_in(output):
                taint = None
            held = output.buffer.taints.get(kind)  # it still knows where its fills lie
            taint = held if taint and held and held.within and output.written else taint
            taint = new.over(taint, output, call.inputs).among(fitting, output, kind)
        self._taint(call, output, kind, taint)

    def _pass_on(self, taint: Taint, call: MeasuredCall, output: Tensor, kind: str) -> Taint:
        origin = taint.origin
        is_move = call.role is Role.LOAD or family(call.op) == "cast"
        if origin.cause is not Cause.PRODUCED and self._is_expected(call, None):
            return Taint(
                self._origin(call, "output", call.outputs.index(output), kind, Cause.ASKED)
            )
        if not (origin.spread or is_move or origin.cause is Cause.ASKED):
            origin.spread, origin.route = True, (place_of(call),)
            if origin.cause is Cause.UNINITIALISED:
                origin.kind = kind
            if origin.origin_id in self.origins or self._is_news(origin):
                self._list(origin)
        is_typed_here = (
            call.role is Role.ELEMENTWISE and origin.shape == "[]" and origin.cause is Cause.ASKED
        )
        is_typed_here &= (origin.filename, origin.lineno) == (call.filename, call.lineno)
        if not (taint.is_loud or is_typed_here or origin.excuse is Excuse.IGNORED):
            taint = taint._replace(widenings=taint.widenings + spreading.widens(call, output, kind))
            recurs = False
            if spreading.may_recur(call, output, kind):
                recurs = call.wording in taint.steps
                taint = taint._replace(steps=(*taint.steps[-MAX_STEPS:], call.wording))
            if recurs or taint.widenings >= MAX_WIDENINGS or spreading.spreads(call, output, kind):
                is_unsure = call.package and origin.cause is Cause.INPUT and output.size > 1
                doubt = ", unless that call made the further ones itself" if is_unsure else ""
                taint = taint._replace(spread_at=place_of(call) + doubt)
        if kind == INF and len(taint.route) <= MAX_ROUTE and place_of(call) not in taint.route:
            taint = taint._replace(route=(*taint.route, place_of(call)))
        return taint

    def _explain(self, call: MeasuredCall, slot: int, kind: str, infs: list[Taint]) -> Taint:
        """The origin of non-finite values in an output that the inputs do not account for."""
        scalars = [value for value in call.constants if is_number_of(kind, value)]
        output, escaped = call.outputs[slot], self.last_escaped(kind)
        if scalars and not call.spelled and escaped and escaped.is_loud:
            return escaped  # it has been through `float()`
        if not (call.inputs or call.hidden) or call.foreign:
            handed = [self.last_seen[kind]] if call.follows_last and kind in self.last_seen else []
            for taint in handed or sorted(taints_of(call.around, kind), key=rank):
                return taint
        if call.role is Role.LOAD and not call.inputs:
            return Taint(self._came_in(call, "output", slot, kind))
        if scalars:
            if call.spelled or fills(call.op) or scalars == [-cmath.inf]:
                origin = self._origin(call, "output", slot, kind, Cause.ASKED)
                evidence.gather_fill(origin, call)
                origin.position = _position(origin, output)
                return Taint(origin)
            origin = self._came_in(call, "output", slot, kind)
            origin.reason = f"the Python number {scalars[0]}"
            return self._pass_on(Taint(origin), call, output, kind)
        if kind == NAN and call.is_entered and _fills_its_argument(call, output):
            return Taint(self._origin(call, "output", slot, kind, Cause.ASKED))
        if not call.inputs_known:
            if fills(call.op) or (_only_negative_inf(output, kind) and family(call.op) != "log"):
                return Taint(self._origin(call, "output", slot, kind, Cause.ASKED))
            if kind in self._latest:
                return Taint(self._latest[kind])
            infs = [Taint(self._latest[INF])] if INF in self._latest else []
        elif (call.foreign and not call.has_warned) or any(
            _unmeasured(tensor) for tensor in call.inputs
        ):
            return Taint(self._came_in(call, "output", slot, kind))
        return Taint(self._produced(call, slot, kind, infs))

    def _produced(self, call: MeasuredCall, slot: int, kind: str, infs: list[Taint]) -> Origin:
        parent = infs[0] if infs else None
        callers = call.surroundings.callers() if call.surroundings else ()
        site = (kind, call.op, call.module, call.filename, call.lineno, call.wording, slot)
        key = (site, callers, parent and parent.origin.origin_id)
        streak = self._streaks.get(key)
        period = call.run - streak.run if streak else 1
        count = call.outputs[slot].count(kind)
        has_risen = streak and streak.is_steady and count > streak.count
        if streak and period in (1, streak.period) and call.formula is None and not has_risen:
            streak.run, streak.count, streak.is_steady = call.run, count, count == streak.count
            return streak.origin
        cause = Cause.PRODUCED if call.formula is None else Cause.INTERNAL
        origin = self._origin(call, "output", slot, kind, cause)
        origin.spread, origin.formula, origin.package = True, call.formula, call.package
        if parent:
            origin.parent, origin.route = parent.origin, parent.route
        evidence.gather(origin, call)
        origin.other_infs = tuple(each.origin for each in infs[1:] if origin.parent)
        output = call.outputs[slot]
        origin.position = _position(origin, output)
        origin.inherited = max((tensor.count(kind) for tensor in call.inputs), default=0)
        if origin.parent and origin.parent.excuse is Excuse.IGNORED:
            origin.excuse = Excuse.IGNORED
        elif not origin.excuse and spreading.is_mask(call, output, kind):
            origin.excuse = Excuse.MASK
        elif not origin.excuse and not origin.parent and spreading.is_gap(call, output, kind):
            origin.excuse = Excuse.GAP
        if len(self._streaks) >= MAX_STREAKS:
            self._streaks.clear()
        self._streaks[key] = _Streak(origin, call.run, period, count)
        if cause is Cause.PRODUCED:
            self._alarm(origin)
        return origin

    def _came_in(self, call: MeasuredCall, io: str, slot: int, kind: str) -> Origin:
        tensor = (call.inputs if io == "input" else call.outputs)[slot]
        typed = call.spelled and call.role is Role.LOAD and (kind == INF or tensor.size == 1)
        asked = typed or (fills(call.op) and tensor.size == 1) or _only_negative_inf(tensor, kind)
        origin = self._origin(call, io, slot, kind, Cause.ASKED if asked else Cause.INPUT)
        if not asked and io == "input" and origin.columns and len(self.unused) < MAX_ORIGINS:
            self.unused.add(origin)
        elif not asked and self._is_news(origin):
            self._list(origin)
        return origin

    def _ignore(self, origin: Origin) -> None:
        origin.excuse = Excuse.IGNORED
        if origin.origin_id in self.origins:
            self._list(origin)

    def _alarm(self, origin: Origin) -> None:
        self._latest[origin.kind] = origin
        first_nan = origin.kind == NAN and not self.found_nan and origin.alarming
        self.found_nan |= first_nan
        if first_nan or self._is_news(origin):
            self._list(origin)

    def _is_news(self, origin: Origin) -> bool:
        room = MAX_ORIGINS if origin.cause in (Cause.PRODUCED, Cause.INTERNAL) else MAX_ORIGINS // 2
        is_wanted = len(self.origins) < room and origin.excuse is not Excuse.IGNORED
        is_wanted &= not (origin.is_midway and origin.io == "output")
        return is_wanted and origin.site not in self._listed_at

    def _list(self, origin: Origin) -> None:
        if origin.parent and origin.parent.origin_id not in self.origins:
            self._list(origin.parent)
        self._listed_at.add(origin.site)
        self.origins[origin.origin_id] = self._news[origin.origin_id] = origin

    def _taint(self, call: MeasuredCall, output: Tensor, kind: str, taint: Taint) -> None:
        elsewhere = None if output.whole else output.buffer.taints.get(kind)
        output.buffer.taints[kind] = taint.over(elsewhere, output, [])
        self.last_seen[kind] = taint
        if call.escapes:
            self.escaped[kind] = taint

    def _origin(self, call: MeasuredCall, io: str, slot: int, kind: str, cause: Cause) -> Origin:
        tensor = (call.inputs if io == "input" else call.outputs)[slot]
        index = tensor.first(kind)
        place = (call.call_id, io, slot, call.op, call.module, call.filename, call.lineno)
        form = (dtype_name(tensor.dtype), shape_text(tensor.shape))
        count = tensor.count(kind) if index >= 0 else 0
        origin = Origin(next(self._ids), kind, cause, *place, *form, count, index)
        is_known = io == "output" and (call.reads_a_source or cause is not Cause.INPUT)
        origin.is_midway = call.is_entered and not is_known
        # A library gives NaN or inf as its answer where a script would use it as a placeholder.
        is_fill = is_known and cause in (Cause.ASKED, Cause.INPUT) and call.private_from is None
        origin.is_answer = call.is_entered and is_fill and not _only_negative_inf(tensor, kind)
        origin.expression, origin.run = quoted(call), call.run
        origin.subject = call.name_of(tensor) if io == "input" else call.name_of_output(tensor)
        origin.position = _position(origin, tensor)
        if tensor.labels and tensor.labels.has_rows and len(tensor.shape) == 2:
            origin.columns = frozenset(tensor.labels.columns())
        if (io == "input" and self._is_expected(call, tensor)) or self._is_expected(call, None):
            origin.excuse = Excuse.IGNORED
        self.unlisted.append(origin)
        return origin


def _decided_by_nan(call: MeasuredCall, given: Tensor) -> str:
    """What a call that gives indices does with this input's NaN, if that spoils its answer."""
    if given.labels:  # those of containers skip NaN
        return ""
    if family(call.op) in ("argsort", "argpartition"):  # a few merely go last
        return "has no order to give" if spreading.share(given, NAN) > 0.5 else ""
    return "gives its index" if family(call.op) in ("argmax", "argmin") else ""


def _position(origin: Origin, tensor: Tensor) -> str:
    return tensor.labels.text(origin.first_index) if tensor.labels and origin.first_index else ""


def _is_view(output: Tensor, call: MeasuredCall) -> bool:
    given = (*call.inputs, *call.hidden)
    return not output.written and any(tensor.buffer is output.buffer for tensor in given)


def _only_negative_inf(tensor: Tensor, kind: str) -> bool:
    """Whether -inf is the only non-finite value. Such data is assumed to be a mask."""
    found = tensor.reading.statistics
    return kind == INF and found is not None and not found.posinf_count


def _fills_its_argument(call: MeasuredCall, output: Tensor) -> bool:
    is_in_place = call.package and output.written and len(call.inputs) == 1
    return bool(is_in_place) and output.count(NAN) == output.size and not call.has_warned


def _unmeasured(tensor: Tensor) -> bool:
    return tensor.reading.statistics is None and tensor.note != UNINITIALISED
