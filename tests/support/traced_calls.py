"""Runs source text as a traced cell, without IPython."""

import ast
import collections
import contextlib
import gc
import itertools
import linecache
import textwrap
import warnings
from dataclasses import dataclass
from types import FunctionType
from unittest import mock

import numpy as np

from gpudebug.capture.calls import _taps, rewrite
from gpudebug.capture.options import Options
from gpudebug.capture.session import Session
from gpudebug.collector import paused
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


def _young_functions_by_file(is_wanted):
    found = collections.defaultdict(list)
    for each in gc.get_objects(0):
        if type(each) is FunctionType and is_wanted(each.__code__.co_filename):
            found[each.__code__.co_filename].append(each)
    return found


@contextlib.contextmanager
def _older_objects_hidden():
    """Or the tracer would search pytest's million objects, and take our helpers for the user's."""
    with paused(), mock.patch.object(_taps, "functions_by_file", _young_functions_by_file):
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
