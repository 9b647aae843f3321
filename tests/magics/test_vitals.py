import subprocess
import sys

import pytest

THREADS = "[t.name for t in threading.enumerate() if 'gpudebug' in t.name and t not in earlier]"


@pytest.fixture
def kernel(kernel):
    """An interrupt in an earlier test leaves a timer behind for ten seconds."""
    kernel.ok("import threading; earlier = threading.enumerate()", store_history=False)
    return kernel


def test_the_cell_magic_leaves_a_lasting_picture_and_no_thread_even_after_an_error(kernel):
    reply = kernel.run(
        "%%vitals -o rec\nfor n in (3, 1, 2): gpudebug.set_vital('<i>', 'loss', n)\n1 / 0"
    )
    assert reply.error == "ZeroDivisionError: division by zero"
    shown, stand_in = reply.displays
    assert stand_in == {"text/plain": ""}
    assert set(shown) == {"text/html", "text/plain"}
    assert "&lt;i&gt;.loss" in shown["text/html"] and "<i>" not in shown["text/html"]
    assert "1 to 3" in shown["text/plain"] and "process RSS" in shown["text/plain"]
    assert kernel.eval("rec.vitals.query('attr == \"loss\"').value.tolist()") == [3, 1, 2]
    assert kernel.eval(f"({THREADS}, gpudebug.vitals_enabled())") == ([], False)


def test_one_panel_is_live_at_a_time_until_it_is_stopped(kernel):
    kernel.ok("%vitals")
    kernel.ok("%vitals")
    assert kernel.eval(f"({THREADS}, gpudebug.vitals_enabled())") == (["gpudebug-vitals"], True)
    assert "--nope" in kernel.run("%vitals --nope").error
    kernel.ok("%vitals --stop")
    assert kernel.eval(f"({THREADS}, gpudebug.vitals_enabled())") == ([], False)


def test_a_terminal_gets_text(tmp_path):
    script = (
        "ip = get_ipython(); import gpudebug\n"
        'ip.run_cell(\'%%vitals\\nfor n in range(9): gpudebug.set_vital("T", "step", n)\')\n'
        "print('-----'); ip.run_cell('%vitals'); print(gpudebug.vitals_enabled())"
    )
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", "--ext=gpudebug"]
    output = subprocess.run([*command, "-c", script], capture_output=True, text=True).stdout
    cell, line = output.split("-----")
    assert "0 to 8" in cell and "T.step" in line and "host memory" in line
    assert line.endswith("False\n")
