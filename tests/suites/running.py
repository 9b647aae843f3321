"""Runs part of an installed test suite as the user's code, and says what each test did."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import gpudebug
from tests.support.notes import notes

JOB = Path(__file__).with_name("job.py")
TIMEOUT_S = 1800
NO_LIMIT = ["--max-calls", "1000000000"]
# Name -> the flags of `gpudebug run`.
MODES = {
    "allocations": [],
    "api": ["--api", *NO_LIMIT],
    "tensors": ["--tensors", *NO_LIMIT],
}
PYTEST_FLAGS = [
    "--assert=plain",  # a function whose asserts pytest has rewritten no longer matches its source
    *("-m", "not slow and not xslow and not network"),
    *("-p", "no:cacheprovider", "--tb=no", "-q", "--continue-on-collection-errors"),
]
VARIABLES = {
    "PYTHONHASHSEED": "0",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MPLBACKEND": "agg",
}
_ADDRESS = re.compile(r"0x[0-9a-f]{8,}")


@dataclass
class Run:
    tests: dict = field(default_factory=lambda: defaultdict(list))  # name -> what happened in it
    problems: list = field(default_factory=list)  # of the run as a whole
    calls: int = 0
    ended_early: bool = False


def copy_out(library, paths, folder):
    """Code under site-packages is not traced, so the tests run from a copy."""
    installed = Path(find_spec(library).origin).parent
    for path in map(Path, paths):
        if not (installed / path).exists():
            raise SystemExit(f"There is no {installed / path}.")
        tests = Path(*path.parts[: path.parts.index("tests") + 1])
        if not (folder / tests).exists():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(installed / tests, folder / tests, ignore=ignore)
            for package in tests.parents:
                (folder / package / "__init__.py").touch()
    shutil.copy(installed / "conftest.py", folder)


def run(folder, paths, mode=None):
    """Runs the tests at `paths` in `folder`: under that mode, or else untraced."""
    work = folder.parent
    results, saved = work / "results.jsonl", work / "run.gpudebug"
    results.write_text("")
    tracing = ["-m", "gpudebug", "run", "-q", "-o", saved, *MODES[mode]] if mode else []
    command = [sys.executable, *tracing, JOB, results, *PYTEST_FLAGS, "--rootdir", folder]
    command += ["--basetemp", work / "temp", *(folder / path for path in paths)]
    done = subprocess.run(
        command,
        cwd=work,
        env=os.environ | VARIABLES | {"GPUDEBUG_CACHE_DIR": str(work / "cache")},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUT_S,
    )
    seen = Run()
    for test, text in map(json.loads, results.read_text().splitlines()):
        seen.tests[_ADDRESS.sub("0x", test)].append(_ADDRESS.sub("0x", text))
    if done.returncode or not seen.tests:
        ending = done.stderr[:2000] or done.stdout[-2000:]
        seen.ended_early = True
        seen.problems.append(f"status {done.returncode} after {len(seen.tests)} tests:\n{ending}")
    elif mode:
        recording = gpudebug.load(saved)
        seen.problems += notes(recording, "fault")
        if MODES[mode]:
            summary = recording._trace.meta["calls"]
            seen.calls = summary["calls"]
            if summary["stopped"] or not seen.calls:
                seen.problems.append(f"not every test was traced: {summary['stopped']}")
    return seen


def differences(untraced, traced):
    """Each test in which something else happened, with both accounts."""
    names = traced.tests if traced.ended_early else untraced.tests | traced.tests
    pairs = {name: (untraced.tests.get(name, []), traced.tests.get(name, [])) for name in names}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
