"""What Google Colab needs in order to show widgets that are not its own."""

import sys
from typing import Any

import anywidget

from gpudebug.widgets.panel import close_tree


def widget_metadata() -> dict[str, Any]:
    """For the `display` of a widget. Call it in the cell's thread, before any other makes a widget.

    The first anywidget turns on Colab's manager for such widgets. Colab then marks the displays of
    that one thread, so it must be the user's, and ours have to carry the mark themselves.
    """
    if "google.colab.output" not in sys.modules:
        return {}
    blank = anywidget.AnyWidget()
    metadata: dict[str, Any] = blank._repr_mimebundle_()[1]
    close_tree(blank)
    return metadata
