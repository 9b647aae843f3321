"""Forks, signals, full disks and exits, each in a process of its own."""

import signal

import pytest

import gpudebug
from tests.support.findings import only
from tests.support.subprocesses import run_python, start_python


def test_importing_loads_nothing_heavy():
    printed = run_python("""
        import sys, gpudebug
        heavy = {"cupy", "rmm", "torch", "pynvml", "pandas", "numpy", "IPython"}
        print(sorted(heavy & set(sys.modules)))
    """)
    assert printed == "[]"


def test_a_forked_child_leaves_the_parents_recording_alone_and_can_make_its_own():
    printed = run_python("""
        import os, gpudebug, numpy as np
        with gpudebug.record() as rec:
            before = np.empty(100, "u1")
            child = os.fork()
            if not child:
                [np.empty(7, "u1") for _ in range(5000)]
                with gpudebug.record() as own:
                    np.empty(9, "u1")
                print(own.events.nbytes.tolist(), set(own.events.thread) == {os.getpid()})
            else:
                os.waitpid(child, 0)
                after = np.empty(200, "u1")
        if child:
            print(rec.events.nbytes.tolist())
    """)
    assert printed.splitlines() == ["[9, 9] True", "[100, 200]"]


def test_kill_9_leaves_every_event_and_its_source():
    finished = start_python("""
        import os, gpudebug, numpy as np
        with gpudebug.record():
            kept = [np.empty(1000, "u1") for _ in range(20_000)]
            os.kill(os.getpid(), 9)
    """)
    assert finished.returncode == -signal.SIGKILL
    rec = gpudebug.recover()
    assert rec.summary()[["allocations", "end_bytes"]].values.tolist() == [[20_000, 20_000_000]]
    assert rec.by_line()["source"].item().startswith("kept = [np.empty")
    assert only(rec, "crash", "script.py did not finish").name == 0


def test_a_long_log_outlasts_forks_and_a_kill_while_its_pages_are_prepared():
    finished = start_python("""
        import os, gpudebug, numpy as np
        with gpudebug.record():
            for size in range(1, 100_001):
                np.empty(size % 500 + 1, "u1")
                if size % 4000 == 0 and not os.fork():
                    [np.empty(7, "u1") for _ in range(100)]
                    os._exit(0)
            print({os.wait()[1] for _ in range(25)}, flush=True)
            os.kill(os.getpid(), 9)
    """)
    assert (finished.returncode, finished.stdout) == (-signal.SIGKILL, "{0}\n")
    sizes = gpudebug.recover().events["nbytes"].tolist()
    assert sizes[::2] == sizes[1::2] == [size % 500 + 1 for size in range(1, 100_001)]


def test_interrupts_at_random_moments_lose_nothing_and_leave_nothing_hooked():
    printed = run_python("""
        import os, random, signal, gpudebug, numpy as np
        from gpudebug.capture import session
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        with gpudebug.record():
            pass
        choices = random.Random(0)
        for _ in range(60):
            try:
                signal.setitimer(signal.ITIMER_REAL, choices.uniform(0.0001, 0.04))
                with gpudebug.record():
                    for _ in range(2000):
                        np.empty(10)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
        with gpudebug.record() as rec:
            np.empty(10)
        usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        print(len(session.active), len(rec.events), "fault" in rec.report(), usual)
    """)
    assert printed == "0 2 False True"


@pytest.mark.parametrize(("room", "turns"), [(300_000, 10_000), (5_000_000, 80_000)])
def test_a_full_disk_stops_the_log_and_not_the_code(room, turns):
    printed = run_python(f"""
        import resource, signal, gpudebug, numpy as np
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with gpudebug.record() as rec:
            resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, -1))
            for _ in range({turns}):
                np.empty(10)
        print(len(rec.events), rec.report().splitlines()[0], sep="|")
    """)
    kept, headline = printed.split("|")
    assert turns / 10 < int(kept) < 2 * turns
    assert headline == (
        f"The recording stops early (File too large): {2 * turns - int(kept):,} later events "
        "could not be written."
    )


def test_exit_while_recording_with_a_thread_still_allocating():
    finished = start_python("""
        import threading, gpudebug, numpy as np
        gpudebug.record().__enter__()
        kept = [np.empty(100) for _ in range(100)]
        def forever():
            while True:
                np.empty(10)
        threading.Thread(target=forever, daemon=True).start()
    """)
    assert (finished.returncode, finished.stderr) == (0, "")
    with pytest.raises(FileNotFoundError, match="no unfinished recording"):
        gpudebug.recover()


def test_a_script_that_joins_every_thread_does_not_meet_ours():
    code = """
        import logging, threading, gpudebug
        from gpudebug.capture import session
        from gpudebug.capture.probes.disk import DiskProbe
        session.POLL_INTERVAL_S = 0.001
        polled = threading.Semaphore(0)
        def poll(self):
            print(threading.active_count(), end=" ")
            if self.session.meta.setdefault("polls", 0):
                self.session._stopping.set()
                polled.release()
            else:
                self.session.meta["polls"] = logging.makeLogRecord({}).thread
        DiskProbe.poll = poll
        with gpudebug.record():
            polled.acquire()
            print([thread.name for thread in threading.enumerate()])
    """
    assert run_python(code, timeout=60) == "1 1 ['MainThread']"


def test_a_signal_that_the_script_has_blocked_stays_pending():
    code = """
        import os
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its threads would take the signal
        import signal, gpudebug
        with gpudebug.record():
            print(signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}))
            os.kill(os.getpid(), signal.SIGTERM)
            os.system("sleep 0.05")
            print(signal.SIGTERM in signal.sigpending())
    """
    assert run_python(code).splitlines() == ["set()", "True"]


@pytest.mark.parametrize(("closed_below", "is_whole"), [(256, True), (4096, False)])
def test_nothing_is_written_to_files_that_follow_closed_descriptors(
    tmp_path, closed_below, is_whole
):
    code = f"""
        import os, gpudebug, numpy as np
        def work(values):
            for _ in range(1500):
                np.empty(10)
            return values + 1
        with gpudebug.record(keep_line=6, log_file="log.csv", auto_flush=True) as rec:
            work(np.ones(100))
            os.closerange(3, {closed_below})
            files = [open(f"{{n}}.txt", "w+") for n in range(20)]
            work(np.frombuffer(os.urandom(8000), "u1"))
            gpudebug.set_vital("a", "b", 1)
        print({{os.fstat(file.fileno()).st_size for file in files}})
        print(rec.by_line()["allocations"].max() == 3000, "stops early" not in str(rec.report()))
    """
    assert run_python(code, cwd=tmp_path).splitlines() == ["{0}", f"{is_whole} {is_whole}"]
