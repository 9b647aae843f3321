"""What all the checks share, tried with a check of the tests' own."""

import json

import numpy as np
import pytest

import gpudebug
from gpudebug.analysis.checks import MAX_OF_A_KIND
from gpudebug.analysis.findings import Kind, Severity
from gpudebug.capture import session
from gpudebug.capture.checks.calls import MAX_FAULTS, CallCheck, When
from gpudebug.capture.options import Options
from gpudebug.capture.probes.checks import ChecksProbe
from gpudebug.recording import Recording
from tests.support.findings import alarms, kinds, only
from tests.support.traced_calls import traced


class Spy(CallCheck):
    """Lists the calls that it is shown, and finds fault with each `exp`."""

    def __init__(self, when=When.ALWAYS):
        self.when, self.seen = when, []

    def join(self):
        self.checks = ChecksProbe.of(session.active[-1])
        self.checks.calls.add(self)

    def wants(self, place, function):
        return When.NEVER if place.op in ("join", "Spy.join") else self.when

    def before(self, call):
        self.seen.append(("before", call.expression))
        self.checks.log.tally("the names of {}", "call").count += 1
        return call.operands and call.name_of(call.operands[0])

    def after(self, call, name, result):
        self.seen.append(("after", call.expression))
        if call.where.op == "exp":
            headline = f"`{name}` gave {result[0]:.0f} at {call.where}."
            found = (Severity.ERROR, Kind.DIVERGENCE, call.where, headline, ["Why."], "mend it")
            self.checks.log.report(*found, arrays=[name])


def spied(source, spy=None, **options):
    spy = spy or Spy()
    run = traced(f"join(); {source}", "", {"join": spy.join}, api=False, check=True, **options)
    assert run.error is None
    return spy, Recording(run.trace), run.namespace


LOOP = "x = np.zeros(2)\ndef f():\n    for _ in range(3):\n        y = np.exp(x)\nf()"


@pytest.mark.parametrize("options", [{}, {"tensors": True}, {"max_calls": 0}])
def test_a_finding_is_given_once_for_its_line(options):
    _, rec, _ = spied(LOOP, **options)
    found = only(rec, "divergence", "`x` gave 1 at")
    assert (found.severity, found.lineno, found.op, found.next_step) == (
        "error",
        4,
        "exp",
        "mend it",
    )
    assert "y = np.exp(x)" in found.message
    assert "It happened 3 times" in found.message
    only(rec, "coverage", "Checked: the names of 4 calls.")
    if "max_calls" not in options:
        assert rec.calls.loc[found.call_id, "op"] == "numpy.exp"


@pytest.mark.parametrize("options", [{}, {"tensors": True}])
def test_calls_nest_and_one_that_raises_has_no_after(options):
    source = (
        "x = np.zeros((1, 2))\n"
        "try: x + np.ones(3)\n"
        "except ValueError: pass\n"
        "def g(row): return -row\n"
        "np.apply_along_axis(g, 1, x)"
    )
    spy, _, _ = spied(source, **options)
    assert spy.seen[4:] == [
        ("before", "x + np.ones(3)"),
        ("before", "np.apply_along_axis(g, 1, x)"),
        ("before", "-row"),
        ("after", "-row"),
        ("after", "np.apply_along_axis(g, 1, x)"),
    ]


def test_operands_are_let_go_when_the_call_ends():
    source = "import weakref\nx = np.ones(2); r = weakref.ref(x); x + 1; del x; gone = r() is None"
    assert spied(source)[2]["gone"]


@pytest.mark.parametrize(
    ("when", "wanted"),
    [
        (When.GIVEN_ARRAY_KEY, ["a[None, i]"]),
        (When.GIVEN_DEVICE_ARRAYS, ["a[1:]", "a[None, i]", "cp.stack([a, a])"]),
    ],
)
def test_other_calls_never_reach_a_check(cp, when, wanted):
    source = (
        "import cupy as cp\na = cp.ones(3); i = cp.zeros(1, int); n = np.ones(3)\n"
        "a[1:]; a[None, i]; n[[0]]; cp.stack([a, a])"
    )
    spy, _, _ = spied(source, Spy(when))
    assert [text for moment, text in spy.seen if moment == "before"] == wanted


@pytest.mark.parametrize("choice", [4, "exp", "np.exp", "x", "y", "f"])
def test_ignore_makes_a_note_of_it(choice):
    _, rec, _ = spied(LOOP, ignore=[choice, "other"])
    assert not alarms(rec)
    only(rec, "divergence", "Ignored, as asked")
    only(rec, "info", "--ignore other matched no finding")
    assert "tensors" not in kinds(rec)


def test_a_finding_is_on_disk_at_once(cache_dir):
    source = f"{LOOP}\nimport pathlib\n"
    source += f"text = next(pathlib.Path({str(cache_dir)!r}).rglob('check_findings*')).read_text()"
    assert "`x` gave 1" in json.dumps(spied(source)[2]["text"])


def test_many_lines_are_summed_up_and_survive_saving(tmp_path):
    _, rec, _ = spied("x = np.zeros(2)\n" + "np.exp(x)\n" * (MAX_OF_A_KIND + 2))
    rec.save(tmp_path / "a.gpudebug")
    loaded = gpudebug.load(tmp_path / "a.gpudebug")
    assert len(alarms(loaded)) == MAX_OF_A_KIND
    assert (
        only(loaded, "divergence", "2 other lines had such a finding").lineno == MAX_OF_A_KIND + 1
    )


def test_a_faulty_check_is_given_up_and_the_code_runs_on():
    class Faulty(Spy):
        def before(self, call):
            self.seen.append(call.expression)
            raise KeyError("oops")

    def work():
        faulty.join()
        return sum(int(np.ones(1)[0]) for _ in range(50))

    faulty = Faulty()
    with gpudebug.record(check=True) as rec:
        assert work() == 50
    assert len(faulty.seen) == MAX_FAULTS
    only(rec, "internal_error", "KeyError: 'oops'")


def test_what_the_options_turn_on():
    assert Options(against_numpy=True).check
    assert Options(check=True).api
    assert Options(ignore="x").tensors
    assert not Options(check=True, ignore="x").tensors
    assert Options(check=True, stop_on_nan=True).tensors


def test_the_magic_stacks_and_says_that_there_was_nothing_to_check(kernel):
    kernel.ok("%%check_gpu -o rec -q\n%%trace_tensors\nx = np.ones(3)[[0, 1]]")
    assert "Nothing that the checks look at" in kernel.eval("rec.report()")
    assert kernel.eval("len(rec.tensors)") > 0
