"""Whether %%check_gpu leaves correct code alone: the examples in docstrings, run on CuPy.

NumPy's and SciPy's examples are given CuPy's modules in place of their own. Each runs plainly, then
under the checks with `--into cupyx.scipy`, then under `--against-numpy`. Arguments narrow the run
to the examples whose names start with one of them.
"""

import contextlib
import gc
import io
import os
import re
import sys
import tempfile
import warnings
from collections import Counter

import numpy as np

from tests.support import cuda_on_host, docstrings, running_kernels

MODULES = [
    *("cupy", "numpy", "numpy.fft"),
    *(f"cupyx.scipy.{name}" for name in ("interpolate", "ndimage", "signal")),
    *(f"scipy.{name}" for name in ("fft", "interpolate", "ndimage", "signal")),
]
MODES = {"checks": {"into": ["cupyx.scipy"]}, "against NumPy": {"against_numpy": True}}
KINDS = ("index", "out_of_bounds_write", "uninitialised", "divergence")


def on_cupy(source):
    source = re.sub(r"\b(from|import) scipy\b", r"\1 cupyx.scipy", source)
    source = re.sub(r"\b(from|import) numpy\b", r"\1 cupy", source)
    return f"import cupy, cupy as cp\ncupy.random.seed(0)\n{source}".replace(
        "default_rng()", "default_rng(0)"
    )


def arrays_in(namespace):
    is_array = lambda value: type(value).__module__ == "cupy" and hasattr(value, "get")  # noqa: E731
    return {name: value.get() for name, value in namespace.items() if is_array(value)}


def judge(source, machine):
    """Each of the example's outcomes, with the finding behind it."""
    from gpudebug.recording import Recording
    from tests.support.traced_calls import traced

    try:
        exec(source, plain := {})
        expected = arrays_in(plain)
    except Exception:  # CuPy lacks a function, or the stand-in a library
        if machine:
            machine.reset()
        return {}
    outcomes = {"examples": ""} if expected else {}
    for mode, options in MODES.items() if expected else ():
        try:
            run = traced(source, namespace={"cp": None}, api=False, check=True, **options)
        except AssertionError as fault:
            outcomes[f"{mode}: a fault of ours"] = str(fault)
            continue
        if run.error is not None:
            outcomes[f"{mode}: fails only when checked"] = repr(run.error)
            continue
        got = arrays_in(run.namespace)
        for name, values in expected.items() if "empty" not in source else ():
            if not np.array_equal(values, got[name], equal_nan=True):
                outcomes[f"{mode}: another result"] = name
        findings = Recording(run.trace).findings
        for row in findings[findings["kind"].isin(KINDS)].itertuples():
            if row.severity != "note":
                outcomes.setdefault(f"{mode}: alarms", row.message)
    return outcomes


def main(prefixes, machine):
    tallies = {}
    chosen = [each for each in docstrings.examples(MODULES) if each[0].startswith(prefixes or "")]
    gc.freeze()  # each recording looks through the collector's objects
    for name, source in chosen:
        with contextlib.redirect_stdout(io.StringIO()):
            outcomes = judge(on_cupy(source), machine)
        tallies.setdefault(name.rpartition(".")[0], Counter()).update(outcomes.keys())
        for outcome, finding in outcomes.items():
            if finding:
                print(f"{name}: {outcome}: {finding}", flush=True)
    for module, tally in [*tallies.items(), ("all", sum(tallies.values(), Counter()))]:
        print(f"{module}: {dict(tally)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(GPUDEBUG_CACHE_DIR=folder, GPUDEBUG_CACHE_MAX_BYTES="1")
        if not cuda_on_host.on_real_device():
            os.environ.update(running_kernels.environment())
        warnings.simplefilter("ignore")
        main(tuple(sys.argv[1:]), cuda_on_host.install_unless_real())
