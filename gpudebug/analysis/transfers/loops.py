"""Finds the transfers that a loop of the user's repeats, and says how to do without them."""

import re

import pandas as pd

from gpudebug.analysis.diagnosis.syntax import is_repeated
from gpudebug.analysis.memory.inside import Frame, frames_of
from gpudebug.analysis.memory.lines import source_line
from gpudebug.analysis.transfers.table import SUMS
from gpudebug.store.trace import Trace

MIN_PASSES = 3  # of a loop that the source shows
MIN_REPEATS = 20  # where it shows none, as in `max(x)`, or in a function that a library calls
MAX_STACKS = 200  # that are looked at, of those that waited longest
SCALAR_BYTES = 16

_TIMING_TOOL = re.compile(r"timeit|/(profiler|benchmark)/|/triton/testing")
_CLOCK = re.compile(r"\b(perf_counter|monotonic|time|timer|default_timer|\w*elapsed_time)(_ns)?\(")
_BRANCH = re.compile(r"\b(if|elif|while|assert)\b")
_PRINTS = re.compile(r"\b(print|repr|str|format|write|info|debug|set_postfix)\(|\bf['\"]")
_READS = re.compile(r"\b(float|int|bool|complex|item|get|asnumpy|tolist|cpu|numpy|to)\(")
_COMPARES = re.compile(r"(?<![.\w])(max|min|sorted|any|all)\(")


def in_loops(trace: Trace, rows: pd.DataFrame) -> pd.DataFrame:
    """The totals of each stack and kind that the user's code repeats.

    `steady_ns` leaves out the longest wait, which may be for work from before the loop. `inside`
    is the library's function that the user's line called, or "".
    """
    groups = rows.groupby(["worker", "stack_id", "line_id", "library", "kind"])
    totals = groups[SUMS].sum().join(groups["longest_ns"].max()).reset_index()
    totals["steady_ns"] = totals["wait_ns"] - totals["longest_ns"]
    totals = totals[totals["count"] >= MIN_PASSES].nlargest(MAX_STACKS, "steady_ns")
    # Each has its innermost frame first.
    stacks = [frames_of(trace, stack_id)[::-1] for stack_id in totals["stack_id"]]
    is_repeating = [
        _is_users_loop(trace, stack, count) and not (kind == "wait" and _is_timing(trace, stack))
        for stack, count, kind in zip(stacks, totals["count"], totals["kind"], strict=True)
    ]
    return totals.assign(inside=list(map(_called_function, stacks))).loc[is_repeating]


def advice(worst: pd.DataFrame, loops: pd.DataFrame, source: str) -> str:
    """`worst` has the rows of `loops` for the line with this source."""
    [top] = worst.nlargest(1, "steady_ns").to_dict("records")
    where = f"`{top['library']}.where`"
    if top["kind"] == "wait":
        return "wait once, after the loop: work on one stream runs in order anyway"
    is_scalar = top["nbytes"] <= SCALAR_BYTES * top["count"]
    arrays = loops[loops["nbytes"] > SCALAR_BYTES * loops["count"]]
    if top["kind"] == "to_host" and _PRINTS.search(source):
        return "print every so many passes, or collect the values on the GPU and print them later"
    if not is_scalar and {"to_host", "to_device"} <= set(arrays["kind"]):
        return "keep the data on the GPU for the whole loop, and do the host's step there too"
    if top["kind"] == "to_device":
        return "copy the data to the GPU once, before the loop, or in fewer and larger pieces"
    if not is_scalar:
        return "collect the results on the GPU, and copy them to the host once, after the loop"
    if _BRANCH.search(source):
        return f"choose on the GPU with {where}, or test the condition only every so many passes"
    if _READS.search(source):
        return "keep the values on the GPU, and read them once, after the loop"
    if top["inside"]:
        return (
            f"`{top['inside']}` reads values on the host, such as the length of its result; "
            "call it outside the loop, or on more data at a time"
        )
    if builtin := _COMPARES.search(source):
        return f"Python's `{builtin[1]}` reads each value on the host; use {top['library']}'s own"
    return (
        "this line needs a value on the host, such as the number of elements that a mask selects; "
        f"keep the shape fixed, as with {where}, or move it out of the loop"
    )


def _is_users_loop(trace: Trace, stack: list[Frame], count: int) -> bool:
    """A loop within one call of a library, such as a solver's, is not the user's to change."""
    if any(frame.user and is_repeated(trace, frame.filename, frame.lineno) for frame in stack):
        return True
    owners = "".join("u" if frame.user else "l" for frame in stack)
    in_a_thread = "ul" in owners and stack[-1].function.endswith("_bootstrap")
    is_called_back = in_a_thread or bool(re.search("ul+u", owners))
    return count >= MIN_REPEATS and (owners.startswith("u") or is_called_back)


def _is_timing(trace: Trace, stack: list[Frame]) -> bool:
    """Code that times the GPU has to wait for it, and then reads a clock."""
    if any(not frame.user and _TIMING_TOOL.search(frame.filename) for frame in stack):
        return True
    return any(
        frame.filename.startswith("<magic-timeit")
        or any(_CLOCK.search(source_line(trace, frame.filename, frame.lineno + n)) for n in (0, 1))
        for frame in stack
        if frame.user
    )


def _called_function(stack: list[Frame]) -> str:
    depth = next((depth for depth, frame in enumerate(stack) if frame.user), 0)
    is_ours = depth and "/gpudebug/" in stack[depth - 1].filename  # a hook between the two
    return stack[depth - 1].function if depth and not is_ours else ""
