"""What the generated code says."""

import tracemalloc

import numpy as np
import pytest

from gpudebug.replay.table import calls_table


def test_code_has_the_users_names_and_lines(replay):
    done = replay(
        """
        x = np.linspace(0, 1, 6).reshape(2, 3)
        y = scale(x) + offset
        q, r = np.linalg.qr(y)
        y[0, ::2] *= -1.5
        del x
        """,
        before="""
        offset = np.float32([1, 2, 3])
        def scale(values):
            peak = values.max()
            return values / peak
        """,
    )
    assert done.statements == [
        "array_0 = np.linspace(0, 1, 6)",
        "x = array_0.reshape(2, 3)",
        "del array_0",
        "peak = x.max()",
        "array_1 = x / peak",
        'offset = load_array(0, (3,), "float32")',
        "y = array_1 + offset",
        "del array_1",
        "q, r = np.linalg.qr(y)",
        "array_2 = y[0, ::2]",
        "array_2 *= -1.5",
        "y[0, ::2] = array_2",
        "del array_2, x",
    ]
    assert "# line 3: q, r = np.linalg.qr(y)\n" in done.code
    assert ", in scale: peak = values.max()\n" in done.code
    assert done.written.snapshots == 0
    assert calls_table(done.run.trace)["code"].tolist()[:2] == done.statements[:2]


def test_a_rebound_name_is_reused_unless_its_old_value_lives_on(replay):
    done = replay("""
        x = np.ones(2)
        x = x + 1
        kept = []
        for i in range(3):
            row = x * i
            kept.append(row)
        """)
    assert done.statements[:2] == ["x = np.ones(2)", "x = x + 1"]
    assert done.statements[-1] == "kept = [row_1, row_2, row]"
    assert [row.tolist() for row in done.variables()["kept"]] == [[0, 0], [2, 2], [4, 4]]


def test_every_array_ends_under_its_own_name(replay):
    done = replay(
        """
        a, b = b + 1, a
        alias = a
        changed[0] = 7
        max, load_array, array_0, scipy = a * 2, a * 3, -a + 1, erf(a)
        compare = abs(-max)
        np = np.sqrt(max)
        """,
        before="from scipy.special import erf\na, b, changed = np.eye(3)",
    )
    found = done.variables()
    for name in ["a", "b", "alias", "changed", "max", "load_array", "array_0", "scipy", "np"]:
        np.testing.assert_array_equal(found[name], done.run.namespace[name], strict=True)
    assert found["alias"] is found["a"]


def test_inputs_are_saved_once_with_their_strides_and_sharing(replay):
    done = replay(
        """
        corner += 1
        total = whole.sum() + backwards[0] + repeated + columns.sum() + frozen.sum()
        backwards[-1] = 5
        again = whole * 1
        """,
        before="""
        whole = np.arange(10_000.0).reshape(100, 100)
        corner, backwards = whole[50:60, 50:70:2].T, whole[::-1, 0]
        repeated = np.broadcast_to(np.arange(3), (4, 3))
        columns = np.asfortranarray(np.ones((2, 3), ">i2"))
        frozen = np.ones(3)
        frozen.flags.writeable = False
        """,
    )
    found, original = done.variables(), done.run.namespace
    for name in ["whole", "corner", "backwards", "repeated", "columns", "frozen"]:
        assert found[name].strides == original[name].strides
        assert found[name].flags.writeable == original[name].flags.writeable
    assert np.shares_memory(found["whole"], found["corner"])
    assert done.written.data_path.stat().st_size < 1.5 * original["whole"].nbytes


@pytest.mark.parametrize(
    "array",
    [
        "(np.arange(6.0) + 1j).reshape(2, 3).real",
        "np.arange(8.0)[::2]",
        "np.arange(64.0)[:60]",
        "np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2)",
        "np.array([(1, 2.5), (3, 4.5)], 'i2,f8')",
        "np.array([(1, 2.5), (3, 4.5)], 'i2,f8')['f1']",
        "np.frombuffer(bytes(range(33)), 'u4', offset=1)",
        "np.array(['a', 'bé'])",
        "np.array(['2020-01-01'], 'M8[D]')",
        "np.arange(3.0)[1, ...]",
        "np.zeros((0, 3))",
        "np.ma.array([1.0, 2.0], mask=[0, 1])",
    ],
)
def test_inputs_of_every_layout(replay, array):
    done = replay("copy = given.copy()", f"given = {array}")
    loaded, given = done.variables()["given"], done.run.namespace["given"]
    assert (type(loaded), loaded.dtype) == (type(given), given.dtype)
    assert loaded.tobytes() == given.tobytes()
    assert loaded.strides == given.strides or not given.size


