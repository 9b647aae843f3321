"""`%vitals`, and what `%%vitals` shows."""

import argparse
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from IPython.core.getipython import get_ipython
from IPython.core.magic import Magics, line_magic, magics_class, no_var_expand

from gpudebug.magics.arguments import help_text, parse
from gpudebug.magics.frontend import is_notebook

if TYPE_CHECKING:
    from gpudebug.store.trace import Trace
    from gpudebug.widgets.live_vitals import LiveVitals

CPU_WINDOW_S = 0.1

PARSER = argparse.ArgumentParser(
    prog="%vitals",
    description="Show a panel of vitals that stays live while other cells run, and keep vitals on "
    "until it stops. A terminal gets the current values.",
)
PARSER.add_argument("--stop", action="store_true", help="stop the live panel")

_panel: "LiveVitals | None" = None


@magics_class
class VitalsMagics(Magics):
    """The line magic that shows the vitals."""

    @no_var_expand
    @line_magic
    def vitals(self, line: str) -> None:
        global _panel
        from gpudebug.capture.muting import muted
        from gpudebug.capture.vitals.monitor import Monitor
        from gpudebug.views.vitals import vitals_text

        arguments = parse(PARSER, line)
        with muted():
            stop_panel()
            if arguments.stop:
                return
            monitor = Monitor(sample=True)
            try:
                if is_notebook(self.shell):
                    from gpudebug.widgets.live_vitals import LiveVitals

                    _panel = LiveVitals(monitor, standalone=True)
                else:
                    time.sleep(CPU_WINDOW_S)
                    monitor.sample()
                    print(vitals_text(monitor.board(), sparklines=False))
            finally:
                if _panel is None:
                    monitor.stop()

    vitals.__doc__ = help_text(PARSER)


def stop_panel() -> None:
    global _panel
    panel, _panel = _panel, None
    if panel:
        panel.stop()


class VitalsCellView:
    """The live panel of a `%%vitals` cell.

    It follows the registry and never reads the recording, so its cost does not grow with time.
    """

    def __init__(self, snapshot: Callable[[], "Trace"], key: object) -> None:
        from gpudebug.capture.vitals.monitor import Monitor

        self._monitor = Monitor(sample=False)
        self._live = None
        if is_notebook(get_ipython()):
            from gpudebug.widgets.live_vitals import LiveVitals

            try:
                self._live = LiveVitals(self._monitor, standalone=False)
            except BaseException:
                self._monitor.stop()
                raise

    def finish(self, trace: "Trace") -> None:
        from gpudebug.views.vitals import vitals_text

        if self._live:
            self._live.stop()
        else:
            self._monitor.stop()
            print(vitals_text(self._monitor.board()))
