import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from gpudebug.analysis.timeline.chart import Axis
from gpudebug.capture import session as sessions
from gpudebug.capture.options import Options
from gpudebug.capture.probe import Probe
from tests.support.subprocesses import run_python

SCRIPT = """
import sys
from gpudebug.capture.options import Options
from gpudebug.capture.session import Session
from gpudebug.store import cache

create_entry, before = cache.create_entry, set()
cache.create_entry = lambda: before.update(sys.modules) or create_entry()
session = Session(Options(tensors=True))
session.start({})
late = sorted(name for name in set(sys.modules) - before if name.startswith(("gpudebug", "pynvml")))
session.stop()
print(late)
"""


def test_probes_import_nothing_of_ours_once_the_clock_runs():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


def test_an_import_that_stop_waits_for_starts_no_probe(monkeypatch, tmp_path):
    (tmp_path / "late_library.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    importer, seen = threading.Thread(target=__import__, args=["late_library"]), []

    class Late(Probe):
        library = "late_library"

        def start(self):
            seen.append("started")

    class Waiting(Probe):
        def stop(self, error):
            importer.start()
            importer.join(10)
            seen.append("stuck" if importer.is_alive() else "imported")

    monkeypatch.setattr(sessions, "probe_types", lambda: [Late, Waiting])
    session = sessions.Session(Options())
    session.start({})
    session.stop()
    importer.join()
    del sys.modules["late_library"]
    assert seen == ["imported"]


def test_the_timeline_begins_once_the_probes_have_started(monkeypatch):
    class Slow(Probe):
        def start(self):
            time.sleep(0.05)

    probes = [*sessions.probe_types(), Slow]
    monkeypatch.setattr(sessions, "probe_types", lambda: probes)
    session = sessions.Session(Options())
    session.start({})
    np.empty(1000)
    session.stop()
    axis = Axis(session.snapshot())
    assert 40e6 < axis.extent[0] < axis.time_ns[0]


def test_numpy_learns_of_no_new_types_until_a_tensor_has_one():
    pytest.importorskip("torch")
    printed = run_python("""
        import numpy as np, torch
        before = set(np.sctypeDict)
        import gpudebug
        with gpudebug.record(tensors=True) as rec:
            torch.full((2,), 1e30).square()
        print("float32 ends at" in rec.report(), set(np.sctypeDict) == before)
        with gpudebug.record(tensors=True) as rec:
            torch.ones(2, dtype=torch.bfloat16)
        print(rec.tensors["dtype"].item(), rec.tensors["max"].item())
    """)
    assert printed.split() == ["True", "True", "bfloat16", "1.0"]
