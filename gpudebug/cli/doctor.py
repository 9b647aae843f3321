"""`gpudebug doctor`: what is installed, what would be traced, and how to fix what is missing."""

import argparse
import functools
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from ctypes.util import find_library
from importlib import metadata
from typing import NamedTuple

from gpudebug import api, libraries
from gpudebug.errors import GpudebugError
from gpudebug.heap import nvml
from gpudebug.libraries.library import Library
from gpudebug.store import cache
from gpudebug.units import format_bytes
from gpudebug.version import VERSION

TRIAL_TIMEOUT_S = 120
TRIAL_BYTES = 1024

# A GPU library is tried in a process of its own, which a broken CUDA install can crash.
_TRIAL = """
import gpudebug.libraries
with gpudebug.record() as rec:
    kept = gpudebug.libraries.named({name!r}).adapter().allocate_for_trial({nbytes})
rows = rec.summary("pool").query("allocator == {name!r} and allocations > 0")
print(", ".join(rows.device + ", " + rows.pool + " pool") or exit(rec.report().splitlines()[-1]))
"""


class Check(NamedTuple):
    subject: str
    state: str
    fix: str = ""
    is_fatal: bool = False
    found_gpu: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    print(f"gpudebug {VERSION} on Python {sys.version.split()[0]}")
    status = 0
    for check in _checks():
        print(f"{check.subject:<9}{check.state}", flush=True)
        if check.fix:
            print(f"{'':<9}Fix: {check.fix}")
        status |= check.is_fatal
    return status


def _checks() -> Iterator[Check]:
    gpus, cuda = nvml.gpus(), nvml.cuda_major_version()
    # NVML may be missing where CUDA works, as in some containers. A trial allocation settles it.
    has_gpu, checks = bool(gpus), []
    for library in libraries.LIBRARIES:
        checks.append(_check_library(library, has_gpu, cuda))
        has_gpu |= checks[-1].found_gpu
    if not has_gpu:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        fix = "" if hidden is None else f"CUDA_VISIBLE_DEVICES is {hidden!r}; unset it"
        yield Check("GPU", "none found; NumPy is traced instead, as the device `host`", fix)
    elif not gpus:
        state = "CUDA works, but NVML lists no GPU, so the GPU's vitals are missing"
        yield Check("GPU", state, "make the driver's libnvidia-ml.so.1 available")
    for gpu in gpus:
        memory = nvml.memory(gpu)
        size = f", {format_bytes(memory.total_bytes)}" if memory else ""
        yield Check(gpu.device, f"{gpu.name}{size}; driver {nvml.driver_version()}, CUDA {cuda}")
    yield from checks
    dask = _installed("distributed")
    yield Check("Dask", f"{dask[0]}; --dask CLIENT traces its workers" if dask else "not installed")
    front_ends = _installed("jupyterlab") + _installed("notebook")
    fix = "" if front_ends else "pip install jupyterlab, unless Jupyter runs from elsewhere"
    yield Check("Jupyter", ", ".join(front_ends + _installed("IPython")), fix)


def _check_library(library: Library, has_gpu: bool, cuda: int | None) -> Check:
    title, installed, install = library.title, _installed(library.name), _install(library, cuda)
    if not installed:
        return Check(title, "not installed", install if has_gpu and library.recommended else "")
    if library.has_rival_wheels and len(installed) > 1:
        return Check(
            title, f"{' and '.join(installed)} conflict", f"uninstall both, then {install}"
        )
    found = installed[0]
    if not library.needs_gpu:
        return _try_here(library, found)
    if has_gpu:
        return _try_apart(library, found, cuda)
    if library.recommended or find_library("cuda"):
        trial = _try_apart(library, found, cuda)
        return trial if trial.found_gpu else Check(title, f"{trial.state}; no GPU memory to trace")
    states = [found, "no GPU memory to trace", library.without_gpu]
    return Check(title, "; ".join(filter(None, states)))


def _try_here(library: Library, found: str) -> Check:
    """What fails here would fail in every recording."""
    try:
        with api.record() as rec:
            library.adapter().allocate_for_trial(TRIAL_BYTES)
    except GpudebugError as error:
        return Check(library.title, f"{found}; recording fails", str(error), is_fatal=True)
    if TRIAL_BYTES not in set(rec.events["nbytes"]):
        return Check(library.title, f"{found}; not traced. {rec.report()}", is_fatal=True)
    return Check(library.title, f"{found}; traced. Recordings go to {cache.root()}")


def _try_apart(library: Library, found: str, cuda: int | None) -> Check:
    title = library.title
    command = [sys.executable, "-c", _TRIAL.format(name=library.name, nbytes=TRIAL_BYTES)]
    try:
        trial = subprocess.run(command, capture_output=True, text=True, timeout=TRIAL_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return Check(title, f"{found}; a trial allocation hung", "check the GPU with nvidia-smi")
    if trial.returncode:
        cause = (trial.stderr.strip().splitlines() or [f"exit status {trial.returncode}"])[-1]
        fix = _fix_for_failure(library, found.split()[0], cause, cuda)
        return Check(title, f"{found}; a trial allocation failed: {cause}", fix)
    return Check(title, f"{found}; traced ({trial.stdout.strip()})", found_gpu=True)


def _fix_for_failure(library: Library, wheel: str, cause: str, cuda: int | None) -> str:
    install = _install(library, cuda)
    if re.search(r"out.?of.?memory|MemoryAllocation", cause, re.IGNORECASE):
        return "free some of the GPU's memory; nvidia-smi lists the processes that hold it"
    if not library.has_rival_wheels:
        return install
    if cuda is None or wheel in install.split():  # nothing says that another wheel would do better
        return f"check that the driver and CUDA's libraries are installed, and suit {wheel}"
    return f"uninstall {wheel}, then {install}"


def _install(library: Library, cuda: int | None) -> str:
    return library.install.format(cuda=min(cuda or 13, 13))


def _installed(module: str) -> list[str]:
    """The name and version of each distribution that provides a module."""
    names = sorted(set(_distributions().get(module, [])))
    return [f"{name} {metadata.version(name)}" for name in names]


_distributions = functools.cache(metadata.packages_distributions)
