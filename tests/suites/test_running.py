"""`make test-suites` sees each kind of difference."""

from tests.suites.running import differences, run

TESTS = """
import sys, warnings
import numpy as np

TRACED = "gpudebug" in sys.modules

def test_same():
    print(object(), np.ones(2) + 1)

def test_fails():
    assert not TRACED

def test_warns():
    warnings.warn(str(TRACED))

def test_prints():
    print(TRACED)
"""


def test_differences_are_listed_and_the_tests_are_traced(tmp_path):
    folder = tmp_path / "copy"
    folder.mkdir()
    (folder / "test_it.py").write_text(TESTS)
    untraced, traced = run(folder, ["test_it.py"]), run(folder, ["test_it.py"], "api")
    assert untraced.problems == traced.problems == []
    assert traced.calls >= 2
    differing = [name.partition("::test_")[2] for name in differences(untraced, traced)]
    assert differing == ["fails", "warns", "prints"]
