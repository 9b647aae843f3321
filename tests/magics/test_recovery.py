"""Kernels that are killed, crash and are restarted."""

import json
import os
import re
import shutil
import signal
import time

import pytest

import gpudebug
from gpudebug.capture.probes import ending
from gpudebug.cli import main
from gpudebug.errors import FormatError, NotFoundError
from gpudebug.store import cache
from tests.support.findings import alarms, only
from tests.support.subprocesses import start_python
from tests.support.traces import make_trace

pytestmark = pytest.mark.examples

GO = "print('go', flush=True)"


def wait_for_death(kernel):
    kernel.manager.provisioner.process.wait()


def restart(kernel):
    kernel.manager.restart_kernel()
    kernel.client.wait_for_ready(180)


def test_each_notebook_gets_its_own_crash_and_can_choose(new_kernel, tmp_path):
    first, second = (new_kernel(env={"JPY_SESSION_NAME": f"/nb/{name}.ipynb"}) for name in "ab")
    first.ok("import numpy as np, time\ndef grow():\n    return np.empty(1 << 20, 'u1')")
    first.ok("def linger():\n    time.sleep(99)")
    cell = f"%%trace_alloc -q\nkept = [grow() for _ in range(5)]\n{GO}\nlinger()"
    first.collect(first.send(cell), until="go")
    assert "no unfinished recording" in second.run("%gpu_recover").error  # it is still running
    (folder,) = cache.root().iterdir()
    while b"linger" not in (folder / "stack.bin").read_bytes():
        time.sleep(0.05)
    time.sleep(0.05)  # the rest of that sample
    os.kill(first.pid, signal.SIGKILL)
    wait_for_death(first)

    assert second.ok("%reload_ext gpudebug").stdout == ""
    text = second.ok("%gpu_recover").text
    assert re.search(
        r"Recovered In\[4\], started .* ago \(20.*\) in /nb/a.ipynb. It is not this", text
    )
    assert "It is not this notebook's" in second.ok("import gpudebug; gpudebug.recover();").stderr
    second.send("%%trace_alloc\nimport ctypes\nx = 1\nctypes.string_at(8)")
    wait_for_death(second)

    again = new_kernel(env={"JPY_SESSION_NAME": "/nb/a.ipynb"}, load=False)
    assert "in this notebook. %gpu_recover opens it." in again.ok("%load_ext gpudebug").stdout
    assert again.ok("%reload_ext gpudebug").stdout == ""
    text = again.ok("%gpu_recover -o rec").text
    assert "in this notebook. %gpu_recover --list shows 1 other." in text
    assert "In[4] did not finish: its process died. It was last seen at In[3] line 2." in text
    assert "Called from In[4] line 4: linger()" in text
    assert "at In[2] line 3, and it ended with 5.0 MiB live" in text
    assert again.eval("rec.stack(0).source.tolist()")[0] == "kept = [grow() for _ in range(5)]"
    _, own, other, _ = again.ok("%gpu_recover --list").stdout.splitlines()
    assert "this notebook" in own and "/nb/b.ipynb" in other
    text = again.ok(f"%gpu_recover {other.split()[0]}").text
    assert re.search(r"died of SIGSEGV \(Segmentation fault\) at In\[\d+\] line 4.\n +ctypes", text)
    assert own.split()[0] in again.run("%gpu_recover nonesuch").error
    assert "not a variable name" in again.run("%gpu_recover -o crash.gpudebug").error


def test_a_restart_during_a_cell_leaves_its_recording(new_kernel):
    kernel = new_kernel()
    cell = f"%%trace_alloc\nimport numpy as np, time\nx = np.ones(1 << 20)\n{GO}; time.sleep(99)"
    kernel.collect(kernel.send(cell), until="go")
    restart(kernel)
    assert "in this notebook. %gpu_recover opens it." in kernel.ok("%load_ext gpudebug").stdout
    text = kernel.ok("%gpu_recover -o rec").text
    assert "restarted or shut down. It was interrupted at In[2] line 4." in text
    assert kernel.eval("rec.summary().end_bytes.tolist()") == [8 << 20]
    assert alarms(gpudebug.recover()) == [("warning", "interrupted")]

    # An interrupt that the kernel outlives leaves nothing.
    kernel.ok(f"import {ending.__name__} as ending; ending.RESTART_WITHIN_S = 0.2")
    sent = kernel.send(cell)
    kernel.collect(sent, until="go")
    kernel.interrupt()
    kernel.collect(sent)
    while len(list(cache.root().glob("*/cut-off.lock"))) > 1:
        time.sleep(0.05)
    assert len(list(cache.unfinished())) == 1

    # A front end may also ask for a shutdown with no interrupt, which a cell that awaits allows.
    kernel.collect(
        kernel.send(f"%%trace_alloc\nimport asyncio\n{GO}\nawait asyncio.sleep(99)"), "go"
    )
    kernel.manager.request_shutdown()
    kernel.manager.finish_shutdown(waittime=4)
    assert len(list(cache.unfinished())) == 2


@pytest.mark.parametrize(
    "content",
    [b"", b'{"status": "runn', b"[" * 100_000, b"[1]", b'{"status": "running", "title": 3}', None],
    ids=["empty", "cut", "deep", "list", "wrong type", "events"],
)
def test_damage_hides_no_other_crash(two_crashes, cache_dir, content, capsys):
    older, newer = two_crashes(cache_dir)
    if content is None:
        (newer / "codes.bin").unlink()
    else:
        (newer / "meta.json").write_bytes(content)
    pid = json.loads((older / "meta.json").read_bytes())["pid"]
    assert gpudebug.recover()._trace.meta["pid"] == pid
    assert main(["recover"]) == main(["recover", "--list"]) == 0
    printed = capsys.readouterr().out
    assert f"Skipped: The recording in {newer}" in printed
    assert ("(damaged)" in printed) == (content is not None)
    with pytest.raises(FormatError, match=newer.name):
        gpudebug.recover(newer.name.partition("-")[2])


def test_the_command_chooses_and_saves(two_crashes, cache_dir, tmp_path):
    older, _ = two_crashes(cache_dir)
    assert main(["recover", older.name.partition("-")[2], "-o", str(tmp_path / "x.gpudebug")]) == 0
    for rec in (gpudebug.load(tmp_path / "x.gpudebug"), gpudebug.load(older)):
        assert rec.events.nbytes.tolist() == [1]
        assert only(rec, "crash").lineno == 6
    assert gpudebug.recover().events.nbytes.tolist() == [2]
    with pytest.raises(NotFoundError, match="has the id 'x'"):
        gpudebug.recover("x")


@pytest.fixture(scope="module")
def two_crashes(tmp_path_factory):
    """Copies them into a cache, and gives their folders."""
    made = tmp_path_factory.mktemp("crashes")
    code = """
        import os, gpudebug, numpy as np
        for size in (1, 2):
            if not os.fork():
                with gpudebug.record():
                    kept = np.empty(size, "u1"); os._exit(1)
            os.wait()
    """
    start_python(code, env=os.environ | {"GPUDEBUG_CACHE_DIR": str(made)})
    return lambda to: sorted(shutil.copytree(made / "recordings", to / "recordings").iterdir())


def test_a_restart_during_an_await_shows_the_last_allocation():
    trace = make_trace([("+", 1, 8, 1)], source="a = new()\nawait b", cut_off=True)
    found = only(
        gpudebug.Recording(trace), "interrupted", "Its last allocation was at In[1] line 1"
    )
    assert found.lineno == 1 and "a = new()" in found.message
