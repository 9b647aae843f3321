"""The mark on a buffer that holds NaN or inf, and which one to keep where several meet."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from gpudebug.analysis.tensors.nonfinite import spreading
from gpudebug.analysis.tensors.nonfinite.calls import (
    INF,
    IS_KIND,
    NAN,
    Buffer,
    HostValues,
    Tensor,
    fingerprint,
)
from gpudebug.analysis.tensors.nonfinite.origins import Cause, Excuse, Origin
from gpudebug.store.tables.tensors import parse_shape, shape_text

MAX_JOINED = 3
MAX_VIEWS = 256
_BLAME = [Cause.PRODUCED, Cause.INTERNAL, Cause.INPUT, Cause.UNINITIALISED, Cause.ASKED]


class Taint(NamedTuple):
    """Marks a buffer that holds NaN or inf with the origin of those values."""

    origin: Origin
    route: tuple[str, ...] = ()  # the first calls that passed it on
    spread_at: str = ""  # the call that took it out of its places
    joined: "tuple[Taint, ...]" = ()  # other loud ones, whose values the buffer may hold as well
    # Missing values that share the buffer with it, and how many there were when they met. For a
    # fill, see `over`.
    missing: "Taint | None" = None
    missing_count: int = 0
    widenings: int = 0  # see `spreading.widens`
    steps: tuple[Hashable, ...] = ()  # the last calls of which `spreading.may_recur` was true
    through: str = ""  # its first place in the columns that were picked from its origin's table
    within: range | None = None  # of a fill: the bytes of this very buffer that it lies within

    @property
    def is_loud(self) -> bool:
        """Whether it is an alarm if a result holds it."""
        origin = self.origin
        is_new = origin.cause in (Cause.PRODUCED, Cause.INTERNAL) and not origin.excuse
        has_spread = bool(self.spread_at) or origin.is_answer
        return is_new or (has_spread and origin.excuse is not Excuse.IGNORED)

    def join(self, others: "Iterable[Taint]") -> "Taint":
        known = {taint.origin.site: taint for taint in (self, *self.joined)}
        for other in (each for taint in others for each in (taint, *taint.joined)):
            if other.is_loud and len(known) <= MAX_JOINED:
                known.setdefault(other.origin.site, other._replace(joined=()))
        joined = tuple(known.values())[1:]
        return self if len(joined) == len(self.joined) else self._replace(joined=joined)

    def among(self, carried: "Carried", output: Tensor, kind: str) -> "Taint":
        """Notes the missing values that went into the same output."""
        found = [
            (taint.missing, taint.missing_count) if taint.is_loud else (taint, given.count(kind))
            for taint, given in carried
            if given and (taint.missing or not taint.is_loud)
        ]
        if not (found and self.is_loud):
            return self
        count = min(sum(count for _, count in found), output.count(kind) - 1)
        return self._replace(missing=found[0][0], missing_count=count)

    def narrowed_to(self, holder: Tensor, inputs: list[Tensor]) -> "Taint":
        """Just the one whose values a tensor still has, if their places show that."""
        kind = self.origin.kind
        if self.missing and holder.count(kind) <= self.missing_count:
            loud = (self, *self.joined)
            if all(_is_gone(each.origin, holder, inputs) for each in loud):
                return self.missing
        pattern = shape_text(holder.shape), holder.count(kind), holder.first(kind)
        fitting = [
            each
            for each in (self, *self.joined)
            if (own := each.origin)
            if (own.shape, own.count - own.inherited, own.index) == pattern
        ]
        others = (each.origin for each in (self, *self.joined) if each not in fitting)
        if self.joined and len(fitting) == 1 and all(_is_gone(x, holder, inputs) for x in others):
            return fitting[0]._replace(joined=())
        return self

    def seen_in(self, given: Tensor, kind: str) -> "Taint":
        """Views, such as a table's columns, share a buffer and so a taint, but not its values."""
        origin, labels = self.origin, given.labels
        if self.within:
            is_other = self.missing and self.is_outside(given)
            found = self.missing if self.missing and is_other else self._replace(within=None)
            return found.seen_in(given, kind)
        if self.through or self.is_loud or self.missing or not (origin.columns and given.version):
            return self
        key = given.version[1], given.first(kind)  # `.values` has the layout, but no labels
        columns = set(labels.columns()) if labels and labels.has_rows else set()
        if labels and columns and columns < origin.columns and given.count(kind):
            if len(origin.views) >= MAX_VIEWS:
                origin.views.clear()
            origin.views[key] = labels.text(_first_position(given, kind), with_name=True)
        return self._replace(through=origin.views.get(key, ""))

    def is_outside(self, view: Tensor) -> bool:
        """Whether a part of the buffer is sure to hold none of this fill."""
        own, filled = self.within and not view.whole and _addresses(view), self.within
        return bool(own and filled and (own.stop <= filled.start or filled.stop <= own.start))

    def over(self, older: "Taint | None", output: Tensor, inputs: list[Tensor]) -> "Taint":
        """The taint of a buffer that has these values beside `older` ones.

        Fills form a chain through `missing`, in the order of time, which ends with the data's gaps.
        """
        if self.is_loud or (older and older.is_loud):
            return merged(self, older or self)
        if self.origin.cause is not Cause.ASKED or self.origin.excuse:
            return older if older and older.missing else merged(self, older or self)
        own = _addresses(output, inputs, self.origin.kind) if output.written else None
        if older is None:
            return self if output.whole else self._replace(within=own)
        if older.origin.cause is Cause.INPUT:
            return self._replace(missing=older, within=own)
        if not (own and older.within):
            return merged(older, self)._replace(within=None)
        if older.origin.site != self.origin.site:
            alone = self._replace(missing=None, within=own)
            return older._replace(missing=alone.over(older.missing, output, inputs))
        start, stop = min(own.start, older.within.start), max(own.stop, older.within.stop)
        return older._replace(within=range(start, stop))

    def is_lost_in(self, holder: Tensor) -> bool:
        """Whether it stands for one value only, in whose place the tensor has none."""
        origin = self.origin
        is_single = origin.count == 1 and not (self.joined or self.missing or self.spread_at)
        return is_single and origin.kind == INF and _is_gone(origin, holder, [])

    def remarks_on(self, result: str, holder: Tensor | None) -> tuple[str, ...]:
        """Where a result may hold others too, or holds only some of what the origin made."""
        origin, kind = self.origin, self.origin.kind
        if self.missing and origin.cause is Cause.ASKED:
            other = self.missing.origin
            whose = (
                f"the data's own {kind}" if other.cause is Cause.INPUT else f"that of {other.place}"
            )
            return (f"It shared an array with {whose}; a result may hold either.",)
        is_unsure = self.missing and holder and holder.count(kind) <= self.missing_count
        if is_unsure and holder and holder.shape[:1] != parse_shape(origin.shape)[:1]:
            return (f"It may have been repaired: {result} has no more {kind} than the data had.",)
        if others := ", ".join(x.origin.place for x in self.joined if not x.origin.inherited):
            return (f"It shared an array with that of {others}; a result may hold either.",)
        is_alike = holder and shape_text(holder.shape) == origin.shape
        if not (holder and is_alike and holder.count(kind) < origin.count):
            return ()
        at = _first_position(holder, kind)
        where = holder.labels.text(at) if holder.labels else list(at)
        return (f"Only {holder.count(kind):,} got into {result}, first at {where}.",)


