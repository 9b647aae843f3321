"""What a timeline can show: a memory space, a whole device, or a whole cluster."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis.memory.usage import usage
from gpudebug.errors import UsageError
from gpudebug.store.tables.memory import SPACE
from gpudebug.store.trace import Trace


@dataclass(frozen=True, eq=False)
class Scope:
    """The pools that one timeline adds up."""

    label: str
    has_pool: NDArray[np.bool_]  # by pool id
    space: dict[str, str]  # the columns of SPACE on which its spaces agree
    # Set for single spaces only, so that a sum of spaces is never the default.
    urgency: tuple[bool, ...] = ()
    failed: bool = False
    peak_bytes: int = 0


def scopes(trace: Trace) -> list[Scope]:
    """Single spaces, GPUs first, then their sums."""
    return trace.derived(_list)


def find_scope(trace: Trace, label: str | None = None, **space: str) -> Scope:
    """The scope with this label, or else the first to show of those that match `space`.

    Scopes with failures come first, then those with events, then GPUs, then larger peaks.
    """
    known = scopes(trace)
    if not known:
        raise UsageError("This recording has no allocations, so it has no timeline.")
    matching = [s for s in known if label in (None, s.label) and space.items() <= s.space.items()]
    if not matching:
        wanted = label or ", ".join(f"{name}={value!r}" for name, value in space.items())
        labels = "; ".join(scope.label for scope in known)
        raise UsageError(f"No memory space matches {wanted}. This recording has: {labels}.")
    return max(matching, key=lambda scope: (scope.urgency, scope.peak_bytes))


def worker_scopes(trace: Trace, scope: Scope) -> list[Scope]:
    """This kind of memory on each worker, or nothing outside a cluster."""
    memory = scope.space["memory"]
    alike = [
        other
        for other in scopes(trace)
        if other.urgency
        and other.space["memory"] == memory
        and other.space["allocator"] == scope.space.get("allocator", other.space["allocator"])
    ]
    return alike if len({other.space["worker"] for other in alike}) > 1 else []


def _list(trace: Trace) -> list[Scope]:
    used = usage(trace)
    found = []
    for group_id, row in enumerate(used.groups.to_dict("records")):
        space = {name: row[name] for name in SPACE}
        active = row["allocations"] + row["frees"] > 0
        failed = row["failures"] > 0
        urgency = (failed, active, row["memory"] in ("device", "managed"))
        has_pool = used.group_of_pool == group_id
        found.append(Scope(_label(space), has_pool, space, urgency, failed, row["peak_bytes"]))
    if len(found) > 1:
        found += _sums(used.groups, used.group_of_pool, ["worker", "device", "memory"], "allocator")
        found += _sums(used.groups, used.group_of_pool, ["allocator", "memory"], "worker")
    return found


def _sums(
    groups: pd.DataFrame, group_of_pool: NDArray[np.int32], same: list[str], over: str
) -> list[Scope]:
    sums = []
    for _, members in groups.groupby(same, sort=False):
        if members[over].nunique() > 1:
            space = {name: members[name].iloc[0] for name in same}
            label = _label({**space, over: f"all {over}s"})
            sums.append(Scope(label, np.isin(group_of_pool, members.index), space))
    return sums


def _label(space: dict[str, str]) -> str:
    obvious = "host" if space.get("device", space["memory"]) == "host" else "device"
    memory = "" if space["memory"] == obvious else space["memory"]
    parts = [*(space.get(name) for name in ("worker", "device", "allocator")), memory]
    return " · ".join(filter(None, parts))
