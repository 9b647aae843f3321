"""The figures that pyplot keeps open."""

from typing import Any

import numpy as np
import pandas as pd

from gpudebug.heap import inert

BYTES_PER_PIXEL = 4


def managers() -> dict[int, Any]:
    """pyplot's own dictionary, by figure number."""
    for registry in inert.loaded("matplotlib._pylab_helpers", "Gcf"):
        found: dict[int, Any] = inert.attributes(registry).get("figs", {})
        return found
    return {}


def open_figures() -> pd.DataFrame:
    """A row per figure: `canvas_bytes`, and the `address` and `nbytes` of an array made with it."""
    rows = []
    for manager in list(managers().values()):
        corners = manager.canvas.figure.bbox_inches.get_points()
        renderer = inert.attributes(manager.canvas).get("renderer")  # once it has been drawn
        pixels = int(getattr(renderer, "width", 0) * getattr(renderer, "height", 0))
        rows.append((corners.ctypes.data, corners.nbytes, pixels * BYTES_PER_PIXEL))
    table = pd.DataFrame(rows, columns=["address", "nbytes", "canvas_bytes"], dtype=np.int64)
    return table.astype({"address": np.uint64})
