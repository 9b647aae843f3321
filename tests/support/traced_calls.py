"""Runs source text as a traced cell, without IPython."""

import ast
import contextlib
import functools
import gc
import itertools
import linecache
import textwrap
import warnings
from dataclasses import dataclass
from unittest import mock

import numpy as np

from gpudebug.capture.calls import rewrite
from gpudebug.capture.options import Options
from gpudebug.capture.session import Session
from gpudebug.heap.search import collector_paused
from gpudebug.recording import Recording
from gpudebug.store.calls import read_calls
from gpudebug.store.tables.context import NOTES
from gpudebug.store.trace import Trace

_cell_numbers = itertools.count(1)


@dataclass
class Run:
    trace: Trace
    namespace: dict
    error: BaseException | None

    @property
    def log(self):
        return read_calls(self.trace)

    @property
    def notes(self):
        return list(self.trace.table(NOTES)["text"])


def compile_cell(source, tapped=False):
    source = textwrap.dedent(source).lstrip("\n")
    filename = f"<ipython-input-{next(_cell_numbers)}-test>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    tree = ast.parse(source, filename)
    return compile(rewrite(tree) if tapped else tree, filename, "exec", dont_inherit=True)


def execute(code, namespace):
    try:
        exec(code, namespace)
    except BaseException as error:
        return error
    return None


@contextlib.contextmanager
def _older_objects_hidden():
    """The tracer looks through all objects for the user's functions, and pytest has a million."""
    with collector_paused(), mock.patch("gc.get_objects", functools.partial(gc.get_objects, 0)):
        yield


def traced(source, before="", namespace=None, **options):
    """`before` is an earlier, untraced cell. `np` is predefined. A fault of ours fails the test."""
    with contextlib.nullcontext() if namespace or "into" in options else _older_objects_hidden():
        namespace = {"__name__": "__main__", "np": np, **(namespace or {})}
        exec(compile_cell(before), namespace)
        code = compile_cell(source, tapped=True)
        session = Session(Options(**{"api": True, **options}))
        session.start(namespace, code.co_filename, execute.__code__)
    error = execute(code, namespace)
    session.stop(error)
    trace = session.snapshot()
    faults = trace.table(NOTES).query("kind == 'fault'")
    assert faults.empty, list(faults["text"])
    return Run(trace, namespace, error)


def checked(source, before="", **options):
    """The recording of a cell under `%%trace_tensors`. An error of the cell's is raised."""
    with warnings.catch_warnings(action="ignore"):
        run = traced(source, before, tensors=True, **options)
    if run.error:
        raise run.error
    return Recording(run.trace)
