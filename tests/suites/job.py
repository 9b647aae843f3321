"""The user's script in `make test-suites`: `job.py RESULTS PYTEST_ARG...` runs pytest.

It writes a line of JSON as each step of a test ends, so a crash keeps the results before it.
"""

import json
import random
import sys

import hypothesis
import numpy as np
import pytest


class Observer:
    def __init__(self, results):
        self.results = results

    def write(self, test, text):
        print(json.dumps([test, text]), file=self.results, flush=True)

    def pytest_collectreport(self, report):
        if not report.passed:
            self.write(report.nodeid, f"collection {report.outcome}: {report.longreprtext[-300:]}")

    def pytest_collection_finish(self):
        hypothesis.settings.register_profile("alike", derandomize=True, deadline=None)
        hypothesis.settings.load_profile("alike")

    def pytest_runtest_logstart(self):
        random.seed(0)
        np.random.seed(0)

    def pytest_runtest_makereport(self, item, call):
        if call.excinfo:
            line = call.excinfo.traceback[-1]
            place = f"{line.path}:{line.lineno + 1}"
            self.write(item.nodeid, f"{call.when} raised {call.excinfo.exconly()} at {place}")
        elif call.when == "call":
            self.write(item.nodeid, "passed")

    def pytest_runtest_logreport(self, report):
        if report.when == "teardown" and (printed := report.capstdout + report.capstderr):
            self.write(report.nodeid, f"printed {printed!r}")

    def pytest_warning_recorded(self, warning_message, nodeid):
        warning = warning_message
        self.write(nodeid, f"warned {warning.message!r} at {warning.filename}:{warning.lineno}")


if __name__ == "__main__":
    with open(sys.argv[1], "w") as results:  # noqa: PTH123
        pytest.main(sys.argv[2:], plugins=[Observer(results)])
