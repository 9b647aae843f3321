"""Builds the C modules: `_name.c` is a module, with further sources in `_name_src/` beside it."""

import os
from pathlib import Path

import numpy
from setuptools import Extension, setup

OPTIMIZE = os.environ.get("GPUDEBUG_OPTIMIZE", "3")  # 0 builds faster, and suits a debugger
SHARED = Path("gpudebug/native")


def extension(main: Path) -> Extension:
    parts = main.with_name(f"{main.stem}_src")
    return Extension(
        ".".join(main.with_suffix("").parts),
        sources=[str(path) for path in [main, *sorted(parts.glob("*.c"))]],
        depends=[str(path) for path in [*SHARED.glob("*.h"), *parts.glob("*.h")]],
        include_dirs=[str(SHARED), numpy.get_include()],
        extra_compile_args=[f"-O{OPTIMIZE}", "-std=gnu11", "-fvisibility=hidden", "-Wall"],
    )


setup(ext_modules=[extension(path) for path in sorted(Path("gpudebug").rglob("_*.c"))])