Carried = list[tuple[Taint, Tensor | None]]  # what goes into a call, each with its tensor if any


def rank(taint: Taint) -> tuple[bool, bool, int, int]:
    origin = taint.origin
    is_ignored = origin.excuse is Excuse.IGNORED
    return not taint.is_loud, is_ignored, _BLAME.index(origin.cause), origin.origin_id


def merged(*taints: Taint) -> Taint:
    return min(taints, key=rank).join(taints)


def taints_of(buffers: Iterable[Buffer], kind: str) -> list[Taint]:
    return [buffer.taints[kind] for buffer in buffers if kind in buffer.taints]


def likeliest(carried: Carried, output: Tensor, kind: str) -> Taint | None:
    """Which of the taints that went in explains an output."""
    if len(carried) < 2:
        return carried[0][0] if carried else None
    best = merged(*(taint for taint, _ in carried)).among(carried, output, kind)
    # The blocks of a table pass through side by side.
    twins = [t for t, given in carried if given and given.labels and _is_twin(given, output)]
    # As in `minimum(distances, detours)`, which takes the spreading back.
    twins += [
        taint
        for taint, given in carried
        if given and taint.origin is best.origin and not taint.is_loud
        if spreading.share(output, kind) <= spreading.share(given, kind)
    ]
    return min(twins, key=rank, default=best)


