"""`gpudebug doctor`: what is installed, what would be traced, and how to fix what is missing."""

import argparse
import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import numpy as np

from gpudebug import api
from gpudebug.errors import GpudebugError
from gpudebug.heap import nvml
from gpudebug.store import cache
from gpudebug.units import format_bytes
from gpudebug.version import VERSION

TRIAL_TIMEOUT_S = 120

# Each runs inside a recording, in a process of its own: a broken CUDA install can crash it.
TRIALS = {
    "cupy": "import cupy; kept = cupy.empty(1024, 'u1')",
    "rmm": "import rmm; kept = rmm.DeviceBuffer(size=1024)",
    "torch": "import torch; kept = torch.empty(1024, dtype=torch.uint8, device='cuda')",
}
_TRIAL = """
import gpudebug
with gpudebug.record() as rec:
    {code}
rows = rec.summary("pool").query("allocator == '{allocator}' and allocations > 0")
print(", ".join(rows.device + ", " + rows.pool + " pool") or exit(rec.report().splitlines()[-1]))
"""


class Check(NamedTuple):
    subject: str
    state: str
    fix: str = ""
    is_fatal: bool = False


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
    if not gpus:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        fix = "" if hidden is None else f"CUDA_VISIBLE_DEVICES is {hidden!r}; unset it"
        yield Check("GPU", "none found; NumPy is traced instead, as the device `host`", fix)
    for gpu in gpus:
        memory = nvml.memory(gpu)
        size = f", {format_bytes(memory.total_bytes)}" if memory else ""
        yield Check(gpu.device, f"{gpu.name}{size}; driver {nvml.driver_version()}, CUDA {cuda}")
    yield _check_numpy()
    wheel = min(cuda or 13, 13)
    yield _check_library("CuPy", "cupy", bool(gpus), f"pip install cupy-cuda{wheel}x")
    yield _check_library("RMM", "rmm", bool(gpus), f"pip install rmm-cu{wheel}")
    yield _check_library("PyTorch", "torch", bool(gpus), "install a CUDA build of torch")
    dask = _installed("distributed")
    yield Check("Dask", f"{dask[0]}; --dask CLIENT traces its workers" if dask else "not installed")
    front_ends = _installed("jupyterlab") + _installed("notebook")
    fix = "" if front_ends else "pip install jupyterlab, unless Jupyter runs from elsewhere"
    yield Check("Jupyter", ", ".join(front_ends + _installed("IPython")), fix)


def _check_numpy() -> Check:
    try:
        with api.record() as rec:
            np.empty(1024, np.uint8)
    except GpudebugError as error:
        return Check("NumPy", f"{np.__version__}; recording fails", str(error), is_fatal=True)
    if 1024 not in set(rec.events["nbytes"]):
        return Check("NumPy", f"{np.__version__}; not traced. {rec.report()}", is_fatal=True)
    return Check("NumPy", f"{np.__version__}; traced. Recordings go to {cache.root()}")


def _check_library(name: str, module: str, has_gpu: bool, install: str) -> Check:
    installed = _installed(module)
    if not installed:
        return Check(name, "not installed", install if has_gpu and module == "cupy" else "")
    if module == "cupy" and len(installed) > 1:
        return Check(name, f"{' and '.join(installed)} conflict", f"uninstall both, then {install}")
    found = installed[0]
    if not has_gpu:
        on_host = "; %%trace_tensors works on its CPU tensors" if module == "torch" else ""
        return Check(name, f"{found}; no GPU memory to trace{on_host}")
    command = [sys.executable, "-c", _TRIAL.format(code=TRIALS[module], allocator=module)]
    try:
        trial = subprocess.run(command, capture_output=True, text=True, timeout=TRIAL_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return Check(name, f"{found}; a trial allocation hung", "check the GPU with nvidia-smi")
    if trial.returncode:
        cause = (trial.stderr.strip().splitlines() or [f"exit status {trial.returncode}"])[-1]
        return Check(name, f"{found}; a trial allocation failed: {cause}", install)
    return Check(name, f"{found}; traced ({trial.stdout.strip()})")


def _installed(module: str) -> list[str]:
    """The name and version of each distribution that provides a module."""
    names = sorted(set(_distributions().get(module, [])))
    return [f"{name} {metadata.version(name)}" for name in names]


_distributions = functools.cache(metadata.packages_distributions)
