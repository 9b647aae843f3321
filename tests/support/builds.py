"""The C and C++ that the stand-ins compile, built once and kept for every process and later run.

Builds are kept in ~/.cache/gpudebug-tests, or in the folder that GPUDEBUG_TEST_BUILDS names.
It is safe to delete while no test runs.
"""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

FOLDER = Path(os.environ.get("GPUDEBUG_TEST_BUILDS") or Path.home() / ".cache" / "gpudebug-tests")
_TOOLS = os.environ.get("PATH", os.defpath)  # as it was before any test changed it


class BuildError(Exception):
    """Its text is the compiler's."""


@functools.cache
def _identity(compiler):
    path = Path(shutil.which(compiler, path=_TOOLS) or compiler).resolve()
    return str(path), path.stat().st_size, path.stat().st_mtime_ns


def build(compiler, source, flags, suffix=".so", depends_on=(), more_flags=tuple):
    """The path of the output. Without its last suffix, it is the path of the source.

    `flags` name the language, and `depends_on` stands for the headers that the source includes.
    `more_flags()` is called only if there is something to build, and is no part of the key.
    """
    key = repr((_identity(compiler), source, list(map(str, flags)), depends_on))
    path = FOLDER / (hashlib.sha256(key.encode()).hexdigest()[:32] + suffix)
    if path.exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            text, partial = path.with_suffix(""), path.with_suffix(f".{os.getpid()}")
            text.write_text(source)
            command = [compiler, "-pipe", *more_flags(), *flags, text, "-o", partial]
            done = subprocess.run(command, text=True, capture_output=True, env={"PATH": _TOOLS})
            if done.returncode:
                raise BuildError(done.stderr)
            partial.rename(path)
    return path
