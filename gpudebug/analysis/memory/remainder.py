"""What is left of the process's growth, at each sample, once all that is known has been taken off.

The resident size alone misleads both ways: a traced block may never be touched, and malloc keeps
what was freed. So the host's growth is split into three parts that do not have those faults:

- what malloc has handed out, less the traced blocks, which come from there too;
- the arenas of Python's small objects;
- the resident pages beyond malloc's and Python's, which some library has mapped for itself.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis.memory import untraced
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.process_curves import ProcessCurve, process_curves
from gpudebug.analysis.memory.traced_levels import TracedLevels
from gpudebug.analysis.memory.usage import usage
from gpudebug.store.tables.memory import PROCESS_GROWTH
from gpudebug.store.tables.process import UNTOUCHED_BLOCKS
from gpudebug.store.trace import Trace

WARNING_BYTES = 64 << 20
# A thread may be held up between taking a block and recording it.
EVENT_DELAY_NS = 100_000_000
SAMPLED_DELAY_NS = 1_000_000_000  # for a library whose arrays are themselves sampled
SAMPLED_ALLOCATORS = {"jax"}
UNMAPPING_NS_PER_BYTE = 0.5  # a freed block stays resident while the system takes its pages back
UNCOUNTED_SLACK = 2  # holes can make a heap twice as large as what is live

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Remainder:
    """The arrays have an entry for each sample of `curve`."""

    curve: ProcessCurve
    nbytes: Ints  # errs low, so that an alarm can rest on it
    course: Ints  # errs high for a moment at times, but rises when the memory does
    parts: dict[str, Ints]  # of `nbytes` on the host: "malloc", "python" and "mapped"
    traced_bytes: int  # the most that traced memory rose
    compiler_bytes: int = 0

    @property
    def peak_bytes(self) -> int:
        return int(self.nbytes.max())


def remainders(trace: Trace) -> list[Remainder]:
    """For this process's devices on which it may matter."""
    return trace.derived(_work_out)


def grown_devices(trace: Trace) -> set[str]:
    return {each.curve.device for each in remainders(trace) if each.peak_bytes >= WARNING_BYTES}


def _work_out(trace: Trace) -> list[Remainder]:
    # What lost events allocated could not be told from what is not traced.
    if trace.meta.get("dropped_events") or trace.meta.get("write_error"):
        return []
    return [
        (_on_host if curve.device == "host" else _on_gpu)(trace, curve)
        for curve in process_curves(trace)
        if not curve.worker
        and curve.column("grown_bytes").max() + _given_back(trace) >= WARNING_BYTES
    ]


def _given_back(trace: Trace) -> int:
    """Older blocks that were freed make room in which other memory can grow unseen."""
    if not len(trace.events):
        return 0
    older = ledger(trace).older
    return int(older["nbytes"].to_numpy()[older["free_seq"].to_numpy() >= 0].sum())


def _on_host(trace: Trace, curve: ProcessCurve) -> Remainder:
    time_ns, samples = curve.column("time_ns"), curve.samples
    began_ns, exact = time_ns - curve.column("span_ns"), samples["exact"].to_numpy()
    grown, allocated, reserved, python = (
        curve.column(f"{name}_bytes") for name in ("grown", "allocated", "reserved", "python")
    )
    has_counts = bool(allocated.any())  # false under another malloc than glibc's
    counted = samples["counted"].to_numpy() & has_counts
    compiling = samples["compiling"].to_numpy()
    compiler = _accrued(grown, compiling)
    grown = grown - compiler
    allocated, reserved, python = (
        each - _accrued(each, compiling) for each in (allocated, reserved, python)
    )

    pools = usage(trace, "pool").groups
    pools = pools[pools["worker"] == ""]
    in_malloc = pools[untraced.is_in_malloc(pools)]
    levels = TracedLevels(trace, in_malloc.index)
    traced_bytes = int((in_malloc["peak_bytes"] - in_malloc["start_bytes"]).sum())
    is_sampled = not SAMPLED_ALLOCATORS.isdisjoint(in_malloc["allocator"])
    delay_ns = np.where(exact, 0, SAMPLED_DELAY_NS if is_sampled else EVENT_DELAY_NS)
    # Probes hand in their last events after the last sample.
    until_ns = np.where(exact & (time_ns == time_ns[-1]), levels.end_ns, time_ns + delay_ns)
    traced = levels.highest(began_ns - delay_ns, until_ns)
    unmapping_ns = np.where(exact, 0, int(UNMAPPING_NS_PER_BYTE * in_malloc["peak_bytes"].sum()))
    leaving = levels.highest(began_ns - delay_ns - unmapping_ns, until_ns) - levels.at(time_ns)

    # Pinned and managed memory is resident on the host, and on some machines a GPU's own is too.
    elsewhere = int(untraced.most_held(pools.drop(in_malloc.index)).sum())
    not_new = elsewhere + last_figure(trace, "host", "filled_bytes")
    untouched = _untouched(trace, time_ns)
    mapped = grown - (reserved - untouched) - python - not_new
    noise = untraced.resident_noise_bytes(last_figure(trace, "host", "threads"))
    parts = {
        "malloc": allocated - traced,
        "python": python.clip(0),
        "mapped": np.where(mapped - leaving > noise, mapped - leaving, 0),
    }
    by_parts = (parts["malloc"] + parts["mapped"]).clip(0) + parts["python"]
    ever = levels.highest(np.zeros_like(time_ns), until_ns)
    roughly = grown - not_new - UNCOUNTED_SLACK * ever
    roughly = np.where(roughly > noise, roughly, 0)
    # What malloc hands out need not be touched, and then the process has not grown.
    at_most = grown - levels.at(time_ns).clip(None, 0)
    own = _own_bytes(trace, curve, grown)
    nbytes = np.where(counted, np.minimum(by_parts, at_most), roughly) - own

    now = levels.at(began_ns)
    if counted.mean() >= 0.5:
        course = (allocated - now).clip(0) + python.clip(0) + _falling_only_with(grown, mapped)
        course = pd.Series(np.minimum(course, at_most)).where(counted).ffill().fillna(0).to_numpy()
    else:
        course = _falling_only_with(grown, grown - now + untouched - not_new)
    course = (course - own).astype(np.int64)
    return Remainder(curve, nbytes.clip(0), course, parts, traced_bytes, int(compiler.max()))


