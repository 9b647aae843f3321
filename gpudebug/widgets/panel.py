"""What the tabs of the widget share."""

from dataclasses import dataclass
from html import escape
from typing import Any, ClassVar

import ipywidgets
import traitlets
from traitlets.utils.bunch import Bunch

from gpudebug.capture.muting import muted
from gpudebug.store.trace import Trace


@dataclass(frozen=True, eq=False)
class Pick:
    """What the reader picked, as far as the panel `by` knows it."""

    by: object = None
    time_ns: int | None = None
    line: tuple[str, int] | None = None
    call_id: int | None = None
    is_block: bool = False  # then a missing call means that no traced call made it
    allocation: tuple[int, int] | None = None  # that block's time and size


class Focus(traitlets.HasTraits):
    """The latest pick, which all panels follow. Each goes by the most exact part that it knows."""

    picked = traitlets.Instance(Pick, ())

    def announce(self) -> None:
        """Repeats the pick to all observers, so that a new panel learns of it."""
        pick = self.picked
        self.notify_change(Bunch(name="picked", old=pick, new=pick, owner=self, type="change"))


class Absence(ipywidgets.HTML):  # type: ignore[misc]
    """Says why a table has no row for the pick."""

    def say(self, why: str = "") -> None:
        self.value = why and f'<div role="status" class="gd-absence">{escape(why)}</div>'
        self.layout.display = None if why else "none"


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
        self._is_following = False

    def follow(self, pick: Pick) -> None:
        """Shows what the reader picked in another tab."""

    def start_following(self) -> None:
        """For the end of a subclass's `__init__`."""
        self._is_following = True
        self.focus.observe(self._focus_changed, "picked")

    def _focus_changed(self, change: Any) -> None:
        if change.new.by is not self:
            with muted():
                self.follow(change.new)

    def refresh(self, trace: Trace) -> None:
        """The recording grew. Called from a background thread, and once more at the end."""
        self.trace = trace

    def close(self) -> None:
        if self._is_following:
            self.focus.unobserve(self._focus_changed, "picked")
        close_tree(self.widget)


def close_tree(widget: Any) -> None:
    """Closes a widget with its children, and the layouts and styles that ipywidgets leaves open."""
    for child in getattr(widget, "children", ()):
        close_tree(child)
    for part in (getattr(widget, "layout", None), getattr(widget, "style", None), widget):
        if part is not None:
            part.close()
