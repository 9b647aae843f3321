"""Shows a recording in the way that the front end allows."""

from collections.abc import Callable
from typing import Any, Protocol

from gpudebug.plugins import resolve
from gpudebug.store.trace import Trace
from gpudebug.views.text import report_text


class View(Protocol):
    def finish(self, trace: Trace) -> None: ...


class TextView:
    def finish(self, trace: Trace) -> None:
        print(report_text(trace))


def is_notebook(shell: Any) -> bool:
    return getattr(shell, "kernel", None) is not None


def cell_view(shell: Any, snapshot: Callable[[], Trace], key: str | None) -> View:
    if not is_notebook(shell):
        return TextView()
    try:
        view: View = resolve("widgets.app:CellView")(snapshot, key)
    except ImportError:  # TEMPORARY
        return TextView()
    return view
