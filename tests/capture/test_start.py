import subprocess
import sys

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
