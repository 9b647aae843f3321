"""The training tab."""

from pathlib import Path
from typing import Any

import anywidget
import traitlets

from gpudebug.capture.muting import muted
from gpudebug.store.trace import Trace
from gpudebug.views.assets import TRAINING_SCRIPTS, bundle
from gpudebug.views.training_scene import TrainingScene, has_steps
from gpudebug.widgets.panel import Focus, Panel, Pick


class TrainingWidget(anywidget.AnyWidget):  # type: ignore[misc]
    """The browser sends `zoom` (the first step and the one after the last) and a clicked `step`."""

    _esm = bundle(
        *["dom.js", "units.js", "frames.js", "canvas.js", *TRAINING_SCRIPTS],
        Path(__file__).parents[1] / "web" / "training_widget.js",
    )
    _css = bundle("theme.css", "training.css")

    scene = traitlets.Dict().tag(sync=True)


class TrainingPanel(Panel):
    """The loss and a heat map of layers by steps. A click moves the focus to that step's time."""

    title = "Training"
    leads = True
    has_content = staticmethod(has_steps)

    def __init__(self, trace: Trace, focus: Focus) -> None:
        super().__init__(trace, focus)
        self._zoom: tuple[int, int] | None = None
        self._scene = trace.derived(TrainingScene)
        self.widget = TrainingWidget(scene=self._scene.describe())
        self.widget.on_msg(self._receive)

    def refresh(self, trace: Trace) -> None:
        super().refresh(trace)
        self._scene = trace.derived(TrainingScene)
        self.widget.scene = self._scene.describe(self._zoom)

    def _receive(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        with muted():
            if "zoom" in message:
                self._zoom = (int(message["zoom"][0]), int(message["zoom"][1]))
                self.widget.scene = self._scene.describe(self._zoom)
            elif "step" in message:
                self.focus.picked = Pick(self, self._scene.time_of(message["step"]))