def test_it_needs_no_more_memory_than_the_original(replay):
    source = """
        x = np.ones(1 << 18)
        for _ in range(5):
            y = -(2 * np.sin(x) + 1) * 3
            x = abs(y[::-1] + y)
            del y
        """
    done = replay(source)

    def peak(code):
        compiled = compile(code, "", "exec")
        tracemalloc.start()
        exec(compiled, {"np": np})
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size >> 20

    assert peak("\n".join(done.statements)) == peak("if 1:" + source) == 6


@pytest.mark.parametrize(
    ("before", "source"),
    [
        ("", "x = np.random.default_rng().normal(size=3)"),
        ("", "x = np.random.Generator(np.random.SFC64()).random(3)"),
        ("np.random.rand(7)", "np.random.seed()\nx = np.random.rand(3)"),
        ("np.random.rand(2)", "x = np.random.randn(3)"),
        ("rng = np.random.default_rng()\nrng.random()", "x = rng.random(2) + rng.random(2)"),
    ],
)
def test_random_numbers_reproduce(replay, before, source):
    assert replay(source, before).written.snapshots == 0


def test_operators_keep_their_meaning(replay):
    replay("""
        a = np.arange(1, 5)
        powers, inverted, found = (-2) ** a, ~a << 1, np.array(3 in a)
        total = 0
        total += a
        top = a.max()
        alias = top
        top += 1
        whole, rest = divmod(a, 3)
        mask = (a > 1) & (a != 3) | (a <= 1)
        a.shape = (2, 2)
        a @= a
        """)


def test_blocks_and_caught_errors(replay):
    done = replay("""
        a = np.zeros(2)
        with np.errstate(all="raise"):
            try:
                b = 1 / a
            except FloatingPointError:
                b = a + 1
        c = b * 2
        """)
    assert done.statements[2:6] == [
        "with errstate_0:",
        '    with caught("FloatingPointError"):',
        "        1 / a",
        "    b = a + 1",
    ]


@np.errstate()  # restores what the blocks leave behind
def test_blocks_left_out_of_order_stay_calls(replay):
    done = replay("""
        def steps():
            with np.errstate(over="ignore"):
                yield
        running = steps()
        with np.errstate(all="ignore"):
            next(running)
            a = np.log(np.zeros(1))
        next(running, None)
        """)
    assert "errstate_0.__exit__(None, None, None)" in done.code


def test_long_lists_go_to_the_data_file(replay):
    done = replay("x = np.array([[i / 7, float('nan')] for i in range(5000)])")
    assert done.statements[0].startswith("x = np.array(load_object(0, ")


def test_snapshots_are_labelled_and_files_are_left_alone(replay, tmp_path):
    done = replay(
        """
        a = np.apply_along_axis(lambda row: 1.5, 0, np.ones((2, 2)))
        np.save("out.npy", a)
        b = np.load("out.npy") + 1
        os.remove("out.npy")
        """,
        before="import os",
        expect="same in part",
    )
    assert done.verdict.unchecked == ("a",)
    assert done.code.count("  # snapshot: ") == done.written.snapshots == 2
    assert "2 values are snapshots" in done.written.summary
    assert "# not run: numpy.save (" in done.code
    assert not (tmp_path / "out.npy").exists()


def test_a_write_by_untraced_code_is_a_snapshot(replay):
    done = replay(
        "a = np.zeros(4)\nstruct.pack_into('d', a, 8, 2.5)\nb = a * 2",
        before="import struct",
        expect="same in part",
    )
    assert done.variables()["b"].tolist() == [0, 5, 0, 0]
    assert done.written.snapshots == 1


def test_a_cap_is_stated(replay):
    source = "x = np.ones(2)\nfor _ in range(50):\n    x = x + 1"
    done = replay(source, capture={"max_calls": 10}, expect="same in part")
    assert done.written.calls == 10
    assert "Tracing stopped early" in done.written.summary
    assert "# Tracing stopped early" in done.text
