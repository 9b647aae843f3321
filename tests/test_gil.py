import os
import sys
import sysconfig

import pytest

import gpudebug
from tests.support.subprocesses import run_cli, run_python

free_threaded = pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python"
)


@pytest.mark.parametrize("name", ["record", "holders", "release"])
def test_the_refusal_names_its_cause(monkeypatch, cache_dir, name):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    with pytest.raises(gpudebug.GpudebugError, match="PYTHON_GIL=0"), getattr(gpudebug, name)():
        pass
    assert not list(cache_dir.iterdir())


@free_threaded
def test_threads_are_recorded_with_the_gil_on_and_the_file_is_read_with_it_off(tmp_path):
    saved, script = tmp_path / "saved.gpudebug", tmp_path / "script.py"
    printed = run_python(f"""
        import sys, threading, numpy as np, gpudebug
        gpudebug.set_vital("job", "step", 1)
        print(sys._is_gil_enabled())
        def work():
            for _ in range(5000):
                np.zeros(300)
        with gpudebug.record() as rec:
            threads = [threading.Thread(target=work) for _ in range(4)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
        rec.save({str(saved)!r})
        print(sys._is_gil_enabled(), rec.by_line().allocations.item())
    """)
    assert printed.split() == ["False", "True", "20000"]

    gil_off = os.environ | {"PYTHON_GIL": "0"}
    assert run_cli("report", saved, env=gil_off).returncode == 0
    script.write_text("print('ran')")
    refused = run_cli("run", script, env=gil_off)
    assert refused.returncode and not refused.stdout
    assert "PYTHON_GIL=0" in refused.stderr and "Traceback" not in refused.stderr
