"""What the log says about calls, their arguments and their results."""

import struct

import numpy as np
import pytest

from gpudebug.analysis.calls import calls_table, coverage, findings
from gpudebug.analysis.memory.blocks import blocks_table
from gpudebug.store.calls import Bind, Form, Made, Named, Ref, Scalar
from gpudebug.store.calls.digests import quick_digest
from tests.support.traced_calls import traced

BEFORE = """
    import numpy, copy, operator, scipy.special, scipy.stats
    from numpy.linalg import norm as length
    a, m = np.arange(1.0, 4.0), np.eye(2)
"""


@pytest.mark.parametrize(
    ("source", "expected", "written"),
    [
        ("length(a)", "function numpy.linalg.norm", False),
        ("f = numpy.fft.fft; f(a)", "function numpy.fft.fft", False),
        ("scipy.special.gamma(a)", "function scipy.special.gamma", False),
        ("np.float32(2)", "function numpy.float32", False),
        ("np.random.rand()", "function numpy.random.rand", False),
        ("np.ndarray.sum(a)", "function numpy.ndarray.sum", False),
        ("copy.copy(a)", "function copy.copy", False),
        ("sum([a, a])", "function sum", False),
        ("np.add(a, 1, a)", "function numpy.add", True),
        ("np.add(a, 1, out=(a,))", "function numpy.add", True),
        ("np.cumsum(a, 0, None, a)", "function numpy.cumsum", True),
        ("np.copyto(a, 1)", "function numpy.copyto", True),
        ("operator.iadd(a, 1)", "function operator.iadd", True),
        ("np.add.at(a, [0], 1)", "method at", True),
        ("np.add.reduce(a)", "method reduce", False),
        ("scipy.stats.norm.pdf(a)", "method pdf", False),
        ("f = a.sum; f(**{'axis': 0})", "method sum", False),
        ("a.sort()", "method sort", True),
        ("2 ** a", "operator pow", False),
        ("a >= 2", "operator ge", False),
        ("a *= 2", "operator imul", True),
        ("box = [a]; box[0] -= 1", "operator isub", True),
        ("a[..., None]", "getitem getitem", False),
        ("np.r_[1:3]", "getitem getitem", False),
        ("a[1:] = 0", "setitem setitem", True),
        ("a.real", "getattr real", False),
        ("a.real = 0", "setattr real", True),
    ],
)
def test_one_call(source, expected, written):
    run = traced(source, BEFORE)
    (call,) = run.log.calls
    assert f"{call.target.form} {call.target}" == expected
    assert (bool(call.writes), call.skipped, call.raised) == (written, "", None)


def test_describing_an_array_is_no_call():
    assert not traced(
        "len(a), a.shape[0], a.dtype.kind, print(a), isinstance(a, int)", BEFORE
    ).log.calls


def test_iterating_and_unpacking_are_indexing():
    run = traced("x, y = m\nfor i, row in enumerate(m): pass\n[*m]", BEFORE)
    assert [(call.target.form, call.args[1]) for call in run.log.calls] == [
        (Form.GETITEM, i) for i in (0, 1)
    ] * 3
    assert [step.name for step in run.log.steps if type(step) is Bind] == ["x", "y", "row", "row"]


def test_arguments_are_exact():
    nan = struct.unpack("<d", struct.pack("<Q", 0xFFF8000000000123))[0]
    plain = [0.1, -0.0, 2**64, -(2**63), 1e-320j, "é\ud800\0'\n", b"\xff", (), [[None]], {1: ...}]
    others = [nan, np.float16(1), np.dtype(">i2"), range(3), np.sin, slice(1, None, 2.5)]
    run = traced("np.isscalar(values)", namespace={"values": plain + others})
    (logged,) = run.log.calls[0].args
    assert repr(logged[: len(plain)]) == repr(plain)
    assert struct.pack("<d", logged[len(plain)]) == struct.pack("<d", nan)
    assert logged[len(plain) + 1 :] == [
        Scalar("<f2", b"\0<"),
        Made(Named("numpy", "dtype"), (">i2",)),
        Made(Named("builtins", "range"), (0, 3, 1)),
        Named("numpy", "sin"),
        slice(1, None, 2.5),
    ]


def test_a_list_that_holds_itself_is_not_code():
    run = traced("loop = []; loop += [loop, loop]; np.isscalar(loop)")
    assert run.log.calls[0].skipped == "a container that holds itself"


