"""The list of blocks under the timeline, and the stack of the one that is picked."""

import functools
from typing import Any

import numpy as np
import pandas as pd

from gpudebug.analysis.memory.inside import Frame, frames_of, library_frames
from gpudebug.analysis.timeline.bands import stream_name, thread_name
from gpudebug.analysis.timeline.chart import Chart
from gpudebug.analysis.timeline.selection import Blocks, Moment, Stretch, selection_table
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_count, format_duration, format_line
from gpudebug.views.paging import Column, Pager

MAX_ROWS = 10_000
MAX_STACK_FRAMES = 64
STILL_LIVE = np.iinfo(np.int64).max
PAGE_SIZE = 8


class Inspector:
    """Lists the blocks at a picked moment or in a range, and tracks which one is selected."""

    def __init__(self, chart: Chart, picked: Moment | Stretch) -> None:
        self.chart, self.picked = chart, picked
        blocks = picked.blocks(chart)
        self._tops = _largest_by_band(blocks)
        listed = np.union1d(blocks.largest(MAX_ROWS).block_id, list(self._tops.values()))
        self.table = selection_table(chart, picked, blocks[np.isin(blocks.block_id, listed)])
        labelled = _labelled(chart.trace, self.table)
        self.pager = Pager(labelled, self._columns(labelled), PAGE_SIZE)
        self.selected = int(self.table.index[0]) if len(blocks) else None
        notes = [f"the table has the {MAX_ROWS:,} largest"] if len(blocks) > MAX_ROWS else []
        if isinstance(picked, Moment):
            total, known = int(chart.curve.after([picked.seq]).sum()), int(blocks.nbytes.sum())
            self.title = f"{format_bytes(known)} alive in {format_count(len(blocks), 'block')}"
            if total > known:
                notes.append(f"and {format_bytes(total - known)} from before the recording")
        else:
            made, freed = (
                blocks.nbytes[picked.holds(s)] for s in (blocks.alloc_seq, blocks.free_seq)
            )
            net = int(made.sum() - freed.sum())
            self.title = f"{'+' if net > 0 else ''}{format_bytes(net)} net"
            notes[:0] = [
                f"{format_bytes(sizes.sum())} {verb} in {format_count(len(sizes), 'block')}"
                for sizes, verb in ((made, "allocated"), (freed, "freed"))
            ]
        first_seq = picked.seq if isinstance(picked, Moment) else picked.first
        if chart.folded and first_seq < np.searchsorted(chart.book.time_ns, chart.folded.until_ns):
            notes.append("without folded blocks")
        self.notes = notes

    def select(self, block_id: int) -> None:
        if block_id in self.table.index:
            self.selected = block_id
            self.pager.turn_to(block_id)

    def select_in_band(self, band: int | None) -> None:
        """Selects the largest block of that band, or of the largest band that has blocks."""
        self.selected = (
            next(iter(self._tops.values()), None) if band is None else self._tops.get(band)
        )
        self.pager.turn_to(self.selected)

    def resume(self, pager: Pager, selected: int | None) -> None:
        """Carries over the reader's position from an earlier list."""
        self.pager.query(pager.search, pager.sort, pager.descending, pager.number)
        if selected in self.table.index:
            self.selected = selected

    def describe(self) -> dict[str, Any]:
        stack_id = -1 if self.selected is None else self.table["stack_id"][self.selected]
        return {
            "title": self.title,
            "notes": self.notes,
            "page": self.pager.page(self.selected),
            "block_id": self.selected,
            "stack": stack_frames(self.chart.trace, stack_id),
            "inside": inside_label(self.chart.trace, stack_id),
        }

    def _columns(self, labelled: pd.DataFrame) -> list[Column]:
        timed = self.chart.trace.meta.get("timed", True)
        duration = format_duration if timed else lambda count: format_count(count, "event")
        columns = [Column("nbytes", "Size", format_bytes)]
        if isinstance(self.picked, Moment):
            columns.append(Column("age_ns", "Age", duration, "minor"))
        else:
            columns.append(Column("change", "Change"))

        def lifetime(length: int) -> str:
            return "still live" if length == STILL_LIVE else duration(length)

        columns.append(Column("lifetime_ns", "Lifetime", lifetime))
        if (self.table["filename"] != "").any() or self.table["alloc_seq"].isna().any():
            columns.append(Column("line", "Made at"))
        if (labelled["inside"] != "").any():
            columns.append(Column("inside", "Inside", style="narrow"))
        threads = functools.partial(thread_name, self.chart.trace)
        formats = {"worker": None, "task": None, "stream": stream_name, "thread": threads}
        for name, format in formats.items():
            if self.table[name].nunique() > 1:
                columns.append(Column(name, name.title(), format, "muted"))
        if (self.table["source"] != "").any():
            columns.append(Column("source", "Source", style="code wide"))
        return [*columns, Column("address", "Address", hex, "code muted minor")]


def _largest_by_band(blocks: Blocks) -> dict[int, int]:
    """The id of each band's largest block, the newest of equals. The largest band comes first."""
    totals, found = np.bincount(blocks.band, blocks.nbytes), {}
    for band in np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)].tolist():
        own = blocks[blocks.band == band]
        found[band] = int(own.block_id[own.nbytes == own.nbytes.max()].max())
    return found


def stack_frames(trace: Trace, stack_id: int) -> list[list[Any]]:
    """Innermost first, each as `described_frame` has it."""
    frames = frames_of(trace, stack_id)[::-1][:MAX_STACK_FRAMES]
    return [described_frame(trace, frame) for frame in frames]


def described_frame(trace: Trace, frame: Frame) -> list[Any]:
    """Its place, function and source, and whether it is the user's."""
    is_library = frame.package and not frame.user
    place = frame.label if is_library else format_line(frame.filename, frame.lineno)
    return [place, frame.function, frame.source(trace)[:200], frame.user]


def inside_label(trace: Trace, stack_id: int) -> str:
    """The library's line that made a block, or "". One inside `np.ones` is no news."""
    frames = library_frames(trace, stack_id)
    return frames[-1].label if frames and not frames[-1].in_array_library else ""


def _labelled(trace: Trace, table: pd.DataFrame) -> pd.DataFrame:
    inside = {stack_id: inside_label(trace, stack_id) for stack_id in set(table["stack_id"])}
    labels = list(map(format_line, table["filename"], table["lineno"]))
    unknown = table["alloc_seq"].isna() & (table["stack_id"] < 0)
    lifetime = table["lifetime_ns"].mask(table["live"], STILL_LIVE)
    return table.assign(
        lifetime_ns=lifetime,
        inside=np.array([inside[stack_id] for stack_id in table["stack_id"]], object),
        line=np.where(unknown, "(before the recording)", np.array(labels, object)),
    )
