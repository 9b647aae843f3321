"""The timeline tab: the kernel's side of timeline.js."""

import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import anywidget
import pandas as pd
import traitlets

from gpudebug.analysis.memory.blocks import blocks_table
from gpudebug.analysis.memory.folded import folded_event_count
from gpudebug.analysis.memory.lines import lines
from gpudebug.analysis.timeline.bands import Band, Filters
from gpudebug.analysis.timeline.chart import Axis, Chart
from gpudebug.analysis.timeline.marks import timed_findings
from gpudebug.analysis.timeline.scopes import find_scope
from gpudebug.analysis.timeline.selection import Moment, Stretch, selection_table
from gpudebug.capture.muting import muted
from gpudebug.log import get_logger
from gpudebug.store.trace import Trace
from gpudebug.units import parse_bytes
from gpudebug.views.assets import TIMELINE_SCRIPTS, TIMELINE_STYLES, bundle
from gpudebug.views.inspector import Inspector
from gpudebug.views.scene import MAX_COLUMNS, Scene, without_bytes
from gpudebug.widgets.panel import Focus, Pick

OVERVIEW_COLUMNS = 400  # the overview is widget state, which a notebook may save


class Timeline(anywidget.AnyWidget):  # type: ignore[misc]
    """The timeline widget. It answers the browser's requests to zoom, filter and select.

    `scene` and `state` hold all that the first drawing needs, so a busy kernel does not delay it.
    """

    _esm = bundle(*TIMELINE_SCRIPTS, Path(__file__).parent / "web" / "timeline_widget.js")
    _css = bundle(*TIMELINE_STYLES)

    scene = traitlets.Dict().tag(sync=True)
    state = traitlets.Dict().tag(sync=True)

    def __init__(self, trace: Trace, focus: Focus) -> None:
        self._trace, self._focus = trace, focus
        self._lock = threading.RLock()  # a live refresh and the browser use different threads
        self._settings: dict[str, str] = {}
        self._highlighted: int | None = None
        self._picked: Moment | Stretch | None = None
        self._span: list[float] = []
        self._bands: list[Band] = []
        self._built: Scene | None = None
        self._inspector: Inspector | None = None
        self.picked_at = 0.0  # when the reader last changed the selection, on the monotonic clock
        self._range: list[float] | None = None  # what was in view on the other axis
        super().__init__(scene=self._describe_scene(), state=self._describe_state())
        self.on_msg(self._receive)
        focus.observe(self._follow, "picked")

    @property
    def chart(self) -> Chart:
        return self._current.chart

    def selection(self) -> pd.DataFrame:
        with self._lock:
            if self._picked is None:
                return blocks_table(self._trace, [])
            return selection_table(self.chart, self._picked, self._picked.blocks(self.chart))

    def refresh(self, trace: Trace) -> None:
        with self._lock:
            if folded_event_count(trace) != folded_event_count(self._trace):
                self._picked = self._inspector = None  # a fold renumbers the events
            self._trace = trace
            self._rebuild()

    def rest(self) -> None:
        """Gives back the memory of the analysis, which is done again when it is needed."""
        with self._lock:
            self._trace, self._built, self._inspector = replace(self._trace), None, None

    def close(self) -> None:
        if self.comm is not None:
            self._focus.unobserve(self._follow, "picked")
            self._trace, self._built, self._inspector = Trace(), None, None
        super().close()

    @property
    def _current(self) -> Scene:
        with self._lock:
            if self._built is None:
                get = self._settings.get
                stream, thread = (int(get(n, "")) if get(n) else None for n in ("stream", "thread"))
                filters = Filters(stream, thread, parse_bytes(get("least") or 0))
                scope = find_scope(self._trace, get("scope"))
                chart = Chart(
                    self._trace, scope, filters, get("by"), self._highlighted, self._bands
                )
                self._bands = chart.bands
                self._built = Scene(chart, Axis(self._trace, get("axis")))
            return self._built

    def _inspected(self) -> Inspector | None:
        if self._inspector is None and self._picked is not None:
            self._inspector = Inspector(self.chart, self._picked)
        return self._inspector

    def _describe_scene(self) -> dict[str, Any]:
        scene = self._current.describe(OVERVIEW_COLUMNS)
        scene["settings"] = {"least": "", **self._settings, **scene["settings"]}
        return scene | {"range": self._range}

    def _describe_state(self) -> dict[str, Any]:
        inspector = self._inspected()
        selection = inspector and {**inspector.describe(), "span": self._span}
        marked = (line := self._focus.picked.line) and list(line)
        return {"highlighted": self._highlighted, "marked": marked, "selection": selection}

    def _rebuild(self) -> None:
        earlier = self._inspector and (self._inspector.pager, self._inspector.selected)
        self._built = self._inspector = None
        if earlier and (inspector := self._inspected()):
            inspector.resume(*earlier)
        with self.hold_sync():
            self.scene, self.state = self._describe_scene(), self._describe_state()

    def _receive(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        with muted():
            try:
                self._handle(message)
            except Exception as error:  # a comm handler's traceback would be shown nowhere
                get_logger("WIDGET").debug("could not handle %r", message, exc_info=True)
                self.send({"notice": str(error) or repr(error), "request": message.get("request")})

    def _handle(self, message: dict[str, Any]) -> None:
        with self._lock:
            if "frame" in message:
                self._send_frame(message["request"], **message["frame"])
                return
            [(name, argument)] = message.items()
            pick = getattr(self, f"_on_{name}")(argument)
        if pick:  # outside the lock: other panels follow the focus under locks of their own
            self._focus.picked = pick
        with self._lock:
            self.state = self._describe_state()
        if name != "query":  # a search is sent late, and would wipe what a later action was told
            self.send({"notice": ""})

    def _send_frame(self, request: str, x0: float, x1: float, columns: int) -> None:
        frame = self._current.frame(x0, x1, max(min(columns, MAX_COLUMNS), 1))
        buffers: list[bytes] = []
        self.send({"request": request, "frame": without_bytes(frame, buffers)}, buffers)

    def _on_set(self, settings: dict[str, str]) -> None:
        parse_bytes(settings.get("least", "").strip() or 0)  # refuse it before it is kept
        if "scope" in settings:
            self._settings = {k: v for k, v in self._settings.items() if k in ("axis", "least")}
        if settings.keys() & {"scope", "by"}:
            self._highlighted = None
        self._settings |= {name: value.strip() for name, value in settings.items()}
        self._rebuild()

    def _on_axis(self, wanted: dict[str, Any]) -> None:
        axis, self._range = Axis(self._trace, wanted["name"]), None
        if wanted["range"]:
            x0, x1 = wanted["range"]
            first, stop = self._current.axis.edges(x0, x1, 1).tolist()
            self._range = Stretch(first, stop).span(axis)
        if self._picked:
            self._span = self._picked.span(axis)
        self._on_set({"axis": axis.name})

    def _on_highlight(self, wanted: dict[str, Any]) -> Pick | None:
        self._highlight(wanted["key"], wanted["by"])
        if wanted["by"] != "line":
            return None
        return Pick(self, self._focus.picked.time_ns, self._place(wanted["key"]))

    def _on_pick(self, at: dict[str, Any]) -> Pick:
        axis = self._current.axis
        moment = (
            Moment.at_time(axis, at["time_ns"])
            if "time_ns" in at
            else Moment.at(axis, at["x"], at["seq"])
        )
        inspector = self._select(moment, [at["x"]])
        if at.get("failure"):
            call_id = int(self._trace.events.take("call_id", [moment.seq])[0])
            line = self._place(int(self.chart.book.line_id[moment.seq]))
            return Pick(self, moment.time_ns, line, call_id if call_id >= 0 else None, True)
        if at.get("finding") is not None:
            found = self._trace.derived(timed_findings).iloc[at["finding"]]
            return Pick(self, moment.time_ns, *_line_and_call(found))
        if "time_ns" in at:  # a log record
            return Pick(self, moment.time_ns)
        inspector.select_in_band(at.get("band"))
        return self._selected_block(moment.time_ns)

    def _on_block(self, at: dict[str, Any]) -> Pick:
        moment = Moment.during(self.chart, self._current.axis, at["block_id"], at["x"])
        self._select(moment, [at["x"]]).select(at["block_id"])
        return self._selected_block(moment.time_ns)

    def _on_brush(self, span: list[float]) -> None:
        first, stop = self._current.axis.edges(span[0], span[1], 1).tolist()
        self._select(Stretch(first, stop), span)

    def _on_clear(self, _: Any) -> Pick:
        self._picked = self._inspector = None
        return Pick(self)

    def _on_query(self, query: dict[str, Any]) -> None:
        if inspector := self._inspected():
            inspector.pager.query(**query)

    def _on_row(self, position: int) -> Pick:
        if inspector := self._inspected():
            inspector.select(int(inspector.table.index[position]))
        return self._selected_block(self._focus.picked.time_ns)

    def _select(self, picked: Moment | Stretch, span: list[float]) -> Inspector:
        self._picked, self._span, self.picked_at = picked, span, time.monotonic()
        self._inspector = Inspector(self.chart, picked)
        return self._inspector

    def _highlight(self, key: int | None, by: str) -> None:
        self._highlighted, chart = key, self.chart
        if by != chart.keys.by or key not in (None, *(band.key for band in chart.bands)):
            self._settings["by"] = by
            self._rebuild()

    def _selected_block(self, time_ns: int | None) -> Pick:
        if self._inspector is None or self._inspector.selected is None:
            return Pick(self, time_ns, is_block=True)
        block: Any = self._inspector.table.loc[self._inspector.selected]
        made_ns = block["alloc_time_ns"]
        allocation = None if pd.isna(made_ns) else (int(made_ns), int(block["nbytes"]))
        return Pick(self, time_ns, *_line_and_call(block), True, allocation)

    def _place(self, line_id: int | None) -> tuple[str, int] | None:
        row = None if line_id is None else lines(self._trace).table.iloc[line_id]
        return None if row is None or not row["filename"] else (row["filename"], int(row["lineno"]))

    def _follow(self, change: Any) -> None:
        if change.new.by is self or change.old is change.new:
            return
        with self._lock, muted():
            if change.new.time_ns not in (None, change.old.time_ns):
                axis = self._current.axis
                moment = Moment.at_time(axis, change.new.time_ns)
                self._select(moment, moment.span(axis))
            self.state = self._describe_state()


def _line_and_call(row: Any) -> tuple[tuple[str, int] | None, int | None]:
    line = (str(row["filename"]), int(row["lineno"])) if row["filename"] else None
    return line, None if pd.isna(row["call_id"]) else int(row["call_id"])
