"""An output that comes back when the running cell clears its outputs, as progress loops do."""

import threading
import time
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython
from IPython.display import display

from gpudebug.capture.muting import muted

LEAST_INTERVAL_S = 0.05  # a browser could not draw it more often


class LastingOutput:
    """Any thread may use it. After a very quick loop, `restore` brings it back."""

    def __init__(self, bundle: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        self._bundle, self._metadata = bundle, metadata
        self._lock = threading.RLock()
        shell: Any = get_ipython()
        self._publisher: Any = shell.display_pub
        self._clear = self._publisher.clear_output
        self._is_cleared, self._is_over, self._shown_at = True, False, 0.0
        self._publisher.clear_output = self._clear_output
        self.restore()

    def restore(self) -> None:
        with self._lock:
            if self._is_cleared and not self._is_over and not _is_captured():
                self._handle = display(
                    self._bundle, raw=True, metadata=self._metadata, display_id=True
                )
                self._is_cleared, self._shown_at = False, time.monotonic()

    def end(self, bundle: dict[str, Any]) -> None:
        """Leaves `bundle` in its place."""
        with self._lock:
            self._is_over = True
            if self._publisher.clear_output == self._clear_output:
                self._publisher.clear_output = self._clear
            if not self._is_cleared:
                self._handle.update(bundle, raw=True)
            elif any(bundle.values()):
                display(bundle, raw=True)

    def _clear_output(self, *args: Any, **kwargs: Any) -> None:
        with self._lock:
            self._clear(*args, **kwargs)
            if not _is_captured():
                self._is_cleared = True
                if time.monotonic() - self._shown_at >= LEAST_INTERVAL_S:
                    with muted():
                        self.restore()


def _is_captured() -> bool:
    """Whether the cell's outputs are going to an `Output` widget of the user's just now."""
    module = ipywidgets.widgets.widget
    widgets = module._instances if hasattr(module, "_instances") else ipywidgets.Widget.widgets
    return any(isinstance(w, ipywidgets.Output) and w.msg_id for w in list(widgets.values()))
