"""The segments tab: how the live blocks lie in PyTorch's segments at a chosen moment."""

import threading
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import numpy as np
import pandas as pd
import traitlets

from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.segments import failure_seqs, segment_map
from gpudebug.analysis.memory.usage import usage
from gpudebug.capture.muting import muted
from gpudebug.store.tables.memory import POOLS
from gpudebug.store.tables.segments import SEGMENT_CHANGES
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_line
from gpudebug.views.assets import bundle
from gpudebug.views.paging import Column, Pager
from gpudebug.views.segment_map import picture
from gpudebug.widgets.panel import Focus, Panel
from gpudebug.widgets.table import Table

WEB = Path(__file__).parents[1] / "web"
END, PEAK, FAILURE, PICKED = "End", "Peak", "Last failure", "Picked time"
COLUMNS = [
    Column("address", "Segment", hex, style="code muted"),
    Column("total_bytes", "Size", format_bytes),
    Column("used_bytes", "In use", format_bytes),
    Column("free_bytes", "Free", format_bytes),
    Column("largest_free_bytes", "Largest gap", format_bytes),
    Column("blocks", "Blocks"),
    Column("place", "Largest block from", style="wide"),
]


class SegmentPicture(anywidget.AnyWidget):  # type: ignore[misc]
    """Draws the segments and their blocks with segments.js."""

    _esm = bundle("dom.js", WEB / "segments.js")
    _css = bundle("theme.css", WEB / "segments.css")

    picture = traitlets.Dict().tag(sync=True)
    segment_id = traitlets.Int(None, allow_none=True).tag(sync=True)
    line: Any = traitlets.List().tag(sync=True)  # [filename, lineno] to highlight, or empty


class SegmentsPanel(Panel):
    """The segments tab: a choice of moment and device, the picture, and a table of segments."""

    title = "Segments"

    @staticmethod
    def has_content(trace: Trace) -> bool:
        return bool(trace.stored_table(SEGMENT_CHANGES.name))

    def __init__(self, trace: Trace, focus: Focus) -> None:
        super().__init__(trace, focus)
        self._lock = threading.RLock()  # a live refresh and the browser use different threads
        self._updating = self._chosen = False
        self.device = ipywidgets.Dropdown(layout={"width": "max-content"})
        self.moment = ipywidgets.ToggleButtons(style={"button_width": "auto"}).add_class(
            "gd-moments"
        )
        self.map = SegmentPicture()
        empty = pd.DataFrame(columns=[column.name for column in COLUMNS])
        self.table = Table(Pager(empty, COLUMNS, page_size=6), searchable=False)
        controls = ipywidgets.HBox([self.moment, self.device])
        self.widget = ipywidgets.VBox([controls, self.map, self.table]).add_class("gd")
        self._update()
        for control in controls.children:
            control.observe(self._choose, "value")
        traitlets.link((self.map, "segment_id"), (self.table, "selected"))
        self.map.observe(self._line_clicked, "line")
        focus.observe(self._follow, ["time_ns", "line"])

    def refresh(self, trace: Trace) -> None:
        with self._lock:
            grew = len(trace.events) != len(self.trace.events)
            grew |= len(trace.table(SEGMENT_CHANGES)) != len(self.trace.table(SEGMENT_CHANGES))
            super().refresh(trace)
            if grew:
                self._update()

    def close(self) -> None:
        self.focus.unobserve(self._follow, ["time_ns", "line"])
        super().close()

    def _choose(self, change: Any) -> None:
        with self._lock:
            if not self._updating:
                self._chosen = True
                self._update()

    def _follow(self, change: Any) -> None:
        if change.name == "line":
            self.map.line = list(change.new or ())
        else:
            self._chosen = change.new is not None
            self._update(PICKED)

    def _line_clicked(self, change: Any) -> None:
        self.focus.set_trait("line", tuple(change.new) or None)

    def _update(self, wanted: str | None = None) -> None:
        with self._lock, muted():
            self._updating = True
            try:
                self._offer_devices()
                moments = self._moments(self.device.value)
                wanted = wanted or (self.moment.value if self._chosen else FAILURE)
                self.moment.options = list(moments)
                self.moment.value = wanted if wanted in moments else END
            finally:
                self._updating = False
            self._draw(self.device.value, moments[self.moment.value])

    def _offer_devices(self) -> None:
        pools, failed = self.trace.table(POOLS), self._failures()
        known = pools[pools.index.isin(self.trace.table(SEGMENT_CHANGES)["pool_id"])]
        names = (known["worker"] + " " + known["device"]).str.strip()
        wanted = self.device.value if self._chosen else next(reversed(failed), known.index[0])
        self.device.options = list(zip(names, known.index.tolist(), strict=True))
        self.device.value = int(wanted)
        self.device.layout.display = None if len(known) > 1 else "none"

    def _failures(self) -> dict[int, int]:
        """By pool, its last failure."""
        book = ledger(self.trace)
        return {int(book.pool_of_lane[book.lane_id[seq]]): seq for seq in failure_seqs(self.trace)}

    def _moments(self, pool_id: int) -> dict[str, int | None]:
        used, moments = usage(self.trace), dict[str, int | None]()
        if len(self.trace.events) and used.group_of_pool[pool_id] >= 0:
            moments[PEAK] = int(used.groups["peak_seq"].iloc[used.group_of_pool[pool_id]])
        if (failure := self._failures().get(pool_id)) is not None:
            moments[FAILURE] = failure
        moments[END] = None
        if self.focus.time_ns is not None:
            following = np.searchsorted(ledger(self.trace).time_ns, self.focus.time_ns, "right")
            moments[PICKED] = int(following) - 1
        return moments

    def _draw(self, pool_id: int, seq: int | None) -> None:
        found = segment_map(self.trace, seq)
        self.map.segment_id = None
        self.map.picture = picture(found, pool_id)
        rows = found.segments[found.segments["pool_id"] == pool_id]
        places = zip(rows["filename"], rows["lineno"], strict=True)
        rows = rows.assign(
            place=[format_line(name, lineno) if name else "" for name, lineno in places],
            wasted=rows["free_bytes"].where(rows["blocks"] > 0, -1),
        )
        self.table.set_frame(rows.sort_values(["wasted", "total_bytes"], ascending=False))
