from dataclasses import replace

import pytest

from gpudebug.store.calls import Named, Raised, read_calls
from tests.support.traced_calls import traced

CHAIN = "import numpy as np\na = np.arange(5000.0)\nb = a + 1\nc = b * 2\n"


def tampered(source, call_id, **changes):
    trace = traced(source).trace
    call = read_calls(trace).calls[call_id]
    for name, change in changes.items():
        setattr(call, name, change(getattr(call, name)))
    return trace


@pytest.mark.parametrize("name", ["replay.py", "replay.ipynb"])
def test_it_names_the_first_call_that_differs(export, name):
    verdict = export(tampered(CHAIN, 1, args=lambda args: (args[0], 3)), name).verdict
    assert (verdict.status, verdict.call_id, verdict.reproduced) == ("differs", 1, False)
    assert "call 1 (add, line 3)" in verdict.text
    assert "c[0] is 6.0, not 2.0" in verdict.text


def test_one_changed_item_is_found_though_no_sample_holds_it(export):
    trace = tampered(CHAIN + "c[4999] = 1\n", 3, args=lambda args: (*args[:2], 2))
    verdict = export(trace).verdict
    assert (verdict.status, verdict.call_id) == ("differs", 3)
    assert "c has other contents" in verdict.text


def test_plain_results_are_compared(export):
    source = "import numpy as np\nprint(np.allclose([1], [1]))"
    assert export(traced(source).trace).verdict.status == "same results"
    assert export(tampered(source, 0, args=lambda _: ([1], [2]))).verdict.status == "differs"


def test_a_difference_in_rounding_is_still_a_difference(export):
    verdict = export(tampered(CHAIN, 2, args=lambda args: (args[0], 2 + 1e-15))).verdict
    assert verdict.status == "differs"
    assert "last digits" in verdict.text


def test_an_error_that_the_original_did_not_have(export):
    verdict = export(tampered(CHAIN, 1, args=lambda args: (args[0], [1, 2]))).verdict
    assert (verdict.status, verdict.call_id) == ("differs", 1)
    assert "raises ValueError: operands could not be broadcast" in verdict.text


@pytest.mark.parametrize("name", ["replay.py", "replay.ipynb"])
def test_the_same_failure(replay, name):
    source = """
        a = np.ones(3)
        try:
            with np.errstate(all="ignore"):
                a @ np.ones(2)
        finally:
            a += 1
        """
    done = replay(source, expect="same failure", name=name)
    assert "(matmul, line 4) raises ValueError" in done.verdict.text
    assert "a += 1" not in done.text


def test_a_failure_that_goes_away_or_changes(export):
    source = CHAIN + "c.reshape(7)"
    gone = export(tampered(source, 3, args=lambda args: (args[0], 5000))).verdict
    assert gone.status == "differs" and "does not fail" in gone.text
    other = export(tampered(source, 3, args=lambda args: (args[0], 9))).verdict
    assert other.status == "differs" and "The original raised ValueError" in other.text


def test_a_warning_that_was_made_an_error(replay):
    source = """
        with warnings.catch_warnings(action="error"):
            np.ones(1) / 0
        """
    replay(source, before="import warnings", expect="same failure")


def test_accidents_are_not_repeated(replay, export):
    done = replay("try:\n    np.ones(1 << 58)\nexcept MemoryError:\n    small = np.ones(2)")
    assert "# not run: numpy.ones (it ran out of memory)" in done.code

    interrupt = Raised(Named("builtins", "KeyboardInterrupt"), "")
    written = export(tampered(CHAIN + "c[0] = 2", 3, raised=lambda _: interrupt))
    assert written.verdict.reproduced and "it was interrupted" in written.path.read_text()


def test_an_error_of_the_users_own_is_not_the_replays(replay):
    done = replay("a = np.ones(3)\nassert a.sum() == 0")
    assert "ended with AssertionError, which no replayed call raised" in done.written.summary


def test_uninitialised_memory(replay, export):
    done = replay("scratch = np.empty(50)\nview = scratch[1:]\nfull = np.empty(9)\nfull[:] = 1")
    assert "# scratch is not checked: nothing wrote to its memory" in done.code
    assert 'compare("full"' in done.code and "not compared: scratch; view." in done.verdict.text

    trace = traced("import numpy as np\nhalf = np.empty(50)\nhalf[:25] = 1").trace
    finals = read_calls(trace).finals
    finals[0] = replace(finals[0], crc32=finals[0].crc32 ^ 1, sample=None)
    assert "(numpy.empty, line 2) may have been left uninitialised" in export(trace).verdict.text


def test_a_missing_library_decides_nothing(export):
    trace = tampered(CHAIN, 0, target=lambda target: replace(target, module="cupy"))
    verdict = export(trace).verdict
    assert verdict.status == "undecided"
    assert "cannot run here: ModuleNotFoundError" in verdict.text
