import traceback

import pytest

from gpudebug.capture.probes.tensors import TensorProbe
from gpudebug.errors import GpudebugError
from tests.support.traced_calls import traced


class Recorder:
    def __init__(self):
        self.seen = []

    def before(self, call):
        self.seen.append(
            [str(call.target), [(o.object_id, o.version, o.written) for o in call.inputs]]
        )

    def after(self, call):
        self.seen[-1] += [
            [o.array is None for o in call.inputs],
            [o.object_id for o in call.outputs],
        ]


@pytest.fixture
def observer(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(TensorProbe, "start", lambda probe: setattr(probe, "observer", recorder))
    monkeypatch.setattr(TensorProbe, "stop", lambda probe, error: None)
    return recorder


def test_a_write_through_a_view_changes_the_version(observer):
    traced("a = np.ones(2); a.sum(); a.max(); a[:1].fill(0); a.min()")
    _, total, largest, _, fill, least = observer.seen
    assert total[1] == largest[1] != least[1]
    assert fill[1][0][2]
    assert fill[3] == [fill[1][0][0]]


def test_observing_does_not_stop_numpy_reusing_a_temporary(observer):
    traced("big * 2 + big", "big = np.ones(100_000)")
    product, total = observer.seen
    assert total[2:] == [[True, False], product[3]]


def test_an_observers_error_is_raised_on_the_users_line(observer):
    def stop(call):
        raise GpudebugError("stop")

    observer.after = stop
    run = traced("\n\ndef f():\n    return np.ones(2)\nf()")
    assert [frame.name for frame in traceback.extract_tb(run.error.__traceback__)][-2:] == [
        "<module>",
        "f",
    ]
    assert (run.log.calls[0].finished, run.log.calls[0].raised) == (True, None)


def test_observing_goes_on_past_the_cap_on_saved_bytes(observer):
    run = traced("np.ones(1); -big; np.zeros(1)", "big = np.ones(1000)", max_saved_bytes=100)
    assert [seen[0] for seen in observer.seen] == ["numpy.ones", "neg", "numpy.zeros"]
    assert len(run.log.calls) == 1
