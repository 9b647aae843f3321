"""Debuggers and profilers see traced code as they see untraced code."""

import io
import pdb
import re
import sys
import textwrap

import numpy as np
import pytest

from tests.capture.calls.test_unchanged import PROGRAMS, as_function
from tests.support.traced_calls import compile_cell, execute, traced

STEPPED = {
    "returns": """
        def early(a, n):
            "Doc."
            global out
            if n == 0:
                return a + 1
            elif n == 1:
                a = a * 2
            for row in a:
                if n == 2:
                    break
            else:
                while n > 3:
                    n -= 1
        def failing(a):
            b = a + 1
            return b[9]
        def stream(a):
            total = (
                a.sum()
            )
            yield total
            yield
        out = [early(np.ones(2), n) for n in range(5)], list(stream(np.ones(2)))
        try:
            failing(np.ones(2))
        except IndexError:
            pass
    """,
    "long statements": """
        a, n = np.ones(4), 2
        b = np.add(
            a,
            n,
            dtype=float,
        )
        c = (
            a * n
            + b[
                n
            ]
        )
        d = (
            a.reshape(n, n)
            .T
            .sum(axis=0)
        )
        (
            p,
            q,
        ) = d
        n += (
            n * n
        )
        a[0] += max(
            n + 1,
            n,
        )
        out = [
            x + n
            for x in a
            if x - 1
        ]
    """,
    "handlers": """
        import functools
        def wrapped(f):
            return f
        @wrapped
        def guarded(a, n):
            try:
                if n:
                    a + np.ones(3)
            except (
                KeyError,
                ValueError,
            ):
                n = 5
            finally:
                n += 1
            with np.errstate(all="ignore"):
                if n > 1:
                    return a / 0
            try:
                try:
                    a[9]
                finally:
                    n = 0
            except:
                pass
            with (
                np.errstate(all="ignore") as one,
                np.errstate(all="ignore"),
            ):
                a / 0
        out = guarded(np.ones(2), 0), guarded(np.ones(2), 1), np.random.default_rng()
    """,
}


def events(source, is_traced):
    """Those of the cell's code, and of any code of ours."""
    seen = []

    def tracer(frame, event, argument):
        code = frame.f_code
        if code.co_filename.startswith("<ipython") or "/gpudebug/" in code.co_filename:
            seen.append((code.co_name, event, frame.f_lineno))
            return tracer
        return None

    def run(code):
        namespace = {"__name__": "__main__", "np": np}
        sys.settrace(tracer)
        try:
            exec(code, namespace)
        finally:
            sys.settrace(None)

    code = compile_cell(source, tapped=is_traced)
    if is_traced:
        assert traced("run(code)", namespace={"run": run, "code": code}, tensors=True).error is None
    else:
        run(code)
    return seen


SOURCES = STEPPED | PROGRAMS
del SOURCES["resize"]  # which a debugger's copy of the variables forbids
if sys.version_info[:3] == (3, 13, 0):  # it closes an untraced generator without any event
    del SOURCES["generators"]


@pytest.mark.parametrize("wrap", [str, as_function])
@pytest.mark.parametrize("name", SOURCES)
def test_line_events(name, wrap):
    source = wrap(SOURCES[name])
    assert events(source, is_traced=True) == events(source, is_traced=False)


LAST_STATEMENTS = [
    "a // 1",
    "b = a // 1",
    "a //= 1",
    "np.add(\n  a, a // 1\n)",
    "try:\n  b = a // z\nexcept Exception:\n  b = 0",
    "try:\n  a // z\nexcept Exception as error:\n  a + z",
    "try:\n  a // z\nexcept KeyError:\n  pass\nexcept:\n  a += z\nelse:\n  b = 1",
    "try:\n  a // z\nexcept Exception:\n  b = 0\nfinally:\n  b = a + z",
    "try:\n  b = 0\nfinally:\n  a + z",
]
LAST_BLOCKS = [
    "if a:",
    "if not a:\n  pass\nelse:",
    "match a:\n  case 1:",
    "try:\n  1 / 0\nexcept Exception:",
    "with np.errstate():",
    "for i in (1, 2):",
    "for i in (1, 2):\n  if z: break\nelse:",
]


@pytest.mark.parametrize("block", LAST_BLOCKS)
def test_a_function_without_a_return_ends_on_the_same_line(block):
    bodies = [f"{block}\n{textwrap.indent(last, '    ')}" for last in LAST_STATEMENTS]
    source = "".join(
        f"def f(a, z):\n{textwrap.indent(body, '  ')}\nf(1, 1)\nf(1, 0)\n"
        for body in LAST_STATEMENTS + bodies
    )
    assert events(source, is_traced=True) == events(source, is_traced=False)


def test_stepping_in_pdb():
    source = """
    def f(a):
        b = a + 1
        return b
    debugger.set_trace()
    f(np.ones(2))
    done = True
    """

    def transcript(run):
        output, commands = io.StringIO(), "until 5\n" if sys.version_info >= (3, 13) else ""
        keys = io.StringIO(f"{commands}tbreak f\nc\ns\np b * 2\nn\nn\nc\n")
        debugger = pdb.Pdb(stdin=keys, stdout=output, nosigint=True, readrc=False)
        run({"debugger": debugger, "np": np})
        return re.sub(r"input-\d+|[Bb]reakpoint.*|\*\*\*.*", "", output.getvalue())

    expected = transcript(lambda namespace: execute(compile_cell(source), namespace))
    assert "array([4., 4.])" in expected
    assert "--Return--" in expected
    assert transcript(lambda namespace: traced(source, namespace=namespace)) == expected
