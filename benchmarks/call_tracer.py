"""What tracing calls costs, against the same cell untraced. Allocation capture is on, as in use."""

import ast
import linecache
import os
import tempfile
import time

import numpy as np

from benchmarks.harness import print_row
from gpudebug.analysis.calls import calls_table
from gpudebug.capture.calls import rewrite
from gpudebug.capture.options import Options
from gpudebug.capture.session import Session
from gpudebug.store.calls import read_calls
from tests.support import cuda_on_host

ROUNDS = 7
LOOP = "for _ in range({}):\n    {}"
PYTHON = {
    "arithmetic": "t = 0\nfor i in range(300_000):\n    t += i * i % 7",
    "recursion": "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\nfib(26)",
    "containers": """
def count(words):
    counts, lengths = {}, []
    for word in words:
        counts[word] = counts.get(word, 0) + 1
        if len(word) > 2 and word[0] != "1":
            lengths.append(len(word))
    return counts
count([str(i % 1000) for i in range(100_000)])
""",
    "objects": """
class Point:
    def __init__(self, x, y):
        self.x, self.y = x, y
    def step(self, other):
        self.x += other.x * 0.5
        self.y = self.y - other.y
def run(p, q):
    for _ in range(200_000):
        p.step(q)
run(Point(0.0, 0.0), Point(1.0, 2.0))
""",
}


def run(source, traced, a=None):
    """The CPU time of the cell alone, and its trace."""
    filename = f"<ipython-input-{hash(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    tree = ast.parse(source)
    code = compile(rewrite(tree) if traced else tree, filename, "exec")
    namespace = {"__name__": "__main__", "np": np, "a": a}
    session = Session(Options(api=True))
    if traced:
        session.start(namespace, filename)
    start = time.thread_time()
    exec(code, namespace)
    seconds = time.thread_time() - start
    session.stop()
    return seconds, session


def compare(what, source, goal, a=None):
    times = [[run(source, traced, a)[0] for traced in (True, False)] for _ in range(ROUNDS)]
    ours, bare = np.min(times, axis=0) * 1e3
    print_row(what, ours, "untraced", bare, "ms", at_most=goal)


def seconds_per_call(count):
    tracing, session = run(LOOP.format(count, "b = a + a"), True, np.ones(8))
    trace, start = session.snapshot(), time.thread_time()
    assert len(read_calls(trace).calls) == count
    read = time.thread_time()
    calls_table(trace)
    return np.array([tracing, read - start, time.thread_time() - read]) / count


def main():
    compare("tiny a + a", LOOP.format(100_000, "b = a + a"), 6, np.ones(8))
    compare("tiny np.add(a, a)", LOOP.format(100_000, "b = np.add(a, a)"), None, np.ones(8))
    compare("tiny a[1:].sum()", LOOP.format(30_000, "b = a[1:].sum()"), None, np.ones(8))
    for megabytes in (1, 8):
        loop = LOOP.format(1600 // megabytes, "b = a + a")
        compare(f"a + a of {megabytes} MB", loop, 1.25, np.ones(megabytes * 125_000))
    if cuda_on_host.on_real_device():
        import cupy

        compare("tiny a + a on the GPU", LOOP.format(20_000, "b = a + a"), 6, cupy.ones(8))
    for name, source in PYTHON.items():
        compare(f"no arrays: {name}", source, 5)
    few, many = (seconds_per_call(count) * 1e6 for count in (100_000, 1_000_000))
    for stage, large, small in zip(("trace", "read", "tabulate"), many, few, strict=True):
        print_row(f"{stage} a million calls", large, "100,000", small, "us a call", at_most=1.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GPUDEBUG_CACHE_DIR"] = folder
        main()
