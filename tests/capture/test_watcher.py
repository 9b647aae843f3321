"""The line that was running, in processes that really die."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import gpudebug
from gpudebug.capture import _watcher
from gpudebug.store import last_stack
from tests.support.findings import only
from tests.support.subprocesses import run_python

# One process forks a child for each death, which saves importing everything each time.
DEATHS = """
    import contextlib, ctypes, faulthandler, linecache, os, pathlib, resource, signal, sys
    import threading, time, gpudebug, numpy as np
    from gpudebug.store import last_stack
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    libc, with_gil = ctypes.CDLL(None), ctypes.PyDLL(None)

    def kill_once_sampled(name, number):
        while True:
            time.sleep(0.02)
            for file in pathlib.Path(sys.argv[1], name).rglob(last_stack.FILE):
                with contextlib.suppress(LookupError, ValueError):  # it is being written
                    path, lineno, _ = last_stack.read(file.parent)[1][-1]
                    if linecache.getline(path, lineno).rstrip().endswith(f"# {name}"):
                        return os.kill(children[name], number)
    def segfault():
        ctypes.string_at(8)  # segfault
    def abort():
        os.abort()  # abort
    def exit():
        libc.exit(3)  # exit
    def overflow():
        faulthandler._stack_overflow()  # overflow
    def thread():
        def größe():
            libc.strlen(8)  # thread
        worker = threading.Thread(target=größe)
        worker.start()
        worker.join()
    def native_thread():
        arguments = ctypes.byref(ctypes.c_ulong()), None, libc.strlen, 8
        libc.pthread_create(*arguments); time.sleep(9)  # native_thread
    def with_faulthandler():
        faulthandler.enable()
        libc.strlen(8)  # with_faulthandler
    def recursion(depth=500):
        return recursion(depth - 1) if depth else libc.strlen(8)  # recursion
    def term():
        with_gil.sleep(99)  # term
    def killed_with_gil():
        with_gil.sleep(99)  # killed_with_gil
    def killed_after_survived_signals():
        if not os.fork():
            libc.strlen(8)
        os.wait()
        signal.signal(signal.SIGTERM, lambda *_: None)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(99)  # killed_after_survived_signals
    def killed_at_once():
        time.sleep(0.1)
        kept = np.empty(10); os._exit(1)  # killed_at_once

    with gpudebug.record():
        pass
    children = {}
    for name in sys.argv[2:]:
        if not (child := os.fork()):
            os.environ["GPUDEBUG_CACHE_DIR"] = f"{sys.argv[1]}/{name}"
            with gpudebug.record():
                early = np.empty(1000)
                globals()[name]()
        children[name] = child
    kill_once_sampled("term", 15)
    kill_once_sampled("killed_with_gil", 9)
    kill_once_sampled("killed_after_survived_signals", 9)
    for name, child in children.items():
        print(name, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
SEGFAULT = (-signal.SIGSEGV, "died of SIGSEGV (Segmentation fault) at")
SAMPLED = "its process died. It was last seen at"
EXPECTED = {
    "segfault": SEGFAULT,
    "abort": (-signal.SIGABRT, "died of SIGABRT (Aborted) at"),
    "exit": (3, "died when native code called exit() at"),
    "overflow": SEGFAULT,
    "thread": SEGFAULT,
    "native_thread": SEGFAULT,
    "with_faulthandler": SEGFAULT,
    "recursion": SEGFAULT,
    "term": (-signal.SIGTERM, "died of SIGTERM (Terminated) at"),
    "killed_with_gil": (-signal.SIGKILL, SAMPLED),
    "killed_after_survived_signals": (-signal.SIGKILL, SAMPLED),
    "killed_at_once": (1, SAMPLED),
}


@pytest.fixture(scope="module")
def deaths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deaths")
    script = folder / "données 数.py"
    script.write_text(textwrap.dedent(DEATHS))
    command = [sys.executable, script, folder, *EXPECTED]
    return folder, subprocess.run(command, capture_output=True, text=True, check=True)


def recover(deaths, name, monkeypatch):
    monkeypatch.setenv("GPUDEBUG_CACHE_DIR", str(deaths[0] / name))
    return gpudebug.recover()


@pytest.mark.parametrize("name", EXPECTED)
def test_the_running_line_is_named_and_the_death_is_unchanged(deaths, name, monkeypatch):
    status, words = EXPECTED[name]
    assert f"{name} {status}" in deaths[1].stdout.splitlines()
    lineno, source = next(
        (number, line.strip())
        for number, line in enumerate(DEATHS.split("\n"), 1)
        if line.endswith(f"# {name}")
    )
    crash = only(recover(deaths, name, monkeypatch), "crash")
    assert (Path(crash.filename).name, crash.lineno) == ("données 数.py", lineno)
    headline, shown = crash.message.splitlines()[:2]
    assert headline.endswith(f"{words} données 数.py line {lineno}.")
    assert shown.strip() == source
    assert ("its last sign of life" in crash.message) == (words == SAMPLED)


def test_other_handlers_still_run(deaths):
    assert deaths[1].stderr.count("Fatal Python error: Segmentation fault") == 1


def test_callers_and_callee_are_shown_and_saved(deaths, monkeypatch, tmp_path):
    rec = recover(deaths, "segfault", monkeypatch)
    message = only(gpudebug.load(rec.save(tmp_path / "x.gpudebug")), "crash").message
    assert "inside string_at (__init__.py line" in message
    assert ": globals()[name]()" in message
    assert f"in {deaths[0]}/données 数.py, on {os.uname().nodename}." in message


def test_handlers_are_put_back():
    printed = run_python("""
        import faulthandler, gpudebug
        def caught():
            return [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
        with gpudebug.record():
            pass
        before = caught()
        with gpudebug.record():
            with gpudebug.record():
                pass
            during = caught()
        print(during != before == caught())
    """)
    assert printed == "True"


def test_samples_of_changing_code_name_only_real_lines(tmp_path):
    """Each function is freed as the next is made, and its only slow line is known by its name."""

    def code(lineno):
        gap = "\n" * (lineno - 2) if lineno % 2 else "    n += 1\n" * (lineno - 2)
        return compile(f"def f{lineno}(n):\n{gap}    wait(n)\nf{lineno}(0)", f"<{lineno}>", "exec")

    seen = set()

    def wait(n):
        time.sleep(0.001)

    with (tmp_path / last_stack.FILE).open("x+b") as file:
        watch = _watcher.start(file.fileno(), 0, sys._getframe().f_code)
    try:
        lineno = 2
        while len(seen) < 15:
            lineno = 2 + (lineno * 37 + 1) % 401
            exec(code(lineno), {"wait": wait})
            frames = _settled(tmp_path)
            if frames and frames[-1].function.endswith("wait"):
                seen.add(tuple(frames[:2]))
    finally:
        _watcher.stop(watch)
    # Each frame is checked by itself: a sampler that is held up may read the next at a later time.
    for module, function in seen:
        assert module.lineno == int(module.path.strip("<>")) + 1
        assert function[::2] == (f"<{function.lineno}>", f"f{function.lineno}")


def _settled(folder):
    """The reader expects a dead writer, so only what two reads agree on counts."""
    before = (folder / last_stack.FILE).read_bytes()
    (copy := folder / "copy").mkdir(exist_ok=True)
    (copy / last_stack.FILE).write_bytes(before)
    return last_stack.read(copy)[1] if before == (folder / last_stack.FILE).read_bytes() else []
