"""An origin of NaN or inf, its row in the table, and how it is put into words."""

import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from gpudebug.analysis.tensors.nonfinite.calls import NAN, MeasuredCall
from gpudebug.errors import FormatError
from gpudebug.store.tables.nonfinite import ORIGINS
from gpudebug.store.tables.tensors import parse_shape
from gpudebug.units import format_line

_ROUTE_SHOWN = 4
_LISTS = ("input_values", "route", "remarks", "reached")


class Cause(StrEnum):
    """How NaN or inf got into a tensor. The values are explained at ORIGINS."""

    PRODUCED = "produced"
    INPUT = "input"
    ASKED = "asked"
    UNINITIALISED = "uninitialised"
    INTERNAL = "internal"


class Excuse(StrEnum):
    """Why NaN or inf is no alarm merely for being in a result. See ORIGINS."""

    NONE = ""
    MASK = "mask"
    GAP = "gap"
    IGNORED = "ignored"


@dataclass(slots=True, eq=False, weakref_slot=True)
class Origin:
    """The place where a NaN or inf first appeared. The fields are explained at ORIGINS."""

    origin_id: int
    kind: str
    cause: Cause
    call_id: int
    io: str
    slot: int
    op: str
    module: str
    filename: str
    lineno: int
    dtype: str
    shape: str
    count: int
    index: int
    spread: bool = False
    reason: str = ""
    inputs: str = ""
    input_values: tuple[str | None, ...] = ()
    parent: "Origin | None" = None
    route: tuple[str, ...] = ()
    expression: str = ""
    subject: str = ""
    position: str = ""
    run: int = 0
    remarks: tuple[str, ...] = ()
    package: str = ""
    excuse: Excuse = Excuse.NONE
    reached: tuple[str, ...] = ()
    mattered: bool = False
    spread_at: str = ""
    used_at: str = ""
    formula: Hashable = None
    is_answer: bool = False  # a fill inside a package that `--into` names
    other_infs: "tuple[Origin, ...]" = ()  # that went into its call, besides `parent`
    columns: frozenset[Hashable] = frozenset()  # of the table that it is in
    views: dict[Hashable, str] = field(default_factory=dict)  # see `Taint.seen_in`
    inherited: int = 0  # how many of `count` its call had been given
    is_midway: bool = False  # first seen in such a package, whose unchecked parts may have made it
    # Until it is listed: its call, cut loose from the user's arrays, so that rows can be written.
    call: MeasuredCall | None = field(default=None, repr=False)

    @property
    def site(self) -> Hashable:
        return self.kind, self.cause, self.op, self.module, self.filename, self.lineno

    @property
    def place(self) -> str:
        return describe_place(self.op, self.filename, self.lineno, self.module, self.expression)

    @property
    def alarming(self) -> bool:
        """Whether `--stop-on-nan` stops at it."""
        is_new = self.cause is Cause.PRODUCED or (self.cause is Cause.INPUT and self.spread)
        return is_new and self.excuse is not Excuse.IGNORED

    @property
    def first_index(self) -> tuple[int, ...] | None:
        if self.index < 0:
            return None
        rest, position = self.index, []
        for length in reversed(parse_shape(self.shape)):
            rest, at = divmod(rest, length or 1)
            position.append(at)
        return tuple(reversed(position))

    def to_row(self) -> dict[str, Any]:
        return {name: getattr(self, name, None) for name in ORIGINS.columns} | {
            "cause": self.cause.value,
            "excuse": self.excuse.value,
            "parent_id": self.parent.origin_id if self.parent else -1,
            **{name: json.dumps(getattr(self, name)) for name in _LISTS},
        }


def from_rows(rows: list[Mapping[Any, Any]]) -> list[Origin]:
    """In order of time. Rows with a cause that a later version added are skipped."""
    latest = {row["origin_id"]: dict(row) for row in rows if row["cause"] in set(Cause)}
    origins: dict[int, Origin] = {}
    for origin_id, row in sorted(latest.items()):
        try:
            row.update({name: tuple(map(_text, json.loads(row[name] or "[]"))) for name in _LISTS})
        except (ValueError, TypeError):
            raise FormatError("The recording's `nonfinite` table is damaged.") from None
        row.update(cause=Cause(row["cause"]), parent=origins.get(row.pop("parent_id")))
        row["excuse"] = Excuse(row["excuse"] if row["excuse"] in set(Excuse) else "")
        origins[origin_id] = Origin(**row)
    return list(origins.values())


def _text(item: Any) -> str | None:
    return None if item is None else str(item)


def quoted(call: MeasuredCall) -> str:
    """The value of `Origin.expression` for a call."""
    wording = call.wording()
    if not wording.expression:
        return ""
    return f"`{call.op}` under " * wording.is_beneath + f"`{wording.expression}`"


