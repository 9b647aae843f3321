"""Traced code must behave as untraced code does."""

import builtins
import gc
import traceback
import warnings
import weakref

import numpy as np
import pytest

from gpudebug.analysis.memory.blocks import events_table
from gpudebug.store.calls import Release
from tests.support.traced_calls import compile_cell, execute, traced

# Each sets `out`. They are run at the top level and as the body of a function.
PROGRAMS = {
    "evaluation order": """
        out = []
        def note(value):
            out.append(value if isinstance(value, int) else "array")
            return value
        note(np.ones(3))[note(0)] += note(1) + note(2) * note(3)
        np.add(note(4), note(5), out=note(np.zeros(())))
        note(6) < note(5) < note(7)
    """,
    "rebinding among operands": """
        a = np.arange(3)
        out = a + (a := a * 10) + a, np.add(a, (a := a + 1))
    """,
    "order of errors": """
        import contextlib
        z, out = 0, []
        def unset(z, a):
            if z: late = 1
            gone = 1; del gone
            def inner(): return z // z + late
            yield inner
            yield lambda: z // z + gone
            yield lambda: [z // z + w for _ in a for w in [z // z + w]]
            try: z // z + late
            except Exception as error: out.append(repr(error))
        class Holder:
            own = 1
            def method(): return z // z + own
        for bad in (
            *unset(0, np.ones(1)), Holder.method, lambda: z // z + missing,
            lambda: max(z // z, missing), lambda: missing + z // z, lambda: z + z * missing,
        ):
            try: bad()
            except Exception as error: out.append(repr(error))
        gone = 1; del gone
        try: z += z // z + gone
        except Exception as error: out.append(repr(error))
    """,
    "classes that only claim to be NumPy's scalars": """
        class Text(str, np.generic): pass
        class Data(bytes, np.generic): pass
        out = [b"a" + Data(b"bc"), type(Text("abc") * 2)]
        try: b"a" + Text("abc")
        except TypeError: out.append("refused")
    """,
    "when iteration begins": """
        import collections
        out = []
        def later(): out.append("later"); return [1]
        namespace = {"out": out, "__name__": "collections"}
        exec("def start(self): out.append('iter'); return iter([1])", namespace)
        Loader = type("Loader", (), {"__iter__": namespace["start"], "__module__": "collections"})
        for pair in zip(Loader(), later()): out.append(pair)
        for pair in enumerate(np.ones(2), np.array(5)): out.append(pair)
    """,
    "class namespaces": """
        out = []
        class Symbols(dict):
            def __missing__(self, name):
                out.append(name)
                return np.arange(2) + len(out)
        class Meta(type):
            def __prepare__(*args): return Symbols(__name__="m", zip=zip)
        class Table(metaclass=Meta):
            "Doc."
            total = left + right * left
            total += more
            p, q = pair
            fresh += 1
            for r, s in zip(rows, total): pass
            try: first = rows.sum(rows.ndim - 1)
            finally: pass
            def method(self, x=default + 1): return x
        out.append((Table.total, Table.__doc__, Table().method(), sorted(vars(Table))))
    """,
    "types": """
        a = np.arange(4.0)
        out = [type(x) for x in (a, a[0], a[1:], a.sum, a.T, iter(a), a.flags, a > 1, *a)]
    """,
    "classes": """
        import dataclasses, enum
        class Color(enum.Enum):
            RED = 1 + 1
        class Base:
            "Doc."
            def __init__(self): self.__hidden = np.ones(2)
            def grow(self):
                "More."
                self.__hidden += 1
                return self.__hidden
        class Child(Base):
            def grow(self): return super().grow() * 2
        @dataclasses.dataclass
        class Point:
            x: int = 2 * 3
        out = Child().grow(), Base.__doc__, Base.grow.__doc__, Color.RED.value, Point().x
    """,
    "generators": """
        def running(a):
            total = a * 0
            while True:
                total = total + (yield total.sum())
        one, two = running(np.ones(2)), running(np.ones(3))
        out = [next(one), next(two), one.send(np.ones(2)), two.send(2), one.send(5)]
    """,
    "coroutines": """
        import asyncio
        async def later(value):
            await asyncio.sleep(0)
            return value
        async def add(n):
            return np.full(2, n) * 2 + await later(np.ones(2))
        async def both():
            return await asyncio.gather(add(1), add(2))
        out = asyncio.run(both())
    """,
    "statements": """
        a, (b, *c) = d = np.arange(6).reshape(2, 3)
        match {"k": a}:
            case {"k": found} if found.any(): e: int = found[-1]
        for i, (row, x) in enumerate(zip(d, a)):
            if i: break
        else: i = None
        box = {"a": a}; box["a"] = box["a"] + 1; box["a"] //= 2
        text = "a"; text += "b"; items = [0]; items += a
        out = a, b, c, e, i, row, x, box, text, items, f"{a[0] + 1:>{2 + 1}}", 2 in a, not a[0]
    """,
    "caught errors": """
        import contextlib
        a, out = np.ones(2), []
        for bad in (lambda: a + np.ones(3), lambda: a[5], lambda: np.add(*1), lambda: a.no):
            try: bad()
            except Exception as error: out.append(str(error))
        with contextlib.suppress(ValueError):
            if a: pass
        try: x, y, z = a
        except ValueError as error: out.append(str(error))
        try: x, y = np.array(1)
        except TypeError as error: out.append(str(error))
        out.append(a * 2)
    """,
    "resize": """
        def grow(a, n):
            b = a + 1
            b.resize(6)
            b.resize((n, abs(n)))
            b.resize(len(b) + 1, n * 2, n)
            alias = b
            try: b.resize(1)
            except ValueError: return alias
        class Picture:
            resize = property(lambda self: reads.append(1) or abs)
        reads, picture = [], Picture()
        out = grow(np.arange(4), 3).tolist(), picture.resize(-2), reads
    """,
    "many arguments": f"out = np.broadcast_shapes({'(1 + 1,), ' * 70})",
    "frames": """
        import sys
        a = np.ones(1)
        out = eval("a + 1"), "a" in locals(), sys._getframe().f_lineno, "@" in str(dir())
    """,
}


