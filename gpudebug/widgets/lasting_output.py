"""An output that comes back when the running cell clears its outputs, as progress loops do."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython
from IPython.display import display

from gpudebug.capture.muting import muted
from gpudebug.capture.patching import replace

LEAST_INTERVAL_S = 0.05  # a browser could not draw it more often
FLUSH_AFTER_S = 0.005

# A reopened notebook has only an error in a live widget's place. This hides it, and says why.
_OUTPUT, _WIDGET = ".jp-OutputArea-child", '[class*="gd-"]'
_STAND_IN = f"""<style>
.gpudebug-ended, {_OUTPUT}:has({_WIDGET}) + {_OUTPUT}:has(.gpudebug-ended),
{_OUTPUT}:has(+ {_OUTPUT} .gpudebug-ended):not(:has({_WIDGET})) {{display: none}}
{_OUTPUT} .gpudebug-ended {{display: block; animation: gpudebug-wait 2s step-end}}
@keyframes gpudebug-wait {{from {{opacity: 0}}}}
</style><small class="gpudebug-ended">This live panel ended with its kernel. Run the cell again for
a new one.</small>"""
_NOTHING = {"text/plain": ""}


class LiveOutput:
    """Displays a widget that is to be replaced, though its kernel may die first."""

    def __init__(self, bundle: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        self._widget = display(bundle, raw=True, metadata=metadata, display_id=True)
        self._stand_in = display(_NOTHING | {"text/html": _STAND_IN}, raw=True, display_id=True)

    def end(self, bundle: dict[str, Any]) -> None:
        self._stand_in.update(_NOTHING, raw=True)
        self._widget.update(bundle, raw=True)


class LastingOutput:
    """Any thread may use it. After a very quick loop, `restore` brings it back."""

    def __init__(self, bundle: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        self._bundle, self._metadata = bundle, metadata
        self._lock = threading.RLock()
        shell: Any = get_ipython()
        self._publisher: Any = shell.display_pub
        self._clear = self._publisher.clear_output
        self._is_cleared, self._is_over, self._shown_at = True, False, 0.0
        self._watching: list[Callable[[], object]] = []  # undoes each watch for the next output
        self._publisher.clear_output = self._clear_output
        self.restore()

    def restore(self) -> None:
        with self._lock:
            if self._is_cleared and not self._is_over and not _is_captured():
                self._shown = LiveOutput(self._bundle, self._metadata)
                self._is_cleared, self._shown_at = False, time.monotonic()

    def end(self, bundle: dict[str, Any]) -> None:
        """Leaves `bundle` in its place."""
        with self._lock:
            self._is_over = True
            self._stop_watching()
            if self._publisher.clear_output == self._clear_output:
                self._publisher.clear_output = self._clear
            if not self._is_cleared:
                self._shown.end(bundle)
            elif any(bundle.values()):
                display(bundle, raw=True)

    def _clear_output(self, wait: bool = False) -> None:
        """A clear that waits is held back, or our own output would be the one that it waits for."""
        with self._lock, muted():
            if _is_captured():
                self._clear(wait)
                return
            self._stop_watching()
            if not wait:
                self._clear_now(wait)
                return
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                self._clear_before(stream, "write")
            self._clear_before(self._publisher, "publish")

    def _clear_before(self, owner: Any, method: str) -> None:
        output, thread = getattr(owner, method), threading.get_ident()

        def cleared_output(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and not kwargs.get("update"):
                with self._lock, muted():
                    if self._watching and not _is_captured():
                        self._stop_watching()
                        self._clear_now(wait=True)
                        self._flush_soon()
            return output(*args, **kwargs)

        self._watching.append(replace(owner, method, lambda _: cleared_output))

    def _clear_now(self, wait: bool) -> None:
        self._clear(wait)
        self._is_cleared = True
        if time.monotonic() - self._shown_at >= LEAST_INTERVAL_S:
            self.restore()

    def _flush_soon(self) -> None:
        """The kernel would keep the new text back for a fifth of a second, and so make it blink."""
        if not self._is_cleared:
            timer = threading.Timer(FLUSH_AFTER_S, sys.stdout.flush)
            timer.name = "gpudebug-flush"  # so that the report does not take it for the user's
            timer.start()

    def _stop_watching(self) -> None:
        while self._watching:
            self._watching.pop()()


def _is_captured() -> bool:
    """Whether the cell's outputs are going to an `Output` widget of the user's just now."""
    module = ipywidgets.widgets.widget
    widgets = module._instances if hasattr(module, "_instances") else ipywidgets.Widget.widgets
    return any(isinstance(w, ipywidgets.Output) and w.msg_id for w in list(widgets.values()))