def place_of(call: MeasuredCall) -> str:
    return describe_place(call.op, call.filename, call.lineno, call.module, quoted(call))


def describe_place(op: str, filename: str, lineno: int, module: str, expression: str) -> str:
    """`a / b` on In[3] line 9; `div` in the backward pass of Net.norm (SqrtBackward0) on ..."""
    node, _, name = op.rpartition(".")
    if "Backward" in node or node == "AccumulateGrad":
        text = f"`{name}` in the backward pass{f' of {module}' if module else ''} ({node})"
    else:
        text = f"{expression or f'`{op}`'}{f' in {module}' if module else ''}"
    return f"{text} on {format_line(filename, lineno)}" if filename else text


def headline(origin: Origin) -> str:
    if origin.cause is Cause.PRODUCED:
        reason = f", from {origin.reason}" if origin.reason else ""
        return f"First {origin.kind}: {origin.place}{reason}."
    if origin.cause is Cause.ASKED:
        held = f" in {_ticked(origin.subject)}" if origin.io == "input" and origin.subject else ""
        return f"First {origin.kind}: a fill or a mask{held}, first seen at {origin.place}."
    if origin.cause is Cause.UNINITIALISED:
        return (
            f"{origin.route[0] if origin.route else 'A call'} read {origin.kind} from the memory "
            f"of {origin.place}, which no traced call had filled."
        )
    if origin.io == "input" and origin.subject:
        return f"{origin.kind} came in with an input: {_ticked(origin.subject)} in {origin.place}."
    given = "an operand" if origin.expression else f"input {origin.slot}"
    carrier = origin.reason or (given if origin.io == "input" else "the data")
    return f"{origin.kind} came in with an input: {carrier} of {origin.place}."


def _ticked(subject: str) -> str:
    """One of several words, such as "Adam's `exp_avg` of `bias`", has its backticks already."""
    return subject if "`" in subject else f"`{subject}`"


def facts(origin: Origin) -> str:
    """Where in the tensor it is, and what the inputs were."""
    if origin.cause is Cause.UNINITIALISED:
        return ""
    # "from inf / inf" in the headline says this already.
    repeated = origin.reason.count("inf") == 2 and origin.input_values == ("inf", "inf")
    return " ".join(filter(None, [_extent(origin), "" if repeated else origin.inputs]))


def source(origin: Origin) -> str:
    """Where an input came from, or the inf behind a NaN."""
    if origin.cause is Cause.INPUT:
        if origin.io == "output":
            return "It was in the data that this call was given or read, or unchecked code made it."
        return "No traced call produced it: it was there before, or untraced code wrote it."
    return _source_of_inf(origin.parent) if origin.parent and origin.kind == NAN else ""


def route(origin: Origin) -> str:
    if origin.spread_at:
        return f"It spread in {origin.spread_at}."
    if not (origin.route and source(origin)):
        return ""
    if origin.cause is Cause.INPUT:
        return "" if origin.reached else f"It first went through {origin.route[0]}."
    more = ", and others" if len(origin.route) > _ROUTE_SHOWN else ""
    return f"It was passed on by {', '.join(origin.route[:_ROUTE_SHOWN])}{more}."


def explanation(origin: Origin) -> str:
    lines = [headline(origin), facts(origin), *origin.remarks, source(origin), route(origin)]
    return "\n".join(filter(None, lines))


def _extent(origin: Origin) -> str:
    if origin.used_at:
        return f"In the columns that were used, the first is at {origin.used_at}."
    if not origin.count:
        return ""
    name = f"{origin.io.capitalize()} {origin.slot}"
    if origin.expression or origin.subject:
        name = origin.subject or ("The result" if origin.io == "output" else "The operand")
    # A container's tensor is only a part of it, or has only its stored values.
    title = f"{name} ({origin.dtype}{'' if origin.position else f' {origin.shape}'})"
    if not origin.first_index:
        return f"{title} is {origin.kind}."
    where = origin.position or list(origin.first_index)
    return f"{title} has {origin.count:,} {origin.kind}, first at {where}."


def _source_of_inf(parent: Origin) -> str:
    if parent.cause is Cause.ASKED:
        return f"The inf was a fill or a mask, first seen at {parent.place}."
    if parent.cause is Cause.UNINITIALISED:
        return f"The inf was in the uninitialised memory of {parent.place}."
    if parent.cause is Cause.INPUT and (parent.reason or parent.subject not in parent.expression):
        return " ".join([f"The {headline(parent)}", *parent.remarks])
    if parent.cause is Cause.INPUT:
        return f"The inf came in with an input of {parent.place}."
    return f"The inf came from {parent.place}{f': {parent.reason}' if parent.reason else ''}."
