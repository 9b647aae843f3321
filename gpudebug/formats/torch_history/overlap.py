"""Finds the new entries in PyTorch's history, a ring buffer that is read again and again.

The last entries of one reading (its tail) are searched for in the next.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

TAIL_ENTRIES = 256
# Entries have no ids, and each snapshot converts their CPU cycles to times again. So a time can
# shift between snapshots, and an interval can change by rounding and by clock drift.
SHIFT_US = 50_000
ROUNDING_US = 2
DRIFT = 1e-3

_time_us = itemgetter("time_us")

Tail = list[tuple[tuple[Any, ...], int]]


def tail_of(entries: Sequence[Any]) -> Tail:
    return [(_what(entry), entry["time_us"]) for entry in entries[-TAIL_ENTRIES:]]


def first_new(tail: Tail, entries: Sequence[Any]) -> int | None:
    """The index of the entry that follows the tail, or None if the tail is no longer there."""
    if not tail:
        return 0
    last, last_us = tail[-1]
    low = bisect_left(entries, last_us - SHIFT_US, key=_time_us)
    high = bisect_right(entries, last_us + SHIFT_US, key=_time_us)
    alike = [index for index in range(low, high) if _what(entries[index]) == last]
    alike.sort(key=lambda index: abs(entries[index]["time_us"] - last_us))
    # A loop repeats its entries, so a partial match at the ring's start must match in time too.
    needed = [
        index for index in alike if index + 1 >= len(tail) or _same_time(entries[index], last_us)
    ]
    return next((index + 1 for index in needed if _ends_at(tail, entries, index)), None)


def first_after(tail: Tail, entries: Sequence[Any]) -> int:
    """A fallback for `first_new`: the index of the first entry that is later than the tail."""
    return bisect_right(entries, tail[-1][1], key=_time_us) if tail else 0


def _same_time(entry: Any, time_us: int) -> bool:
    return bool(abs(entry["time_us"] - time_us) <= ROUNDING_US)


def _ends_at(tail: Tail, entries: Sequence[Any], end: int) -> bool:
    shift_us = entries[end]["time_us"] - tail[-1][1]
    for (what, time_us), index in zip(reversed(tail), range(end, -1, -1), strict=False):
        slack_us = ROUNDING_US + DRIFT * (tail[-1][1] - time_us)
        entry = entries[index]
        if _what(entry) != what or abs(entry["time_us"] - shift_us - time_us) > slack_us:
            return False
    return True


def _what(entry: Any) -> tuple[Any, ...]:
    return entry["action"], entry.get("addr"), entry["size"]
