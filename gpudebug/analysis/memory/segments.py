"""How the live blocks lie in a caching allocator's segments, and what that wastes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.blocks import blocks_table, live_block_ids
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.ranges import HeldRanges, Range
from gpudebug.store.events import Action
from gpudebug.store.tables.memory import POOLS, SPACE
from gpudebug.store.tables.segments import DEVICE_FREE, SEGMENT_CHANGES
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_count, format_line

# Events give requested sizes. PyTorch rounds them up, and does not split a remainder of up to
# LARGE_BLOCK_BYTES off a larger block, unless the segment is expandable.
ROUNDING_BYTES = 512
LARGE_BLOCK_BYTES = 1 << 20

# Free bytes around live blocks are worth a remark at the end from this size and share on.
REMARKABLE_BYTES = 256 << 20
REMARKABLE_SHARE = 0.25

_PLACE = ["filename", "lineno", "source"]


@dataclass(frozen=True)
class SegmentMap:
    """An allocator's segments at one moment, and where each live block lies in them."""

    segments: pd.DataFrame  # as `segments_table`
    # Live blocks by address: the columns of `blocks_table`, then segment_id (a row of `segments`),
    # offset_bytes, and extent_bytes (what the block takes up, rounding included).
    blocks: pd.DataFrame


def segments_table(trace: Trace, seq: int | None = None) -> pd.DataFrame:
    """A row per segment just after event `seq`, or at the end, with its largest block's line."""
    return segment_map(trace, seq).segments


def segment_map(trace: Trace, seq: int | None = None) -> SegmentMap:
    segments = _held(trace, seq)
    blocks = _placed(trace, segments, seq)
    inside = blocks.groupby("segment_id")
    gap_before_first = inside["offset_bytes"].min()

    def by_segment(values: "pd.Series[Any]", empty: Any = 0) -> "pd.Series[Any]":
        return values.astype("Int64").reindex(segments.index).fillna(empty).astype(np.int64)

    total = segments["total_bytes"]
    used = by_segment(inside["extent_bytes"].sum())
    largest_gap = pd.concat([inside["gap_bytes"].max(), gap_before_first], axis=1).max(axis=1)
    largest = blocks.sort_values("extent_bytes").drop_duplicates("segment_id", keep="last")
    place = largest.set_index("segment_id")[_PLACE].astype(object).reindex(segments.index)
    segments = segments.assign(
        used_bytes=used,
        free_bytes=total - used,
        largest_free_bytes=by_segment(largest_gap, total),
        blocks=by_segment(inside.size()),
        filename=[name if isinstance(name, str) else "" for name in place["filename"]],
        lineno=by_segment(place["lineno"]),
        source=[text if isinstance(text, str) else "" for text in place["source"]],
    )
    return SegmentMap(segments, blocks.drop(columns="gap_bytes"))


def failure_seqs(trace: Trace) -> list[int]:
    """The failed allocations of pools whose segments are known."""
    book = ledger(trace)
    seqs = np.flatnonzero(book.action == Action.FAILURE)
    known = np.isin(book.pool_of_lane[book.lane_id[seqs]], trace.table(SEGMENT_CHANGES)["pool_id"])
    return [int(seq) for seq in seqs[known]]


def findings(trace: Trace) -> list[Finding]:
    if SEGMENT_CHANGES.name not in trace.tables or trace.table(SEGMENT_CHANGES).empty:
        return []
    for seq in failure_seqs(trace)[-1:]:
        if finding := _behind_failure(trace, seq):
            return [finding]
    found = []
    for _, segments in segments_table(trace).groupby("pool_id"):
        # An expandable segment gives its free pages back, wherever they lie.
        pinned = segments[(segments["blocks"] > 0) & ~segments["expandable"]]
        wasted = int(pinned["free_bytes"].sum())
        if wasted >= max(REMARKABLE_BYTES, REMARKABLE_SHARE * segments["total_bytes"].sum()):
            detail = (
                f"At the end, {format_bytes(wasted)} on {pinned['device'].iloc[0]} is free inside "
                "segments that are in use, so empty_cache() cannot return it."
            )
            found.append(_fragmentation(Severity.REMARK, pinned, detail))
    return found