def infs_behind(carried: Carried, output: Tensor) -> list[Taint]:
    """The infs that went into a call that made NaN, the likeliest cause of its first one first."""
    every = [(each, given) for taint, given in carried for each in (taint, *taint.joined)]
    left = [each for each, given in every if not (given and each.is_lost_in(given))]

    def is_elsewhere(origin: Origin) -> bool:
        first = output.first(NAN)
        is_apart = origin.index > first or (origin.count == 1 and origin.index != first)
        return is_apart and origin.shape == shape_text(output.shape)

    found = left or [each for each, _ in every]
    return sorted(found, key=lambda taint: (is_elsewhere(taint.origin), rank(taint)))


def _is_gone(origin: Origin, holder: Tensor, inputs: list[Tensor]) -> bool:
    """Whether the place of the origin's first value is sure to be well in `holder`, or dropped."""
    kind, shape, at = origin.kind, parse_shape(origin.shape), origin.first_index
    if not at:
        return False
    if holder.shape == shape:
        is_alone = holder.count(kind) == 1 and holder.first(kind) != origin.index
        is_well = holder.values and not IS_KIND[kind](holder.values.at(origin.index))
        return bool(is_alone or is_well or holder.first(kind) > origin.index)
    masks = [t.values for t in inputs if t.dtype.kind == "b" and t.shape == shape and t.values]
    if masks and holder.size < math.prod(shape):
        return not masks[0].at(origin.index)
    if not (holder.labels and isinstance(holder.values, HostValues)):
        return False
    for labels in (t.labels for t in inputs if t.labels and t.shape == shape):
        marks = np.zeros(shape, bool)
        marks[at] = True
        had = holder.labels.summarised(labels, marks)
        if had is not None and had.shape == holder.shape:
            return not IS_KIND[kind](holder.values.array[had]).any()
    if not holder.labels.has_rows:
        return False
    if holder.shape[0] == shape[0]:
        return not IS_KIND[kind](holder.values.array[at[0]]).any()
    rows = [t.labels for t in inputs if t.labels and t.shape[:1] == shape[:1]]
    return bool(rows) and not holder.labels.has_row(rows[0], at[0])


def _addresses(tensor: Tensor, earlier: Iterable[Tensor] = (), kind: str = NAN) -> range | None:
    """Where a tensor lies or, given an earlier version of it, the values that are new since."""
    if not isinstance(tensor.values, HostValues) or tensor.values.is_copy or not tensor.size:
        return None
    for before in (t for t in earlier if t.buffer is tensor.buffer and t.shape == tensor.shape):
        if isinstance(before.values, HostValues):
            is_new = IS_KIND[kind](tensor.values.array) & ~IS_KIND[kind](before.values.array)
            return tensor.values.addresses(is_new if is_new.any() else None)
    return tensor.values.addresses()


def _first_position(tensor: Tensor, kind: str) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(tensor.first(kind), tensor.shape)))


def _is_twin(given: Tensor, output: Tensor) -> bool:
    return fingerprint(given.reading.statistics) == fingerprint(output.reading.statistics)
