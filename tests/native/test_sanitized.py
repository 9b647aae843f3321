"""`make test-sanitizers` proves nothing unless the modules that get loaded are its own."""

import os
from pathlib import Path

import pytest

from tests.support.subprocesses import run_python

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif("ASAN_OPTIONS" not in os.environ, reason="for make test-sanitizers")
def test_a_subprocess_loads_instrumented_modules(tmp_path):
    sources = [path.relative_to(ROOT) for path in ROOT.glob("gpudebug/**/_*.c")]
    names = [".".join(path.with_suffix("").parts) for path in sources]
    code = f"import importlib\nfor name in {names}: print(importlib.import_module(name).__file__)"
    loaded = run_python(code, cwd=tmp_path).splitlines()
    assert len(loaded) == len(names) > 0
    for path in loaded:
        machine_code = Path(path).read_bytes()
        assert b"__asan_report" in machine_code and b"__ubsan_handle" in machine_code, path
