import numpy as np
import pytest

from gpudebug.errors import UsageError
from tests.support.random_programs import NAMES, random_program

NOISE = "noise = np.zeros(3)\nfor i in range(200):\n    noise = noise + np.cos(noise)\n"


def test_a_failure_is_cut_to_what_it_needs(replay):
    source = f"m = np.ones((2, 2))\n{NOISE}m *= 2\nnp.linalg.inv(m)"
    done = replay(source, reduce=True, verify=False, expect="same failure")
    assert done.statements == ["m = np.ones((2, 2))", "m *= 2", "np.linalg.inv(m)"]
    assert "3 calls of 404" in done.written.summary


def test_writes_through_views_are_kept_and_later_ones_are_not(replay):
    done = replay(
        """
        a = np.zeros((2, 2))
        row, other = a[0], a + 5
        row += 1
        a.T.flat[1] = 3
        b = a * 2
        row += other[0]
        """,
        reduce="b",
    )
    assert done.variables()["b"].tolist() == [[2, 2], [6, 0]]
    assert "other" not in "".join(done.statements)


def test_a_buffer_that_is_filled_anew_forgets_its_past(replay):
    source = """
        buffer = np.empty(3)
        for i in range(50):
            np.multiply(np.arange(3), i, out=buffer)
            buffer += 1
        """
    done = replay(source, reduce="buffer")
    assert done.written.calls == 4 and 'compare("buffer"' in done.code


def test_an_array_that_misses_a_later_write_is_not_checked(replay):
    done = replay("a = np.zeros(2)\nb = a + 1\na.flat[0] = 5", reduce="b")
    assert 'compare("b"' in done.code and 'compare("a"' not in done.code


def test_random_draws_depend_on_earlier_draws(replay):
    source = """
        rng = np.random.default_rng()
        unused = np.sqrt(rng.random(3) + np.random.rand(3))
        x = rng.random(2) + np.random.rand(2)
        plain = np.ones(2)
        """
    assert "np.sqrt" not in "".join(replay(source, reduce="x").statements)
    assert replay(source, reduce="plain").statements == ["plain = np.ones(2)"]


def test_settings_are_kept_only_round_kept_calls(replay):
    source = """
        with np.errstate(over="ignore"):
            unused = np.ones(2)
        with np.errstate(divide="raise"):
            np.ones(2) / 0
        """
    done = replay(source, reduce="error", expect="same failure")
    assert done.statements[:2] == ['errstate_0 = np.errstate(divide="raise")', "with errstate_0:"]


def test_a_call_or_a_local_variable(replay):
    source = f"{NOISE}def f(x):\n    hidden = x * 2\n    hidden += 1\nf(np.ones(2))"
    assert (
        replay(source, reduce=402).written.calls == replay(source, reduce="402").written.calls == 2
    )
    assert replay(source, reduce="hidden").variables()["hidden"].tolist() == [3, 3]


def test_the_first_nan(replay):
    source = f"x = np.arange(3.0) - 1\n{NOISE}"
    source += "with np.errstate(all='ignore'):\n    y = np.sqrt(x)\nz = y + 1"
    done = replay(source, capture={"tensors": True}, reduce="nan")
    assert done.statements[-1].strip() == "y = np.sqrt(x)"
    assert "noise" not in done.code
    assert 'expect_nonfinite("y", y)' in done.code


def test_starting_from_intermediate_values(replay):
    source = """
        rng = np.random.default_rng()
        state = np.zeros((4, 4))
        edge, rate = state[::-1, 0], np.ones(2).sum()
        for i in range(100):
            edge += rng.random(4) + np.random.rand()
            state *= 1 / rate
        result = state.sum(axis=0)
        """
    whole = replay(source, verify=False, expect=None).run.log.calls
    start = [call.id for call in whole if call.target.name == "random"][-1]
    done = replay(source, reduce="result", start_at=start)
    assert done.written.calls == 6
    assert "snapshot: an intermediate value" in done.code
    found = done.variables()
    assert np.shares_memory(found["edge"], found["state"])
    np.testing.assert_array_equal(found["result"], done.run.namespace["result"])
    assert replay(source, start_at=start).written.calls == 7


def test_running_out_of_memory_keeps_what_was_alive(replay):
    source = "held = np.ones(9)\ngone = np.ones(8)\ndel gone\nnp.ones(1 << 58)"
    done = replay(source, reduce=True, expect="same failure")
    assert done.statements == ["held = np.ones(9)", f"np.ones({1 << 58})"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduce": True}, "No traced call failed"),
        ({"reduce": "nan"}, "no NaN or inf"),
        ({"reduce": "wieghts"}, "Did you mean 'weights'"),
        ({"reduce": 5}, "no call 5"),
        ({"reduce": 0, "start_at": 1}, "no call 1"),
    ],
)
def test_a_wrong_target_is_named(replay, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        replay("weights = np.ones(2) + 1", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_reduce(replay, seed):
    before, source = random_program(1000 + seed)
    source += f"\nresult = {NAMES[seed % 5]}.copy()"
    options = {"start_at": 12} if seed % 4 > 1 else {}
    done = replay(source, before, reduce="result", **options)
    assert 'compare("result"' in done.code
    assert done.written.calls < len(done.run.log.calls)
