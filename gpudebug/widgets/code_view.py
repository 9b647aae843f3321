"""Highlighted replay code round the selected call."""

from pathlib import Path
from typing import Any

import anywidget
import traitlets
from pygments.lexers.python import PythonLexer

from gpudebug.capture.muting import muted
from gpudebug.replay.program import Line
from gpudebug.replay.table import Listing
from gpudebug.views.assets import bundle
from gpudebug.views.listing import token_style

WEB = Path(__file__).parent / "web"
WINDOW_LINES = 120
MAX_LINE_CHARACTERS = 4000


class CodeView(anywidget.AnyWidget):  # type: ignore[misc]
    """Shows replay code.

    Only a window of lines is highlighted and sent. `selected` is a call id, or None.
    """

    _esm = bundle("dom.js", WEB / "code_view.js")
    _css = bundle("theme.css", WEB / "code_view.css")

    window = traitlets.Dict().tag(sync=True)
    selected = traitlets.Int(None, allow_none=True).tag(sync=True)

    def __init__(self, listing: Listing, **traits: Any) -> None:
        self._lexer, self._first = PythonLexer(stripnl=False, ensurenl=False), 0
        super().__init__(**traits)
        self.set_listing(listing)
        self.on_msg(self._receive)

    def set_listing(self, listing: Listing) -> None:
        self._listing = listing
        self._show(self._first)

    @traitlets.observe("selected")
    def _turn_to_selected(self, change: Any) -> None:
        number = self._listing.line_of_call.get(change.new)
        if number is not None and not self._first <= number < self._first + WINDOW_LINES:
            self._show(number - WINDOW_LINES // 2)

    def _receive(self, widget: Any, message: dict[str, int], buffers: Any) -> None:
        with muted():
            self._show(self._first + message["turn"] * WINDOW_LINES)

    def _show(self, first: int) -> None:
        lines = self._listing.lines
        self._first = first = max(min(first, len(lines) - WINDOW_LINES), 0)
        shown = lines[first : first + WINDOW_LINES]
        self.window = {
            "before": first,
            "after": len(lines) - first - len(shown),
            "lines": [self._highlighted(line) for line in shown],
        }

    def _highlighted(self, line: Line) -> dict[str, Any]:
        text = line.text
        if len(text) > MAX_LINE_CHARACTERS:
            text = text[:MAX_LINE_CHARACTERS] + " …"
        tokens = [(token_style(kind), part) for kind, part in self._lexer.get_tokens(text)]
        return {"call": line.call.id if line.call and line.call.id >= 0 else None, "tokens": tokens}
