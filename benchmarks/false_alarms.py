"""How often %%trace_tensors raises an alarm on the examples in five libraries' docstrings.

An alarm is false unless a variable or a shown value really holds NaN or inf at the end, which is
looked for here without gpudebug's help. Arguments narrow the run to the examples whose names start
with one of them.
"""

import contextlib
import gc
import io
import os
import pkgutil
import sys
import tempfile
import warnings
from collections import Counter
from inspect import isclass, ismodule, isroutine

import numpy as np
import pandas as pd
import xarray as xr

from benchmarks.replay_libraries import MODULES as SCIKITS
from gpudebug.recording import Recording
from tests.support import docstrings
from tests.support.traced_calls import traced

SCIPY = "cluster.hierarchy cluster.vq optimize sparse.csgraph sparse.linalg spatial stats"
MODULES = [
    *(name for name in docstrings.MODULES if name.startswith("scipy")),
    *(f"scipy.{name}" for name in SCIPY.split()),
    *SCIKITS,
    *(
        "xarray",
        "xarray.DataArray",
        "xarray.Dataset",
        "pandas",
        "pandas.Series",
        "pandas.DataFrame",
    ),
]
WRONG_NUMBERS = ("nan", "inf", "integer_overflow", "lossy_cast")


def holds_nonfinite(value, seen, depth=6):
    if isinstance(value, float | complex | np.inexact):
        return not np.isfinite(value)
    if id(value) in seen or not depth or isclass(value) or ismodule(value) or isroutine(value):
        return False
    seen[id(value)] = value
    if isinstance(value, np.ndarray):
        values = np.ma.compressed(value) if value.dtype.kind in "fcO" else value
        if values.dtype.kind in "fc":
            return not np.isfinite(values).all()
        inner = list(values[:1000]) if values.dtype.kind == "O" else []
    elif isinstance(value, pd.DataFrame):
        inner = [column.to_numpy() for _, column in value.items()]
    elif isinstance(value, pd.Series | pd.Index | xr.DataArray):
        inner = [value.to_numpy()]
    else:
        inner = gc.get_referents(value)
    return any(holds_nonfinite(item, seen, depth - 1) for item in inner)


def judge(name, source):
    """Each of the example's outcomes, with the finding behind it."""
    thing = pkgutil.resolve_name(name)
    home = vars(sys.modules.get(getattr(thing, "__module__", None) or "builtins", sys))
    given = {key: value for key, value in home.items() if callable(value) or ismodule(value)}
    given |= {"pd": pd, "xr": xr}
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            run = traced(source, namespace=given, tensors=True)
    except AssertionError as fault:
        return {"a fault of ours": str(fault)}
    if run.error is not None:
        with contextlib.redirect_stdout(printed):
            fails = docstrings.fails_untraced(source, given)
        return {} if fails else {"fails only when traced": repr(run.error)}
    results = [
        value for key, value in run.namespace.items() if key not in given and key[:2] != "__"
    ]
    is_there = holds_nonfinite(results, {}) or any(
        word in printed.getvalue().lower() for word in ("nan", "inf")
    )
    outcomes = {"examples": ""} | ({"with NaN or inf in a result": ""} if is_there else {})
    findings = Recording(run.trace).findings.query("severity != 'note' and kind in @WRONG_NUMBERS")
    for finding in findings.itertuples():
        is_integer = finding.kind not in ("nan", "inf")
        outcome = (
            "alarms for wrong integers" if is_integer else "alarms" if is_there else "false alarms"
        )
        outcomes.setdefault(outcome, finding.message.partition("\n")[0])
    return outcomes


def main(prefixes):
    tallies = {}
    chosen = [each for each in docstrings.examples(MODULES) if each[0].startswith(prefixes or "")]
    gc.freeze()  # each recording looks through the collector's objects
    for name, source in chosen:
        outcomes = judge(name, source)
        tallies.setdefault(name.partition(".")[0], Counter()).update(outcomes.keys())
        for outcome, finding in outcomes.items():
            if finding:
                print(f"{name}: {outcome}: {finding}", flush=True)
    for library, tally in [*tallies.items(), ("all", sum(tallies.values(), Counter()))]:
        rate = tally["false alarms"] / tally["examples"]
        print(f"{library}: {dict(tally)}; false alarms {rate:.2%} (the goal is none)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(GPUDEBUG_CACHE_DIR=folder, GPUDEBUG_CACHE_MAX_BYTES="1", MPLBACKEND="agg")
        warnings.simplefilter("ignore")
        main(tuple(sys.argv[1:]))
