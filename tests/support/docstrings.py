"""The examples in the docstrings of installed libraries, as programs to trace."""

import ast
import contextlib
import doctest
import gc
import io
import os
import pkgutil
import re
import warnings
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from tests.support import sameness

MODULES = [
    "numpy",
    "numpy.fft",
    "numpy.linalg",
    "numpy.ma",
    "numpy.polynomial.polynomial",
    "numpy.random",
    "scipy.fft",
    "scipy.integrate",
    "scipy.interpolate",
    "scipy.linalg",
    "scipy.ndimage",
    "scipy.signal",
    "scipy.sparse",
    "scipy.spatial.distance",
    "scipy.special",
]

# An example is cut at its first statement that draws, downloads, times, prompts or changes a
# setting of the process. Nothing is left out for being hard to trace.
_OUT_OF_BOUNDS = re.compile(
    r"matplotlib|plt\.|scipy\.datasets|scipy import .*datasets"
    r"|mpmath|sympy|timeit|\binput\(|\bhelp\(|np\.info|show_config"
    r"|show_runtime|set_printoptions|seterr|setbufsize|set_default_printstyle|_backend\("
    r"|set_numeric_ops"
    r"|\.test\(|DataSource|urllib|^%|fetch_|download|://|_data_home|set_config|imshow|Display"
)


def examples(modules=MODULES):
    """Yields `(name, source)`, in a fixed order. Each shown value is bound, so it gets checked."""
    seen = set()
    for module_name in modules:
        module = pkgutil.resolve_name(module_name)  # or a class, for those of its methods
        for name in sorted(getattr(module, "__all__", None) or _defined_in(module)):
            try:
                source = _program(getattr(getattr(module, name, None), "__doc__", None))
            except ImportError:  # an experimental name, which has to be enabled
                continue
            if source and source not in seen:
                seen.add(source)
                yield f"{module_name}.{name}", source


def _defined_in(module):
    if isinstance(module, type):
        return [name for name in dir(module) if not name.startswith("_")]
    own = (k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    return [name for name in own if not name.startswith("_")]


def _program(docstring):
    try:
        steps = doctest.DocTestParser().get_examples(docstring or "")
    except (TypeError, ValueError):
        return ""
    lines, computes = ["import numpy as np"], False
    for number, step in enumerate(steps):
        if _OUT_OF_BOUNDS.search(step.source):
            break
        try:
            tree = ast.parse(step.source)
        except SyntaxError:
            break
        for statement in tree.body:
            computes |= not isinstance(statement, ast.Import | ast.ImportFrom)
            text = ast.unparse(statement)
            if step.exc_msg:
                body = text.replace("\n", "\n    ")
                text = f"try:\n    {body}\nexcept Exception:\n    pass"
            elif isinstance(statement, ast.Expr):
                text = f"shown_{number} = {text}"
            if text != lines[0]:
                lines.append(text)
    return "\n".join(lines) + "\n" if computes else ""


@dataclass
class Tally:
    exact: list = field(default_factory=list)
    with_snapshots: dict = field(default_factory=dict)  # those of `exact` that needed any
    wrong: dict = field(default_factory=dict)
    uninitialised: list = field(default_factory=list)  # they show memory that nothing wrote
    unusable: list = field(default_factory=list)  # they fail untraced, or make no call to compare


@contextlib.contextmanager
def replaying(folder, modules):
    """Meanwhile recordings are quick and quiet, and replays run in processes without gpudebug."""
    from gpudebug.replay import process
    from tests.support.replays import ForkServer, calls_only

    server = ForkServer(f"import unittest.mock, {', '.join(modules)}")
    with (
        contextlib.closing(server),
        contextlib.chdir(folder),
        calls_only(),
        mock.patch.dict(os.environ, GPUDEBUG_CACHE_DIR=str(folder), GPUDEBUG_CACHE_MAX_BYTES="1"),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(process, "launch", server.launch),
    ):
        gc.freeze()  # each recording looks through the collector's objects for functions to trace
        try:
            yield
        finally:
            gc.unfreeze()


def replay_examples(folder, every=1, skip=()):
    """Traces, exports and verifies each of NumPy's and SciPy's examples."""
    tally = Tally()
    chosen = [example for example in examples() if example[0] not in skip][::every]
    with replaying(folder, MODULES):
        for name, source in chosen:
            _replay_example(name, source, folder, tally)
    return tally


def fails_untraced(source, namespace=()):
    try:
        exec(source, dict(namespace))
    except Exception:
        return True
    return False


def shows_unset_memory(source):
    """Whether two untraced runs differ that differ only in what freed memory held before them."""
    runs = []
    for byte in (1, 2):
        litter = [np.full(size, byte, np.uint8) for size in range(8, 4096, 8) for _ in range(8)]
        del litter
        np.random.seed(0)
        with mock.patch("numpy.random.bit_generator.randbits", return_value=0):
            exec(source, namespace := {})
        runs.append(namespace)
    return bool(sameness.mismatches(*runs, runs[0].keys() - {"__builtins__"}))


def _replay_example(name, source, folder, tally):
    from gpudebug.replay.export import export_replay
    from tests.support.traced_calls import traced

    run = traced(source)
    if run.error is not None:
        if fails_untraced(source):
            tally.unusable.append(name)
        else:
            tally.wrong[name] = f"it fails only when traced: {run.error!r}"
        return
    if not run.log.calls:
        tally.unusable.append(name)
        return
    written = export_replay(run.trace, folder / f"{name.replace('.', '_')}.py", verify=True)
    has_only_snapshots = written.verdict.status == "undecided" and written.snapshots
    if written.verdict.reproduced or (has_only_snapshots and written.verdict.unchecked):
        tally.exact.append(name)
        if written.snapshots:
            tally.with_snapshots[name] = written.summary.splitlines()[1]
    elif "no results to compare" in written.verdict.text:
        tally.unusable.append(name)
    elif "uninitialised" in written.verdict.text or shows_unset_memory(source):
        tally.uninitialised.append(name)
    else:
        tally.wrong[name] = written.verdict.text
