"""The data of the segment picture: every segment on one scale, its blocks coloured by line."""

from typing import Any

import numpy as np
import pandas as pd

from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.segments import SegmentMap, failure_seqs
from gpudebug.analysis.memory.usage import usage
from gpudebug.analysis.timeline.bands import Band, stream_name
from gpudebug.store.tables.memory import POOLS
from gpudebug.store.tables.segments import SEGMENT_CHANGES
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_count, format_line
from gpudebug.views.palette import band_colour

END, PEAK, FAILURE = "End", "Peak", "Last failure"
ROWS = 10
CELLS_PER_ROW = 600  # blocks smaller than a cell are drawn as one with their neighbours
MAX_SEGMENTS = 2000
MAX_LINES = 8


def pool_names(trace: Trace) -> dict[int, str]:
    """Of the pools that have segments, by their ids."""
    pools = trace.table(POOLS)
    known = pools[pools.index.isin(trace.table(SEGMENT_CHANGES)["pool_id"])]
    names = (known["worker"] + " " + known["device"]).str.strip()
    return dict(zip(known.index.tolist(), names, strict=True))


def last_failures(trace: Trace) -> dict[int, int]:
    """By pool."""
    book = ledger(trace)
    return {int(book.pool_of_lane[book.lane_id[seq]]): seq for seq in failure_seqs(trace)}


def moments(trace: Trace, pool_id: int) -> dict[str, int | None]:
    """The events that are worth a picture, by name. None is the end."""
    used, found = usage(trace), dict[str, int | None]()
    if len(trace.events) and used.group_of_pool[pool_id] >= 0:
        found[PEAK] = int(used.groups["peak_seq"].iloc[used.group_of_pool[pool_id]])
    if (failure := last_failures(trace).get(pool_id)) is not None:
        found[FAILURE] = failure
    return found | {END: None}


def picture(found: SegmentMap, pool_id: int) -> dict[str, Any]:
    """What segments.js draws. Widths and offsets are percentages of a row and of a segment."""
    segments = found.segments[found.segments["pool_id"] == pool_id]
    blocks = found.blocks[found.blocks["segment_id"].isin(segments.index)]
    if segments.empty:
        return {"summary": "No segment is held at this moment.", "legend": [], "segments": []}
    legend, key = _legend(blocks)
    row_bytes = max(segments["total_bytes"].max(), segments["total_bytes"].sum() // ROWS, 1)
    shown = segments.nlargest(MAX_SEGMENTS, "total_bytes")
    sizes = shown["total_bytes"].to_dict()
    pieces: dict[int, list[Any]] = {segment_id: [] for segment_id in shown.index}
    piece: Any
    for piece in _pieces(blocks.assign(key=key), row_bytes / CELLS_PER_ROW).itertuples():
        if piece.segment_id in pieces:
            scale = 100 / sizes[piece.segment_id]
            span = [round(piece.start * scale, 3), round((piece.end - piece.start) * scale, 3)]
            pieces[piece.segment_id].append([*span, piece.key, _describe_piece(piece)])
    rows: Any = shown.itertuples()
    drawn = [
        {
            "id": segment.Index,
            "width": round(100 * segment.total_bytes / row_bytes, 3),
            "text": f"{format_bytes(segment.total_bytes)} segment at {segment.address:#x}, "
            f"stream {stream_name(segment.stream)}: {format_bytes(segment.free_bytes)} free",
            "pieces": pieces[segment.Index],
        }
        for segment in rows
    ]
    return {"summary": _summary(segments, len(shown)), "legend": legend, "segments": drawn}


def _summary(segments: pd.DataFrame, shown: int) -> str:
    empty = segments["blocks"] == 0
    text = (
        f"{format_bytes(segments['total_bytes'].sum())} in {format_count(len(segments), 'segment')}"
        f" = {format_bytes(segments['used_bytes'].sum())} in use"
        f" + {format_bytes(segments['free_bytes'][~empty].sum())} free around live blocks"
        f" + {format_bytes(segments['free_bytes'][empty].sum())} in empty segments."
        f" Largest gap: {format_bytes(segments['largest_free_bytes'].max())}."
    )
    return text + (f" The {shown:,} largest are drawn." if shown < len(segments) else "")


def _legend(blocks: pd.DataFrame) -> tuple[list[dict[str, Any]], Any]:
    """The lines with the most bytes, then the rest; and each block's place among them."""
    places = pd.MultiIndex.from_arrays([blocks["filename"].astype(object), blocks["lineno"]])
    known = (blocks["filename"] != "").to_numpy()
    sizes = pd.Series(blocks["extent_bytes"].to_numpy(), places)[known].groupby(level=[0, 1]).sum()
    top = sizes.nlargest(MAX_LINES).index
    bands = [Band(format_line(*place), "key", colour=rank) for rank, place in enumerate(top)]
    bands += [Band("other lines", "other"), Band("no known line", "older")]
    legend: list[dict[str, Any]] = [{"label": b.label, "colour": band_colour(b)} for b in bands]
    for entry, (filename, lineno) in zip(legend, top, strict=False):
        entry["line"] = [filename, int(lineno)]
    key = top.get_indexer(places) if len(top) else np.full(len(blocks), -1)
    key = np.where(key >= 0, key, len(top) + ~known)
    totals = np.bincount(key, blocks["extent_bytes"], len(legend))
    for entry, total in zip(legend, totals, strict=True):
        entry["size"] = format_bytes(total) if total else ""
    return legend, key


def _pieces(blocks: pd.DataFrame, cell_bytes: float) -> pd.DataFrame:
    """A row for each block. Small blocks in one cell share a row, named after the largest."""
    start, extent = blocks["offset_bytes"], blocks["extent_bytes"]
    cell = np.where(extent < cell_bytes, start // cell_bytes, -1 - np.arange(len(blocks)))
    grouped = (
        blocks.assign(cell=cell, end=start + extent)
        .astype({"filename": object, "source": object})
        .sort_values("extent_bytes")
        .groupby(["segment_id", "cell"], as_index=False)
    )
    return grouped.agg(
        start=("offset_bytes", "min"),
        end=("end", "max"),
        nbytes=("nbytes", "sum"),
        blocks=("nbytes", "size"),
        **{name: (name, "last") for name in ("key", "filename", "lineno", "source")},
    )


def _describe_piece(piece: Any) -> str:
    text = format_bytes(piece.nbytes) + (f" in {piece.blocks:,} blocks" if piece.blocks > 1 else "")
    if piece.filename:
        if piece.blocks > 1:
            text += ", the largest"
        text += f" from {format_line(piece.filename, piece.lineno)}"
    return text + (f": {piece.source[:80]}" if piece.source else "")
