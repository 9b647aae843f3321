"""Runs code in a fresh interpreter."""

import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path


def start_python(code, **options):
    """Runs it as a script, so that it has source lines, and returns the finished process."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(textwrap.dedent(code))
        return subprocess.run([sys.executable, script], capture_output=True, text=True, **options)


def run_python(code, **options):
    """What it prints. It must succeed."""
    finished = start_python(code, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "gpudebug", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