def test_views_share_a_storage_and_scalars_keep_their_values():
    run = traced("b = np.arange(6); v = b[::2].reshape(3, 1); c = b.copy(); s = c.max(); b * s")
    objects = {final.name: run.log.objects[final.object] for final in run.log.finals}
    assert objects["b"].storage == objects["v"].storage != objects["c"].storage
    assert (objects["v"].layout.shape, objects["v"].layout.strides[0]) == ((3, 1), 16)
    assert objects["s"].scalar == np.int64(5).tobytes()
    assert run.log.calls[-1].args == (Ref(objects["b"].id), Ref(objects["s"].id))


@pytest.mark.parametrize("view", ["", "[::-3, 1:].T", "[:0]", "[0, 0, ...]", "[:2, :3]"])
@pytest.mark.parametrize("dtype", ["i1", "f2", ">f4", "c16"])
def test_the_digest_is_the_documented_one(view, dtype):
    run = traced(f"b = (np.arange(770).reshape(70, 11) % 100).astype('{dtype}'){view}")
    assert run.log.objects[run.log.finals[0].object].digest == quick_digest(run.namespace["b"])


def test_a_reused_temporary_counts_as_written():
    run = traced("b = big * 2 + 1", "big = np.ones(100_000)")
    product, total = run.log.calls
    assert total.result == product.result
    assert total.writes == (product.result.id,)


def test_exceptions_belong_to_their_calls():
    run = traced(
        """
        from concurrent.futures import ThreadPoolExecutor
        def bad(): return a + m
        try: a[9]
        except IndexError: pass
        with ThreadPoolExecutor(1) as pool: pool.submit(bad).exception()
        a.sum()
        a @ m
        """,
        BEFORE,
    )
    raised = [call.raised and call.raised.type.name for call in run.log.calls]
    assert raised == ["IndexError", "ValueError", None, "ValueError"]


def test_threads_each_keep_their_own_operands():
    run = traced(
        """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        def work(n):
            x = np.full(2000, n)
            for _ in range(200): x = np.negative(x) * -1 + x[:1] * 0
            return x
        interval = sys.getswitchinterval(); sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(4) as pool: results = list(pool.map(work, range(4)))
        sys.setswitchinterval(interval)
        """
    )
    calls = run.log.calls
    assert [call.id for call in calls] == list(range(4 * 1001))
    for call in calls:
        makers = [run.log.objects[arg.id].made_by for arg in call.args if type(arg) is Ref]
        assert all(calls[maker].thread == call.thread and maker >= 0 for maker in makers)


def test_the_table_and_its_link_to_allocations():
    run = traced("b = np.ones((100, 5), 'f4')\nc = b.sum(axis=1) * 2\nb + c")
    table = calls_table(run.trace)
    assert list(table["op"]) == ["numpy.ones", "sum", "mul", "add"]
    assert list(table["lineno"]) == [1, 2, 2, 3]
    assert table.loc[1, ["source", "shapes", "dtypes"]].tolist() == [
        "c = b.sum(axis=1) * 2",
        "(100, 5) -> (100,)",
        "float32 -> float32",
    ]
    assert 2000 <= table.loc[0, "allocated_bytes"] < 2100
    assert (table["duration_ns"] > 0).all()
    assert table["time_ns"].is_monotonic_increasing
    assert list(table["exception"].isna()) == [True, True, True, False]
    assert table.loc[3, "exception"].startswith("ValueError: operands")
    assert list(blocks_table(run.trace).query("nbytes >= 400")["call_id"]) == [0, 1, 2]
    assert [f.headline for f in coverage(run.trace)] == ["4 calls traced."]


def test_without_tracing_there_are_no_calls():
    trace = traced("np.ones(2)", api=False).trace
    assert calls_table(trace).empty
    assert findings(trace) == []


def test_context_managers_made_by_contextlib():
    run = traced("with np.printoptions(precision=2): pass")
    assert [call.target.name for call in run.log.calls] == ["printoptions", "__enter__", "__exit__"]
    assert not any(call.skipped for call in run.log.calls)


def test_a_result_with_numpy_scalars_for_keys():
    run = traced("v = scipy.ndimage.value_indices(np.eye(2, dtype=int))", "import scipy.ndimage")
    assert list(run.log.calls[-1].result) == [Scalar("<i8", np.int64(n).tobytes()) for n in (0, 1)]
