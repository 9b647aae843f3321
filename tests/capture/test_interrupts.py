"""Signal handlers and asynchronous exceptions that arrive while our code is running."""

import asyncio
import ctypes
import os
import re
import signal
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import gpudebug
from gpudebug.capture import interrupts, session
from gpudebug.capture.calls.tracer import Tracer
from gpudebug.capture.probes.calls import CallsProbe
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.checker import Checker
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.store.journal import Journal
from tests.support.notes import notes
from tests.support.subprocesses import run_cli, run_python
from tests.support.traced_calls import traced

set_async_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc


@pytest.fixture
def on_signal():
    before = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGINT)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture(params=["signal", "asynchronous"])
def arm(request, on_signal):
    """`arm(kind)` gives a function that interrupts this thread with that exception."""

    def arm(kind):
        def handler(number, frame):
            raise kind

        on_signal(signal.SIGUSR1, handler)
        if request.param == "signal":
            return lambda: signal.raise_signal(signal.SIGUSR1)
        thread = ctypes.c_ulong(threading.get_ident())
        return lambda: set_async_exception(thread, ctypes.py_object(kind))

    return arm


def interrupt_in(monkeypatch, owner, name, interrupt, when=lambda: True):
    """The first call of this method is interrupted. The list that is returned shows if it ended."""
    real, ended = getattr(owner, name), []

    def interrupted(*args, **kwargs):
        if not when():
            return real(*args, **kwargs)
        monkeypatch.setattr(owner, name, real)
        interrupt()
        result = real(*args, **kwargs)
        ended.append(True)
        return result

    monkeypatch.setattr(owner, name, interrupted)
    return ended


def in_a_cell():
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_filename.startswith("<ipython") for frame, _ in frames)


@pytest.mark.parametrize("kind", [TimeoutError, SystemExit])
@pytest.mark.parametrize(
    "place",
    [
        *[(Tracer, name) for name in ("argument", "kind_of_type", "raised")],
        *[(Checker, "place"), (TensorLog, "after")],
    ],
    ids=lambda place: place[1],
)
def test_the_user_gets_the_exception_and_tracing_goes_on(arm, kind, place, monkeypatch):
    ended = interrupt_in(monkeypatch, *place, arm(kind), when=in_a_cell)
    source = """
    try:
        try:
            old * np.nan + old + np.ones(3)
        except ValueError:
            len("")
    except kind:
        caught = True
    np.zeros(2)
    """
    run = traced(source, "old = np.ones(2)", {"kind": kind}, tensors=True)
    assert (run.error, run.namespace["caught"], ended) == (None, True, [True])
    assert run.log.calls[-1].target.name == "zeros"


def test_while_pytorch_is_measured(arm, monkeypatch):
    torch = pytest.importorskip("torch")
    with gpudebug.record(tensors=True, keep_all=True) as rec:  # so that the log sees each operator
        ended = interrupt_in(monkeypatch, TensorLog, "before", arm(RuntimeError))
        with pytest.raises(RuntimeError):
            torch.ones(2).sum()
        torch.zeros(2)
    assert ended
    assert not notes(rec, "fault")
    assert rec.tensors["op"].iloc[-1] == "zeros"


def test_inside_cupys_allocator(arm, cp, monkeypatch):
    with gpudebug.record() as rec:
        ended = interrupt_in(monkeypatch, SessionWriter, "add_pool", arm(TimeoutError))
        with pytest.raises(TimeoutError):
            pool = cp.cuda.MemoryPool()  # held: the stand-in's Python would run in its destructor
            pool.malloc(512).mem.free()
    assert ended
    assert not notes(rec, "fault")


def test_a_call_that_blocks_is_not_entered_first(arm, monkeypatch):
    interrupt_in(monkeypatch, Tracer, "callee", arm(TimeoutError))
    entered = []
    run = traced("block(*[1])", namespace={"block": entered.append})
    assert type(run.error) is TimeoutError
    assert not entered


