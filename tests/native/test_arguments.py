"""What Python hands to the C modules, or answers them, is checked before it is believed."""

import errno
import gc
import os

import numpy as np
import pytest

from gpudebug.capture import _recorder
from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.tracer import Tracer
from gpudebug.capture.options import Options
from gpudebug.capture.session import Session
from gpudebug.heap import _graph
from gpudebug.store.tables.context import NOTES
from tests.support.traced_calls import compile_cell, execute, traced

WRONG_CALLS = [
    (_graph.snapshot, tuple, [], ()),
    (_graph.snapshot, gc.get_objects, [], (1,)),
    (_recorder.set_call, 2**31),
    (_taps.add_site, 0, _taps.MOST_KEPT, (), None),
    (_taps.add_site, 0, -1, (), None),
    (_taps.functions_by_file, ()),
    (_taps.get_state, "key"),
    (_taps.set_device_array_type, 1),
    (_taps.start_swapping, [], []),
    (_taps.traced_callable, 2**30, print, False),
    (_taps.watch_births, 1),
    (_taps.write, 0, b""),
]
SITE_TAPS = ["keep", "begin", "begin_swapped", "bind", "load", "store", "update", "truth"]
SITE_TAPS += ["iterate", "spread", "context"]


@pytest.mark.parametrize("call", WRONG_CALLS, ids=lambda call: call[0].__name__)
def test_a_wrong_argument_is_refused(call):
    with pytest.raises((TypeError, ValueError, OverflowError)):
        call[0](*call[1:])


def test_a_folder_name_that_is_too_long_is_not_cut_short(tmp_path):
    folder = os.fsencode(tmp_path).ljust(os.pathconf("/", "PC_PATH_MAX") - 4, b"/")
    with pytest.raises(OSError) as raised:
        _recorder.Recorder(folder, None)
    assert (raised.value.errno, list(tmp_path.iterdir())) == (errno.ENAMETOOLONG, [])


def test_taps_refuse_unknown_sites_and_missing_operands():
    def misuse():
        for name in SITE_TAPS:
            for site in (-1, 2**30 - 1, 2**70, "0"):
                with pytest.raises(TypeError, match=name):
                    _taps.TAPS[name](site, np.ones(1), np.ones(1))
        for name in (*SITE_TAPS, "quiet", "settling", "leaving"):
            with pytest.raises(TypeError, match=name):
                _taps.TAPS[name]()

    assert traced("misuse()", namespace={"misuse": misuse}).error is None


@pytest.mark.parametrize("answer", [None, (), ("1", "2")], ids=repr)
@pytest.mark.parametrize(
    "method",
    [
        *("site", "callee", "kind_of_type", "access_target"),
        *("layout_constant", "indexed_length", "argument", "result"),
    ],
)
def test_a_wrong_answer_is_a_note_and_the_code_runs_on(method, answer, monkeypatch):
    monkeypatch.setattr(Tracer, method, lambda *_: answer)
    source = "a = np.add(old, 1); a[0] = 5; out = [int(x) for x in a], a.tolist()"
    namespace = {"np": np, "old": np.arange(3)}
    code, session = compile_cell(source, tapped=True), Session(Options(api=True))
    session.start(namespace, code.co_filename, execute.__code__)
    error = execute(code, namespace)
    session.stop(error)
    assert (error, namespace["out"]) == (None, ([5, 2, 3], [5, 2, 3]))
    (fault,) = session.snapshot().table(NOTES).query("kind == 'fault'")["text"]
    assert fault.startswith("Tracing calls failed: TypeError")


def test_an_iterator_can_be_stepped_by_code_without_builtins():
    run = traced(
        """
        pairs = zip(np.nditer(np.arange(3)), "abc")
        out = eval("[*pairs]", {"__builtins__": {}, "pairs": pairs})
        """
    )
    assert run.namespace["out"] == [(0, "a"), (1, "b"), (2, "c")]
