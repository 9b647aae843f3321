"""`%%gpudebug` under stress: all the tools at once must leave the cell and each other alone."""

import random
import time

import pytest

WORK = """
def step(x, shift):
    y = xp.roll(x, shift, axis=0) * 0.5 + x
    y[::2] -= y.mean()
    return (y * y).sum(axis=1, keepdims=True) + y
"""
CELL = """
x, kept = xp.ones((300, 300)), []
for shift in range(5):
    x = step(x, shift) / 1e3
    kept.append(x[:2])
del kept[1:3]
"""
ALLOCATIONS = "[list(map(str, row)) for row in rec.events[rec.events.allocator == {!r}][{}].values]"


@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_allocations_are_those_that_trace_alloc_sees(cupy_kernel, library):
    cupy_kernel.ok(f"import {library} as xp\n{WORK}{CELL}")
    seen = []
    for magic in ("%%trace_alloc", "%%gpudebug", "%%trace_tensors\n%%vitals\n%%trace_api"):
        cupy_kernel.ok("del x, kept")
        cupy_kernel.ok(f"{magic} -q -o rec{CELL}")
        seen.append(cupy_kernel.eval(ALLOCATIONS.format(library, ["action", "nbytes", "block_id"])))
    assert len(seen[0]) > 40 and seen[0] == seen[1] == seen[2]


def test_sixteen_threads_and_a_fork(kernel):
    kernel.ok(f"xp = np\nimport multiprocessing, concurrent.futures as futures\n{WORK}")
    body = (
        "start = np.ones((40, 40))\n"
        "with futures.ThreadPoolExecutor(16) as threads:\n"
        "    sums = list(threads.map(lambda shift: float(step(start, shift).sum()), range(160)))\n"
        "with multiprocessing.get_context('fork').Pool(2) as children:\n"
        "    sums += [float(y.sum()) for y in children.starmap(step, [(start, 1), (start, 2)])]\n"
        "sums"
    )
    assert kernel.ok(f"%%gpudebug -q -o rec\n{body}").result == kernel.ok(body).result
    assert kernel.eval("int((rec.calls.op == 'numpy.roll').sum())") == 160
    assert "fault" not in kernel.eval("rec.report()")


def test_interrupts_at_random_moments(kernel):
    kernel.ok(f"xp = np\n{WORK}\noriginal = step.__code__")
    choices = random.Random(0)
    for _ in range(6):
        running = kernel.send(
            "%%gpudebug -q -o rec\nprint('go', flush=True)\n"
            "while True:\n    step(np.ones((9, 9)), 1)"
        )
        kernel.collect(running, until="go")
        time.sleep(choices.uniform(0, 0.2))
        kernel.interrupt()
        assert kernel.collect(running).error.startswith("KeyboardInterrupt")
        state = (
            "step.__code__ is original, gpudebug.capture.session.active, 'fault' in rec.report()"
        )
        assert kernel.eval(f"({state})") == (True, [], False)