@pytest.mark.parametrize("place", [(CallsProbe, "start"), (CallsProbe, "stop"), (Journal, "close")])
def test_at_either_edge_of_a_with_block(arm, place, monkeypatch, tmp_path):
    ended = interrupt_in(monkeypatch, *place, arm(TimeoutError))

    def record():
        with gpudebug.record(save=tmp_path / "r.gpudebug"):
            np.empty(5)
        len("")
        time.sleep(0)

    with pytest.raises(TimeoutError):
        record()
    assert ended
    assert not session.active
    assert (tmp_path / "r.gpudebug").exists() == (place[1] != "start")


def test_the_very_edge_of_a_block_does_not_leave_it_recording():
    """The signal arrives after the last step of the block, and before the first of `__exit__`."""
    printed = run_python("""
        import ctypes, functools, os, signal, gpudebug
        from gpudebug.capture import session
        armed = 0
        def handler(number, frame):
            global armed
            if armed:
                armed = 0
                raise TimeoutError
        signal.signal(signal.SIGUSR1, handler)
        class Edge:  # its deallocation sends the signal from C, with no step of Python's after it
            __del__ = staticmethod(
                functools.partial(
                    ctypes.PyDLL(None).kill, os.getpid(), signal.SIGUSR1.value
                )
            )
        try:
            with gpudebug.record():
                edge, armed = Edge(), 1
                del edge
            os.getpid()
        except TimeoutError:
            print(len(session.active))
    """)
    assert printed == "0"


def test_the_last_step_of_entering_a_block_does_not_leave_it_recording(arm, monkeypatch):
    if sys.version_info >= (3, 14):
        pytest.skip("Python may raise between any `__enter__` and its block.")
    interrupt, deliver = arm(TimeoutError), interrupts.deliver
    monkeypatch.setattr(interrupts, "deliver", lambda: (deliver(), interrupt()))
    with pytest.raises(TimeoutError), gpudebug.record():
        os.getpid()
    assert not session.active


def test_handlers_look_and_run_as_usual(on_signal):
    calls = []

    def handler(number, frame):
        calls.append((number, frame.f_code.co_name))

    on_signal(signal.SIGUSR1, handler)
    with interrupts.held_back():
        assert signal.getsignal(signal.SIGUSR1) is handler
        assert signal.signal(signal.SIGUSR1, handler) is handler
        signal.raise_signal(signal.SIGUSR1)
        assert not calls
    os.getpid()
    assert calls == [(signal.SIGUSR1, sys._getframe().f_code.co_name)]


def test_an_event_loop_sees_a_held_signal_once(on_signal):
    async def main():
        calls = []
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, calls.append, 1)
        with interrupts.held_back():
            signal.raise_signal(signal.SIGUSR1)
        for _ in range(5):
            await asyncio.sleep(0)
        return calls

    assert asyncio.run(main()) == [1]


def test_another_thread_gets_its_exception_afterwards():
    inside, sent, steps = threading.Event(), threading.Event(), []

    def work():
        try:
            with interrupts.held_back():
                inside.set()
                sent.wait()
                steps.append("ended")
            os.getpid()
        except TimeoutError:
            steps.append("caught")

    with interrupts.held_back():
        thread = threading.Thread(target=work)
    thread.start()
    inside.wait()
    assert set_async_exception(ctypes.c_ulong(thread.ident), ctypes.py_object(TimeoutError)) == 1
    sent.set()
    thread.join()
    assert steps == ["ended", "caught"]


def test_ctrl_c_gets_through_when_we_take_too_long(on_signal):
    on_signal(signal.SIGINT, signal.default_int_handler)
    with interrupts.held_back(0.01):
        time.sleep(0.05)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_the_command_saves_and_reports_through_further_interrupts(tmp_path):
    (tmp_path / "job.py").write_text(
        "import signal, sys, numpy as np\n"
        "from gpudebug.store import archive\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "stop, save = lambda *_: signal.raise_signal(signal.SIGINT), archive.save\n"
        "archive.save = lambda *args: (stop(), stop(), save(*args))\n"
        "sys.excepthook = stop\n"
        "a = np.ones(9); stop()\n"
    )
    done = run_cli("run", "job.py", cwd=tmp_path)
    assert done.returncode == 130
    assert "Saved to" in done.stderr
    # Python too prints the interrupt of the script's own hook. No frame of ours may be in it.
    assert set(re.findall(r'File "(.*)"', done.stderr)) == {str(tmp_path / "job.py")}
    assert len(gpudebug.load(tmp_path / "job.gpudebug").events)
