import textwrap
from pathlib import Path

import pytest

from gpudebug.replay import process
from gpudebug.replay.export import export_replay
from tests.support import cuda_on_host
from tests.support.replays import ForkServer, calls_only


@pytest.fixture(autouse=True)
def _calls_only():
    with calls_only():
        yield


@pytest.fixture(scope="session")
def numpy_server():
    server = ForkServer(
        "import sys, numpy.random, pandas, scipy.linalg, scipy.ndimage, scipy.sparse\n"
        "import unittest.mock; sys.modules['cupy'] = None"
    )
    yield server
    server.close()


@pytest.fixture(scope="session")
def cupy_server():
    server = ForkServer(
        "from tests.support import cuda_on_host\ncuda_on_host.install_unless_real()"
    )
    yield server
    server.close()


@pytest.fixture
def export(request, tmp_path, monkeypatch):
    """Exports and verifies a trace. Replays run where gpudebug cannot be imported."""

    def run(trace, name="replay.py", **options):
        uses_cupy = "cp" in request.fixturenames and not options.get("on_numpy")
        if not (uses_cupy and cuda_on_host.on_real_device()):
            server = request.getfixturevalue("cupy_server" if uses_cupy else "numpy_server")
            monkeypatch.setattr(process, "launch", server.launch)
        return export_replay(trace, tmp_path / name, **{"verify": True, **options})

    return run


@pytest.fixture
def replay(export, tmp_path, monkeypatch):
    """Traces code, and exports it. The result also has the replay's `code`, less its set-up."""
    from tests.support.traced_calls import traced

    monkeypatch.chdir(tmp_path)

    def run(source, before="", *, capture=None, expect="same results", **options):
        before = "import numpy as np\n" + textwrap.dedent(before)
        traced_run = traced(textwrap.dedent(source).lstrip(), before=before, **(capture or {}))
        return Replayed(traced_run, export(traced_run.trace, **options), expect)

    return run


class Replayed:
    def __init__(self, run, written, expect):
        self.run, self.written, self.verdict = run, written, written.verdict
        self.text = Path(written).read_text()
        self.code = self.text.partition("\nDATA_FILE = ")[2].partition("\n")[2].strip()
        assert not expect or self.verdict.status == expect, f"{written}\n{self.code}\n{run.error!r}"

    @property
    def statements(self):
        """The code up to the final check, without comments."""
        body = self.code.partition("check_results(")[0]
        lines = (line.partition("  # ")[0] for line in body.splitlines())
        return [line for line in lines if line.strip() and not line.lstrip().startswith("#")]

    def variables(self, check=True):
        namespace = {"__file__": str(self.written.path)}
        exec(self.text if check else self.text.partition("\ncheck_results(")[0], namespace)
        return namespace
