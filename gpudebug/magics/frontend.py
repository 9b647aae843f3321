"""Shows a recording in the way that the front end allows."""

from collections.abc import Callable
from typing import Any, Protocol

from gpudebug.store.trace import Trace
from gpudebug.views.text import report_text


class View(Protocol):
    def finish(self, trace: Trace) -> None: ...


ViewMaker = Callable[[Callable[[], Trace], str | None], View]


class TextView:
    def __init__(self, snapshot: Callable[[], Trace], key: str | None) -> None:
        pass

    def finish(self, trace: Trace) -> None:
        print(report_text(trace))


def is_notebook(shell: Any) -> bool:
    return getattr(shell, "kernel", None) is not None


def cell_view(shell: Any) -> ViewMaker:
    if not is_notebook(shell):
        return TextView
    from gpudebug.widgets.app import CellView

    return CellView