def _on_gpu(trace: Trace, curve: ProcessCurve) -> Remainder:
    time_ns, grown = curve.column("time_ns"), curve.column("grown_bytes")
    began_ns = time_ns - curve.column("span_ns")
    pools = usage(trace, "pool").groups
    pools = pools[(pools["worker"] == "") & (pools["device"] == curve.device)]
    levels = TracedLevels(trace, pools.index)
    is_sampled = not SAMPLED_ALLOCATORS.isdisjoint(pools["allocator"])
    delay_ns = np.full(len(time_ns), SAMPLED_DELAY_NS if is_sampled else EVENT_DELAY_NS)
    until_ns = time_ns + delay_ns
    if trace.meta.get("status") not in ("running", "unfinished"):
        delay_ns[-1], until_ns[-1] = 0, levels.end_ns
    held = levels.most_held(began_ns - delay_ns, until_ns)
    course = grown - levels.most_held(began_ns, time_ns)
    return Remainder(curve, (grown - held).clip(0), course, {}, int(held.max()))


def last_figure(trace: Trace, device: str, name: str) -> int:
    """From this process's last row of PROCESS_GROWTH, or 0."""
    rows = trace.table(PROCESS_GROWTH)
    values = rows.loc[(rows["worker"] == "") & (rows["device"] == device), name]
    return int(values.iloc[-1]) if len(values) else 0


def _accrued(values: Ints, when: NDArray[np.bool_]) -> Ints:
    """The sum of the changes up to each sample at which `when` holds. It stays at or above 0."""
    total = np.cumsum(np.diff(values, prepend=values[0]) * when)
    accrued: Ints = total - np.minimum.accumulate(total).clip(None, 0)
    return accrued


def _own_bytes(trace: Trace, curve: ProcessCurve, grown: Ints) -> Ints:
    """The most that gpudebug itself may hold by each sample."""
    own, rise = curve.samples["own"].to_numpy(), np.diff(grown, prepend=0)
    level, levels, was_own = 0, [], False
    for is_own, change, total in zip(own.tolist(), rise.tolist(), grown.tolist(), strict=True):
        was_own = is_own or (was_own and change < 0)  # its temporaries die just after it returns
        level = max(min(level + change * was_own, total), 0)
        levels.append(level)
    time_ns = curve.column("time_ns")
    share_of_run = np.where(time_ns < untraced.LIVE_AFTER_NS, 0, time_ns / max(time_ns[-1], 1))
    background = (untraced.background_bytes(trace, "") * share_of_run).astype(np.int64)
    # A copy that malloc puts in pages which are resident already is in no sample of ours.
    most: Ints = np.maximum.accumulate(levels).clip(trace.meta.get("copied_bytes", 0)) + background
    return most


def _untouched(trace: Trace, time_ns: Ints) -> Ints:
    blocks = trace.table(UNTOUCHED_BLOCKS)
    blocks = blocks[blocks["worker"] == ""].sort_values("time_ns")
    totals = np.append(0, blocks["nbytes"].to_numpy(np.int64).cumsum())
    untouched: Ints = totals[np.searchsorted(blocks["time_ns"].to_numpy(), time_ns, "right")]
    return untouched


def _falling_only_with(resident: Ints, part: Ints) -> Ints:
    """A part of the resident size seems to dip while a new block waits to be filled."""
    level, levels = 0, []
    for fall, value in zip(np.diff(resident, prepend=0).clip(None, 0), part, strict=True):
        level = max(level + fall, value, 0)
        levels.append(level)
    return np.array(levels, np.int64)
