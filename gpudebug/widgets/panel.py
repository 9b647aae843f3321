"""What the tabs of the widget share."""

from typing import Any, ClassVar

import traitlets
from traitlets.utils.bunch import Bunch

from gpudebug.store.trace import Trace


class Focus(traitlets.HasTraits):
    """What the user picked, shared by all panels.

    Each panel sets the fields that it knows, and follows changes to the others.
    """

    time_ns = traitlets.Int(None, allow_none=True)
    line = traitlets.Tuple(default_value=None, allow_none=True)  # (filename, lineno)
    call_id = traitlets.Int(None, allow_none=True)

    def announce(self) -> None:
        """Repeats the current picks to all observers, so that a new panel learns of them."""
        for name in ("time_ns", "line", "call_id"):
            if (value := getattr(self, name)) is not None:
                change = {"name": name, "old": value, "new": value, "owner": self, "type": "change"}
                self.notify_change(Bunch(change))


class Panel:
    """One tab. It is made when it is first opened, or as its content appears in a running cell."""

    title: ClassVar[str]
    leads: ClassVar[bool] = False  # it comes before the timeline, and so is the tab on show
    widget: Any  # the ipywidgets.DOMWidget that fills the tab

    @staticmethod
    def has_content(trace: Trace) -> bool:
        raise NotImplementedError

    @staticmethod
    def is_slow(trace: Trace) -> bool:
        """Whether making it would take long enough to slow the cell down."""
        return False

    def __init__(self, trace: Trace, focus: Focus) -> None:
        self.trace = trace
        self.focus = focus

    def refresh(self, trace: Trace) -> None:
        """The recording grew. Called from a background thread, and once more at the end."""
        self.trace = trace

    def close(self) -> None:
        close_tree(self.widget)


def close_tree(widget: Any) -> None:
    """Closes a widget with its children, and the layouts and styles that ipywidgets leaves open."""
    for child in getattr(widget, "children", ()):
        close_tree(child)
    for part in (getattr(widget, "layout", None), getattr(widget, "style", None), widget):
        if part is not None:
            part.close()
