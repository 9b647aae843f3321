"""Warnings of growth, and above all their absence."""

import collections
import functools
import itertools
import linecache
import textwrap

import numpy as np
import pytest

import gpudebug
from gpudebug.analysis.diagnosis import growth
from gpudebug.store.tables.context import SOURCES
from gpudebug.store.tables.diagnosis import CHECKS
from gpudebug.views.text import finding_text
from tests.support.notes import notes
from tests.support.traced_calls import compile_cell

_names = (f"<ipython-input-{number}>" for number in itertools.count())


def recorded(source, runs=1, **variables):
    source, name = textwrap.dedent(source).strip(), next(_names)
    source = "with record() as rec:\n" + textwrap.indent(source, "    ")
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    code = compile(source, name, "exec")
    new = functools.partial(np.zeros, 1 << 16)  # half a MiB
    namespace = {"np": np, "new": new, "keep": [], "deque": collections.deque}
    namespace |= {"record": gpudebug.record, "__name__": "__main__", **variables}
    for _ in range(runs):
        exec(code, namespace)
    assert not notes(namespace["rec"], "fault")
    return namespace["rec"]


def warnings(rec):
    return "\n".join(map(finding_text, growth.findings(rec._trace)))


GROWING = {
    "append": ("for i in range(10):\n    keep.append(new())", 2, "5.0 MiB in 10 arrays"),
    "temporaries": ("for i in range(8): keep.append(np.sin(new() + 1) * new())", 1, "4.0 MiB in 8"),
    "while": ("while len(keep) < 12:\n    x = new()\n    keep.append(x)", 2, "6.0 MiB in 12"),
    "callee": ("def step():\n    keep.append(new())\nfor i in range(9): step()", 2, "4.5 MiB"),
    "concatenate": ("x = new()\nfor i in range(9):\n    x = np.append(x, x[:65536])", 3, "5.0 MiB"),
    "beside churn": ("for i in range(20):\n    t = new()\n    keep.append(t[::2] + 1)", 3, "5.0"),
    "nested": ("for e in range(3):\n    for b in range(4): keep.append(new())", 2, "6.0 MiB"),
}


@pytest.mark.parametrize("name", GROWING)
def test_growing(name):
    source, lineno, amount = GROWING[name]
    text = warnings(recorded(source))
    assert text.count("Memory grows with every pass of a loop") == 1
    assert f"line {lineno + 1} has added {amount}" in text and "Held by " in text


@pytest.mark.parametrize(
    "setup", ["[np.ones(8).sum() for _ in range(70)]", "map(np.ones, range(70))"]
)
def test_what_a_library_sets_up_on_first_use_hides_no_growth(setup):
    library = {"np": np, "cache": functools.cache}
    source = f"tables = cache(lambda: list({setup}))\ndef wrap(array): return array, tables()"
    exec(compile(source, "/site-packages/lazy.py", "exec"), library)
    rec = recorded("for i in range(20): keep.append(wrap(new()))", wrap=library["wrap"])
    assert "line 2 has added 10.0 MiB in 20 arrays" in warnings(rec)


@pytest.mark.parametrize("target", ["keep", "self.outputs", "spy.outputs"])
def test_a_hook_of_an_earlier_cell_is_named_as_what_collects(target):
    earlier = {"keep": [], "__name__": "__main__"}
    source = f"class Spy:\n    def hook(self, output): {target}.append(output)\nspy = Spy()"
    exec(compile_cell(f"{source}\nspy.outputs = []"), earlier)
    rec = recorded("for i in range(10): spy.hook(new())", spy=earlier["spy"], keep=earlier["keep"])
    assert f"They are collected by `def hook(self, output): {target}.append" in warnings(rec)
    assert "collected by" not in warnings(recorded(GROWING["while"][0]))


def test_a_cell_that_only_mentions_the_holders_name_is_not_stored():
    earlier = {"__name__": "__main__"}
    exec(compile_cell("def unrelated(options): return options.keep, keep"), earlier)
    exec(compile_cell("def unrelated_too(keep): keep.append(1)"), earlier)
    rec = recorded("for i in range(10): keep.append(new())")
    assert "Memory grows" in warnings(rec)
    assert not rec._trace.table(SOURCES)["text"].str.startswith("def unrelated").any()