def as_function(source):
    body = "".join(f"    {line}\n" for line in source.splitlines())
    if not source.startswith("\n"):
        return f"def cell():\n{body}    return out\nout = cell()"
    return f"        def cell():{body}            return out\n        out = cell()"


def untraced(source):
    namespace = {"__name__": "__main__", "np": np}
    return namespace, execute(compile_cell(source), namespace)


@pytest.mark.parametrize("wrap", [str, as_function])
@pytest.mark.parametrize("name", PROGRAMS)
def test_results(name, wrap):
    source = wrap(PROGRAMS[name])
    expected, error = untraced(source)
    run = traced(source)
    assert (error, run.error) == (None, None)
    assert repr(run.namespace["out"]) == repr(expected["out"])
    assert run.namespace.keys() == expected.keys()
    assert run.log.calls
    assert all(call.finished for call in run.log.calls)
    assert "Calls inside" not in str(run.notes)


@pytest.mark.parametrize(
    "source",
    [
        "a = np.ones(2)\nb = 1 + (a +\n  np.ones(3))",
        "def f(a):\n    a + 1\n    a[7]\n    return a\nf(np.ones(2))",
        "(np.ones(4)\n  .cumsum()\n  .reshape(3))",
        "np.linalg.inv(np.zeros((2, 2)))",
        "np.linalg.inv(*[np.zeros((2, 2))])",
        "a = np.ones(2, int)\na[:] += 0.5",
        "a = np.ones(2, int)\na += 0.5",
        "a = np.ones(2)\nb = a * missing",
        "if np.ones(2):\n    pass",
        "for x in np.array(1):\n    pass",
        "with np.errstate(all='raise'):\n    np.ones(1) / 0",
        "np.apply_along_axis(lambda v: v[9], 0, np.ones(2))",
    ],
)
def test_tracebacks(source):
    def described(error):
        frames = traceback.extract_tb(error.__traceback__)
        places = [(f.name, f.lineno, f.end_lineno, f.colno, f.end_colno) for f in frames]
        if source.startswith(("if", "for")):  # 3.11 underlines the whole block, we its header
            places = [place[:2] for place in places]
        stopped_at = [frame.f_lineno for frame, _ in traceback.walk_tb(error.__traceback__)]
        return repr(error), error.__context__, places, stopped_at[1:]

    assert described(traced(source).error) == described(untraced(source)[1])


def test_warnings_name_the_users_line():
    with warnings.catch_warnings(record=True, action="always") as caught:
        traced("a = np.zeros(1)\na / a\nnp.mean(a[:0])\nnp.log(a)")
    ours = [warning.lineno for warning in caught if warning.filename.startswith("<ipython")]
    assert ours[0] == 2
    assert ours[-1] == 4


