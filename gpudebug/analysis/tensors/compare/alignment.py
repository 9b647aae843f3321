"""Pairs the calls of one run with those of another."""

import difflib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from gpudebug.store.tables.tensors import comparable_name, records

Row = dict[Any, Any]

# Python's operators and some of MindSpore's, in lower case -> what NumPy calls them.
_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "matmul": "matmul",
    "floordiv": "floor_divide", "mod": "remainder", "pow": "power",
}  # fmt: skip
_NUMPY_NAMES = {
    **_OPERATORS, **{f"i{operator}": name for operator, name in _OPERATORS.items()},
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal",
    "ne": "not_equal", "neg": "negative", "abs": "absolute", "true_divide": "divide",
    "reducesum": "sum", "reducemean": "mean", "batchmatmul": "matmul", "realdiv": "divide",
}  # fmt: skip


@dataclass(eq=False)
class ComparedCall:
    """One call of one run, with the rows of its tensors."""

    first: Row
    rows: dict[tuple[str, int], Row]  # by io and slot; each also has its `label`

    @cached_property
    def op(self) -> str:
        """`cupy.add`, `numpy.add`, `+` and `+=` are one operation."""
        op: str = self.first["op"]
        op = op if self.first["file"] else op.rpartition(".")[2]
        return _NUMPY_NAMES.get(op.lower(), op)

    def side(self, io: str) -> list[Row]:
        return [row for (side, _), row in self.rows.items() if side == io]


class Site(NamedTuple):
    """A place in a program or graph, which runs once per step."""

    op: str
    name: str
    rank: int
    filename: str
    lineno: int
    repeat: int  # tells apart sites that agree on all the rest


Pair = tuple[ComparedCall | None, ComparedCall | None]


def calls_of(table: pd.DataFrame) -> list[ComparedCall]:
    calls: dict[Any, ComparedCall] = {}
    for row in records(table):
        key = ("row", row["label"]) if row["call_id"] is None else row["call_id"]
        calls.setdefault(key, ComparedCall(row, {})).rows[row["io"], row["slot"]] = row
    return list(calls.values())


def align(before: list[ComparedCall], after: list[ComparedCall]) -> list[Pair]:
    """Each call once, in the order of `before`. An extra one of `after` follows its neighbour."""
    partners = dict(_partners(before, after))
    matched = {partner: call for call, partner in partners.items()}
    extra: dict[ComparedCall | None, list[Pair]] = {}
    previous = None
    for call in after:
        if call in matched:
            previous = matched[call]
        else:
            extra.setdefault(previous, []).append((None, call))
    pairs = extra.get(None, [])
    for call in before:
        pairs += [(call, partners.get(call)), *extra.get(call, [])]
    return pairs


def _partners(
    before: list[ComparedCall], after: list[ComparedCall]
) -> Iterator[tuple[ComparedCall, ComparedCall]]:
    if not (before and after):
        return
    from_files = before[0].first["file"] and after[0].first["file"]
    named = all(any(call.first["module"] for call in calls) for calls in (before, after))
    same_ops = [call.op for call in before] == [call.op for call in after]
    two_arrays = from_files and len(before) == len(after) == 1 and not named
    if two_arrays or (same_ops and not (from_files and named)):
        yield from zip(before, after, strict=True)
        return
    # One step or rank may be compared with another.
    ignored = {
        column
        for column in ("step", "rank")
        if all(len({call.first[column] for call in calls}) == 1 for calls in (before, after))
    }
    ours, theirs = _sites(before, ignored), _sites(after, ignored)
    for site, other in _matching_sites(list(ours), list(theirs)):
        steps = theirs[other]
        yield from ((call, steps[step]) for step, call in ours[site].items() if step in steps)


def _sites(calls: list[ComparedCall], ignored: set[str]) -> dict[Site, dict[int, ComparedCall]]:
    sites: dict[Site, dict[int, ComparedCall]] = {}
    seen: Counter[tuple[Site, int]] = Counter()
    for call in calls:
        row = call.first
        step, rank = (0 if column in ignored else row[column] for column in ("step", "rank"))
        site = Site(
            call.op, comparable_name(row["module"]), rank, row["filename"], row["lineno"], 0
        )
        sites.setdefault(site._replace(repeat=seen[site, step]), {})[step] = call
        seen[site, step] += 1
    return sites


def _matching_sites(ours: list[Site], theirs: list[Site]) -> Iterator[tuple[Site, Site]]:
    """Pairs dumped operators by name, and the rest by order, since lines and names change."""
    same = {site for site in set(ours) & set(theirs) if not site.filename}
    yield from ((site, site) for site in same)
    for rank in {site.rank for site in ours}:
        left, right = (
            [site for site in sites if site.rank == rank and site not in same]
            for sites in (ours, theirs)
        )
        ops = [site.op for site in left], [site.op for site in right]
        for at, other_at, count in _common_stretches(*ops):
            yield from zip(left[at : at + count], right[other_at : other_at + count], strict=True)


def _common_stretches(left: list[str], right: list[str]) -> Iterator[tuple[int, int, int]]:
    # Left to itself, difflib would match a repeated layer with whichever copy comes first.
    common = min(len(left), len(right))
    head = next((at for at in range(common) if left[at] != right[at]), common)
    tail = next((at for at in range(common - head) if left[~at] != right[~at]), common - head)
    yield 0, 0, head
    middles = left[head : len(left) - tail], right[head : len(right) - tail]
    for at, other_at, count in difflib.SequenceMatcher(None, *middles, False).get_matching_blocks():
        yield head + at, head + other_at, count
    yield len(left) - tail, len(right) - tail, tail