HEALTHY = {
    "replaced": "for i in range(30): x = new()",
    "updated": "x = new()\nfor i in range(30): x = x * 2 + 1",
    "in place": "x = np.zeros((30, 1 << 16))\nfor i in range(30): x[i] = new()",
    "ping-pong": "a = b = new()\nfor i in range(30): a, b = b, a + b",
    "window": "w = deque(maxlen=10)\nfor i in range(40): w.append(new())",
    "window just full": "w = deque(maxlen=10)\nfor i in range(11): w.append(new())",
    "cache": "c = {}\nfor i in range(40): c[i % 8] = new()",
    "joined": "for i in range(20): keep.append(new())\nx = np.stack(keep); keep = []",
    "emptied": "for e in range(3):\n    out = []\n    for b in range(9): out.append(new())",
    "comprehension": "shards = [new() for _ in range(20)]",
    "comprehension in a loop": "for e in range(8): shards = [new() for _ in range(10)]",
    "constructor": """
        class Model:
            def __init__(self):
                self.layers = []
                for i in range(12): self.layers.append(new())
        model = Model()
    """,
    "few passes": "for split in 'abc': keep.append(np.zeros(1 << 20))",
    "scalars": "for i in range(2000): keep.append(np.zeros(1))",
    "sweep of sizes": "for n in range(1, 12): x = np.zeros(n << 16)",
    "varying sizes": "for n in [3, 9, 1, 7, 8, 2, 9, 4, 10, 5]: x = np.zeros(n << 16)",
    "straight line": "a = new(); b = new(); c = new(); d = new(); e = new(); f = new(); g = new()",
    "items replaced": "d = {k: new() for k in range(9)}\nfor k in d: d[k] = d[k] / 2",
    "items moved": "d = [new() for k in range(9)]\nwhile d: keep.append(d.pop() / 2)",
    "columns replaced": """
        import pandas as pd
        df = pd.DataFrame(np.ones((1 << 16, 9)))
        for c in df: df[c] = df[c] * 2
    """,
    "slight": "x = np.zeros(1 << 25)\nfor i in range(20): keep.append(x[:8192] + 1)",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_gets_no_warning_and_no_search(name):
    rec = recorded(HEALTHY[name])
    assert warnings(rec) == "" and rec._trace.table(CHECKS).empty


@pytest.mark.parametrize(
    "source",
    [
        "x = np.zeros(1 << 18)",
        "x = [np.zeros(1 << 18), np.zeros(1 << 19)]",
        "keep = []\nkeep.append(np.zeros(1 << 18))",
        "if not keep: keep.append(np.zeros(1 << 18))\nx = keep[0] + 1",
        "previous = globals().get('x')\nx = np.zeros(1 << 18)",
    ],
)
def test_healthy_reruns(source):
    assert warnings(recorded(source, runs=3)) == ""


def test_reruns_that_append():
    text = warnings(recorded("keep.append(np.zeros(1 << 18, 'i8'))", runs=3))
    assert "4.0 MiB that runs 1 and 2 made is still held by keep[*]." in text


def test_a_result_that_was_deleted_between_runs_is_not_missed(notebook):
    for between in ("del x", "del x; other = host(4)", "x = None"):
        assert "Next:" not in notebook.trace("x = host(4)", cell_id="deleted")
        notebook.ok(between)


def test_an_edited_cell_is_the_same_cell_and_magics_do_not_hide_its_loops(notebook):
    notebook.ok("runs = []")
    notebook.trace("runs.append(host(4))", cell_id="edited")
    source = "runs.append(host(4))\nfor i in range(8):\n    %pwd\n    runs += [host(1)]"
    text = notebook.trace(source, cell_id="edited")
    assert "This is the second run of this cell" in text and "line 5 has added 8.0 MiB" in text
