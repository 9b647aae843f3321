"""Shows a recording in the way that the front end allows."""

from collections.abc import Callable
from typing import Any, Protocol

from gpudebug.store.trace import Trace
from gpudebug.views.text import report_text


class CellDisplay(Protocol):
    """Shows the recording of a traced cell. `finish` is called when the cell has ended."""

    def finish(self, trace: Trace) -> None: ...


DisplayMaker = Callable[[Callable[[], Trace], str | None], CellDisplay]


class TextView:
    """Prints the report, for a front end that cannot show widgets."""

    def __init__(self, snapshot: Callable[[], Trace], key: str | None) -> None:
        pass

    def finish(self, trace: Trace) -> None:
        print(report_text(trace))


def is_notebook(shell: Any) -> bool:
    return getattr(shell, "kernel", None) is not None


def cell_view(shell: Any) -> DisplayMaker:
    if not is_notebook(shell):
        return TextView
    from gpudebug.widgets.app import CellView

    return CellView
