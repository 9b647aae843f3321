"""A paged, sortable, searchable table over a DataFrame."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anywidget
import pandas as pd
import traitlets

from gpudebug.capture.muting import muted
from gpudebug.views.assets import bundle
from gpudebug.views.paging import Column, Pager


class Table(anywidget.AnyWidget):  # type: ignore[misc]
    """Shows a `Pager` in the browser. Only the page in view is formatted and sent.

    `selected` is the index label of the picked row, or None. Observe it to hear of clicks; set it
    to pick a row and turn to its page.
    """

    _esm = bundle("dom.js", "table.js", Path(__file__).parent / "web" / "table_widget.js")
    _css = bundle("theme.css", "table.css")

    page = traitlets.Dict().tag(sync=True)
    empty_text = traitlets.Unicode("Nothing to show.").tag(sync=True)
    searchable = traitlets.Bool(True).tag(sync=True)
    selected = traitlets.Any(None, allow_none=True)

    def __init__(self, pager: Pager, **traits: Any) -> None:
        self._pager = pager
        self._lock = threading.RLock()  # a live refresh and the browser use different threads
        super().__init__(page=self._pager.page(), **traits)
        self.on_msg(self._receive)

    @property
    def frame(self) -> pd.DataFrame:
        return self._pager.frame

    def set_frame(self, frame: pd.DataFrame, columns: Sequence[Column | str] | None = None) -> None:
        """Shows other rows, keeping the search, the order, the page and the selection."""
        with self._lock:
            self._pager.set_frame(frame, columns)
            self.page = self._pager.page(self.selected)

    @traitlets.observe("selected")
    def _show_selected(self, change: Any) -> None:
        with self._lock:
            self._pager.turn_to(self.selected)
            self.page = self._pager.page(self.selected)

    def _receive(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        with muted():
            if "select" in message:
                # Outside the lock: observers may wait for a thread that is refreshing this table.
                for label in self.frame.index[message["select"] :][:1].tolist():
                    self.selected = label
                return
            with self._lock:
                self._pager.query(**message["query"])
                self.page = self._pager.page(self.selected)
