"""Further clicks on Stop, while a cell that has ended is being saved and reported."""

import pytest

SETUP = """
import signal, time
from unittest import mock
from gpudebug.capture.probes.calls import CallsProbe
from gpudebug.magics import traced_cell
from gpudebug.recording import Recording
from gpudebug.widgets.app import CellView

def stop():
    signal.raise_signal(signal.SIGINT)

def click_in(owner, name, wait=0):
    real = getattr(owner, name)
    def clicked(*args, **kwargs):
        setattr(owner, name, real)
        time.sleep(wait)
        stop()
        stop()
        return real(*args, **kwargs)
    setattr(owner, name, clicked)
"""
OURS = ["CallsProbe, 'stop'", "Recording, 'save'", "CellView, 'finish'"]


def run(kernel, body):
    kernel.ok(SETUP)
    saved = kernel.cwd / "stopped.gpudebug"
    saved.unlink(missing_ok=True)
    reply = kernel.run(f"%%trace_alloc --save {saved}\na = np.ones(100_000)\n{body}")
    assert saved.exists()
    assert reply.error.startswith("KeyboardInterrupt")
    assert "Error in callback" not in reply.text
    assert kernel.eval("gpudebug.capture.session.active") == []
    return reply


@pytest.mark.parametrize("place", [*OURS, "get_ipython(), 'showtraceback'"])
def test_the_file_and_the_report_survive(kernel, place):
    reply = run(kernel, f"click_in({place}); stop()")
    assert "a = np.ones(100_000)" in reply.text
    assert "gpudebug/" not in reply.traceback


@pytest.mark.parametrize("place", OURS)
def test_a_first_click_that_comes_late_still_ends_run_all(kernel, place):
    assert "a = np.ones(100_000)" in run(kernel, f"click_in({place})").text


def test_a_long_report_can_be_left(kernel):
    patient = "mock.patch.object(traced_cell, 'PATIENCE_S', 0.01).start()"
    reply = run(kernel, f"{patient}; click_in(CellView, 'finish', wait=0.05)")
    kernel.ok("mock.patch.stopall()")
    assert "did not show the report" in reply.stderr
    assert kernel.eval("len(gpudebug.last().events) > 0")