@pytest.mark.parametrize("tensors", [False, True])
def test_warnings_that_depend_on_who_looks_at_an_object(tensors):
    source = """
        import pandas as pd
        old, new = np.broadcast_arrays(np.ones(2), np.ones((3, 1), np.longdouble))
        df = pd.DataFrame({"a": np.array([1, np.nan]), "b": 1})
        df["a"][0] = 1
        df[df.b > 0]["a"] = 1
        df["a"].fillna(0, inplace=True)
        df["a"] = 2
    """

    def warned(run):
        with warnings.catch_warnings(record=True, action="always") as caught:
            run(source)
        return [(warning.category, warning.lineno) for warning in caught]

    expected = warned(untraced)
    assert expected
    assert warned(lambda source: traced(source, tensors=tensors)) == expected


def test_a_dtype_with_no_scalar_type_and_no_public_name():
    kind = pytest.importorskip("numpy._core._multiarray_umath")._get_sfloat_dtype()
    source = "np.ones(2).view(kind(2.0)).copy(); np.zeros(3)"
    run = traced(source, namespace={"kind": kind}, tensors=True)
    assert run.error is None
    assert run.log.calls[-1].args == (3,)


def test_allocations_and_frees():
    source = """
        from scipy import special
        def shrink(x):
            x = x[:10].copy()
            return np.ones(90_000)
        a = np.ones(100_000)
        b = abs(-(a * 2 + 1) / 3)
        b[::2] += a[::2] ** 2
        c = shrink(a + b)
        d = special.softmax((a + 1).astype(np.float32))
        for row in (a + 1).reshape(2, -1): total = row.sum()
        del a, row
        e = np.concatenate([b * 2, old], out=None)
    """

    def events(**options):
        gc.collect()  # or an earlier test's arrays may be freed in one of the runs
        run = traced(source, before="old = np.ones(50_000)", **options)
        run.namespace.clear()  # or the collector might free its arrays in the next run
        table = events_table(run.trace)
        return list(table.query("nbytes > 1000")[["action", "nbytes", "lineno"]].itertuples(False))

    events(api=False)  # imports
    assert events() == events(api=False) == events(tensors=True) == events(keep_every=10**6)


def test_objects_die_when_they_would_have():
    run = traced(
        """
        import gc, weakref
        gc.disable()
        a = np.ones(3); watcher = weakref.ref(a)
        flat, rng = a.flat, np.random.default_rng(0)
        rng.shuffle(a); flat[0]; a.sum()
        del a
        before = watcher() is None
        del flat, rng
        after = watcher() is None
        gc.enable()
        """
    )
    assert (run.namespace["before"], run.namespace["after"]) == (False, True)
    assert {step.object for step in run.log.steps if type(step) is Release} == set(run.log.objects)


def test_nothing_is_held_afterwards():
    run = traced(
        "b = f(a); r = [weakref.ref(x) for x in (a, b, f)]",
        before="import weakref\na = np.ones(3)\ndef f(x): return x + 1",
    )
    watchers = run.namespace["r"]
    run.namespace.clear()
    gc.collect()
    assert [watcher() for watcher in watchers] == [None] * 3


def test_a_generator_that_outlives_the_recording_still_runs():
    run = traced(
        "def count(a):\n    while True: yield (a := a + 1)\ng = count(np.zeros(1)); next(g)"
    )
    assert next(run.namespace["g"]) == 2
    assert all(name.isidentifier() or name.startswith("@") for name in vars(builtins))


def test_code_too_deeply_nested_for_taps_runs_untraced():
    blocks = "".join(f"{' ' * (1 + depth)}with np.errstate():\n" for depth in range(15))
    run = traced(f"def deep():\n{blocks}{' ' * 20}return np.ones(2)\nout = deep() + 1")
    assert list(run.namespace["out"]) == [2, 2]
    assert "Calls inside deep were not traced" in run.notes[-1]


@pytest.mark.parametrize("options", [{}, {"tensors": True}, {"check": True}], ids=str)
@pytest.mark.parametrize(
    "call",
    [
        "a + np.ones(2)",
        "np.apply_along_axis(lambda row: row + np.ones(2), 0, a)",
        "json.dumps(a)",
        "def work(): a + [1, 2]\nwith ThreadPoolExecutor() as pool: pool.submit(work).result()",
        "def work(): json.dumps(a)\nwith ThreadPoolExecutor() as pool: pool.submit(work).result()",
    ],
)
def test_a_call_that_raises_keeps_no_operand_alive(cp, options, call):
    before = "import json; from concurrent.futures import ThreadPoolExecutor; a = np.ones(3)"
    run = traced(call, before, **options)
    assert isinstance(run.error, ValueError | TypeError)
    operand = weakref.ref(run.namespace.pop("a"))
    del run
    gc.collect()
    assert operand() is None