def _behind_failure(trace: Trace, seq: int) -> Finding | None:
    book, segments = ledger(trace), segments_table(trace, seq)
    segments = segments[segments["pool_id"] == book.pool_of_lane[book.lane_id[seq]]]
    pinned = segments[segments["blocks"] > 0]
    asked, wasted = (
        int(trace.events.read("nbytes", seq, seq + 1)[0]),
        int(pinned["free_bytes"].sum()),
    )
    device_free = int(trace.table(DEVICE_FREE).query("seq == @seq")["free_bytes"].sum())
    # Where the driver alone had enough, a limit stopped the request, and the driver's bytes
    # would not have helped.
    if not wasted or wasted + (device_free if device_free < asked else 0) < asked:
        return None
    largest = int(pinned["largest_free_bytes"].max())
    detail = (
        f"When {format_bytes(asked)} was asked for, {format_bytes(wasted)} was free inside "
        f"{format_count(int((pinned['free_bytes'] > 0).sum()), 'segment')} in use; "
    )
    detail += (
        f"the largest gap was {format_bytes(largest)}."
        if largest < asked
        else "the gaps that were large enough were kept for another stream or pool."
    )
    return _fragmentation(Severity.WARNING, pinned, detail)


def _fragmentation(severity: Severity, pinned: pd.DataFrame, detail: str) -> Finding:
    worst = pinned.sort_values("free_bytes").iloc[-1]
    origin = ""
    if worst["filename"]:
        which = f" in {worst['blocks']:,} blocks, the largest" if worst["blocks"] > 1 else ""
        origin = f"{which} from {format_line(worst['filename'], worst['lineno'])}"
    headline = (
        f"Fragmentation: a {format_bytes(worst['total_bytes'])} segment is "
        f"{100 * worst['free_bytes'] // worst['total_bytes']}% empty, "
        f"pinned by {format_bytes(worst['used_bytes'])}{origin}."
    )
    step = "allocate long-lived tensors before large temporary ones"
    if not worst["expandable"]:
        step = f"start Python with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or {step}"
    return Finding(
        severity,
        Kind.FRAGMENTATION,
        headline,
        [detail],
        next_step=step,
        filename=worst["filename"],
        lineno=worst["lineno"],
    )


def _held(trace: Trace, seq: int | None) -> pd.DataFrame:
    changes, pools = trace.table(SEGMENT_CHANGES), trace.table(POOLS)
    changes = changes[changes["pool_id"].between(0, len(pools) - 1)]
    if seq is not None:
        changes = changes[changes["seq"] <= max(seq, 0)]
    ranges = {pool_id: HeldRanges() for pool_id in sorted(set(changes["pool_id"]))}
    columns = (changes[name].tolist() for name in ("pool_id", "held", *Range._fields))
    for pool_id, held, *changed in zip(*columns, strict=True):
        ranges[pool_id].apply(Range(*changed), held)
    rows = [(pool_id, *held) for pool_id, own in ranges.items() for held in own.segments()]
    types = [("pool_id", "i8"), ("address", "u8"), ("total_bytes", "i8"), ("stream", "u8")]
    segments = pd.DataFrame(np.array(rows, [*types, ("expandable", "?")]))
    return pd.concat(
        [pools[SPACE].iloc[segments["pool_id"]].reset_index(drop=True), segments], axis=1
    )


def _placed(trace: Trace, segments: pd.DataFrame, seq: int | None) -> pd.DataFrame:
    live = blocks_table(trace, live_block_ids(trace, seq) if len(segments) else [])
    segment_id = np.full(len(live), -1)
    for space, own in segments.groupby(SPACE):
        here = (live[SPACE].astype(object) == list(space)).all(axis=1).to_numpy()
        below = np.searchsorted(own["address"], live["address"][here], "right") - 1
        segment_id[here] = np.where(below >= 0, own.index[below], -1)
    live = live.assign(segment_id=segment_id)[segment_id >= 0]
    live = live.sort_values(["segment_id", "address"])
    home = segments.iloc[live["segment_id"]].set_index(live.index)
    live["offset_bytes"] = (live["address"] - home["address"]).astype(np.int64)
    within = live["offset_bytes"].between(0, home["total_bytes"] - 1)
    live, home = live[within], home[within]

    following = live.groupby("segment_id")["offset_bytes"].shift(-1, fill_value=-1)
    room = following.where(following >= 0, home["total_bytes"]) - live["offset_bytes"]
    extent = np.minimum(-(-live["nbytes"] // ROUNDING_BYTES) * ROUNDING_BYTES, room)
    unsplit = (
        (extent > LARGE_BLOCK_BYTES) & (room - extent <= LARGE_BLOCK_BYTES) & ~home["expandable"]
    )
    extent = np.where(unsplit, room, extent)
    return live.assign(extent_bytes=extent, gap_bytes=room - extent)
