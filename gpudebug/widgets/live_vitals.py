"""The vitals on their own, moving while cells run."""

import contextvars
import functools
import threading
from collections.abc import Callable
from typing import Any

from gpudebug.analysis.timeline.sparklines import Board
from gpudebug.capture.vitals.monitor import Monitor
from gpudebug.units import format_duration
from gpudebug.views.vitals import vitals_html, vitals_text
from gpudebug.widgets.lasting_output import LastingOutput, LiveOutput
from gpudebug.widgets.panel import close_tree
from gpudebug.widgets.panels.vitals import CSS, VitalsWidget

# A cell that is moved, or scrolled far away, loses its view and soon gets another.
UNSEEN_GRACE_S = 3.0


class LiveVitals:
    """A panel of vitals that displays and updates itself.

    `stop` leaves plain HTML in its place, which a saved notebook keeps. A `standalone` panel has a
    Stop button, and also stops when its output is cleared.
    """

    def __init__(self, monitor: Monitor, standalone: bool) -> None:
        self._monitor = monitor
        self._views = 0
        self._end: Callable[[dict[str, Any]], object]
        self._restore: Callable[[], object] = lambda: None
        self._unseen: threading.Timer | None = None
        self._stopped = threading.Lock()
        self.widget = VitalsWidget(stoppable=standalone)
        board = monitor.board()
        self._show(board)
        if standalone:
            self.widget.on_msg(self._receive)
        bundle = self.widget._repr_mimebundle_()
        data = bundle[0] if isinstance(bundle, tuple) else bundle
        data = data | {"text/plain": vitals_text(board)}
        if standalone:
            self._end = LiveOutput(data).end
        else:
            output, context = LastingOutput(data), contextvars.copy_context()
            # The kernel routes output to a cell by context variables, which a thread lacks.
            self._end, self._restore = output.end, functools.partial(context.run, output.restore)
        monitor.follow(self._show)

    def stop(self) -> None:
        if not self._stopped.acquire(blocking=False):
            return
        if self._unseen:
            self._unseen.cancel()
        self._monitor.stop()
        board = self._monitor.board()
        status = f'<span class="gd-muted">Vitals over {format_duration(board.end_ns)}</span>'
        html = f'<style>{CSS}</style><div class="gd gd-vitals">{status}{vitals_html(board)}</div>'
        self._end({"text/html": html, "text/plain": vitals_text(board)})
        close_tree(self.widget)

    def _show(self, board: Board) -> None:
        self._restore()
        with self.widget.hold_sync():
            self.widget.cards = vitals_html(board)
            self.widget.status = f"Live for {format_duration(board.end_ns)}"

    def _receive(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        if "stop" in message:
            self.stop()
        elif "views" in message:
            self._views += message["views"]
            if self._unseen:
                self._unseen.cancel()
            if self._views <= 0:
                self._unseen = threading.Timer(UNSEEN_GRACE_S, self.stop)
                self._unseen.daemon = True
                self._unseen.start()
