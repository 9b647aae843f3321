"""Lays the steps of a scenario out as commented code.

Calls of several threads are written in the order in which they began. Where NumPy reused a
temporary, `y = f(x) * 2` is written as `y *= 2`. A `del` stands where the original let go of an
object, so that the replay needs no more memory than it did.
"""

import math
from collections import Counter
from dataclasses import replace

from gpudebug.replay import steps
from gpudebug.replay.coverage import as_snapshot, coverage, describe_snapshot
from gpudebug.replay.data_file import DataFile
from gpudebug.replay.literals import Code, Literals, is_plain
from gpudebug.replay.names import RESERVED, Names
from gpudebug.replay.program import Line, Program
from gpudebug.replay.scenario import Scenario, error_name
from gpudebug.replay.sources import Sources
from gpudebug.replay.statements import Statements
from gpudebug.replay.text import is_name, one_line
from gpudebug.store.calls import (
    ArrayView,
    Bind,
    Build,
    Call,
    Fill,
    Final,
    Form,
    Load,
    Overwrite,
    Ref,
    Release,
    Site,
    Step,
    refs,
)
from gpudebug.store.calls.digests import FINAL_SAMPLE

MAX_DEPTH = 16  # Python refuses blocks nested more than 20 deep


def generate(
    scenario: Scenario,
    sources: Sources,
    *,
    line_per_call: bool = False,
    with_operands: bool = False,
) -> Program:
    """`line_per_call` gives a line even to the call that leaves a `with` block."""
    return _Generator(scenario, sources, line_per_call, with_operands).run()


class _Generator:
    """Goes through the steps once, and groups their code under the source lines that ran them."""

    def __init__(
        self, scenario: Scenario, sources: Sources, line_per_call: bool, with_operands: bool
    ) -> None:
        self._line_per_call, self._with_operands = line_per_call, with_operands
        self._scenario, self._log, self._sources = scenario, scenario.log, sources
        self._names, self._data = Names(self._log), DataFile(self._log)
        self._code = Literals(self._names, self._data)
        self._statements = Statements(self._log, self._names, self._code)
        self._exits = steps.blocks(self._log.steps)
        self._open_blocks: list[tuple[int, Line]] = []  # where each ends, and its `with` line
        self._groups: list[list[Line]] = [[]]
        self._site: Site | None = None
        self._next_call: Call | None = None  # of the user's
        self._dead: list[str] = []
        self._snapshots: Counter[str] = Counter()
        self._left_out: dict[str, None] = {}
        self._capturing_graph = False

    def run(self) -> Program:
        all_steps, failure = self._log.steps, self._scenario.failure
        ends_in_failure = bool(all_steps) and all_steps[-1] is failure
        next_call, after_skipped = -1, False
        for position, step in enumerate(all_steps):
            if type(step) is Release:
                self._release(step.object)
            elif type(step) is Bind:
                self._site = None  # the statement is over, so a loop quotes it again
            else:
                self._flush_dead()
                if position > next_call and not (after_skipped and as_snapshot(step)):
                    next_call = self._start_statement(position)
                if isinstance(step, Call):
                    if step is failure and ends_in_failure:
                        self._add_all(self._bindings(reserved=False))
                    self._call(step, position)
                    after_skipped = bool(step.skipped)
                elif not isinstance(step, Bind | Release):
                    self._bring_in(step)
        self._flush_dead()
        while self._open_blocks:
            self._close_block()
        return self._finish([] if ends_in_failure else self._bindings(reserved=False))

    def _add(self, code: str, call: Call | None = None, remark: str = "", deeper: int = 0) -> Line:
        line = Line(code, len(self._open_blocks) + deeper, call, remark)
        self._groups[-1].append(line)
        return line

    def _add_all(self, codes: list[str]) -> None:
        for code in codes:
            self._add(code)

    def _release(self, object_id: int) -> None:
        name = self._names.release(object_id)
        if name is not None:
            # A number holds no memory to speak of, but a record of a structured array is a view.
            item = self._log.objects[object_id]
            if item.scalar is None or item.type.name in ("void", "record"):
                self._dead.append(name)

    def _flush_dead(self) -> None:
        if self._dead:
            self._add(f"del {', '.join(self._dead)}")
            self._dead = []

    def _start_statement(self, position: int) -> int:
        """Quotes the statement of the user's next call, and returns that call's position."""
        all_steps = self._log.steps
        for ahead in range(position, len(all_steps)):
            call = all_steps[ahead]
            if type(call) is Call and call.id >= 0:
                leaving = self._open_blocks and self._open_blocks[-1][0] == ahead
                if not leaving and not _same_statement(call.site, self._site):
                    if not self._open_blocks:
                        self._groups.append([])
                    self._add_all(self._sources.comments(call.site))
                self._site = None if leaving else call.site
                self._next_call = call
                return ahead
        self._next_call = None
        return len(all_steps)

    def _bring_in(self, step: Load | ArrayView | Fill | Build | Overwrite) -> None:
        first, *rest = self._statements.data(step)
        self._add(first, remark=self._note_snapshot(step))
        self._add_all(rest)

    def _note_snapshot(self, step: Step) -> str:
        """Counts the step if it is a snapshot, and returns the remark for its line."""
        if not (snapshot := as_snapshot(step)):
            return ""
        self._snapshots[one_line(snapshot.snapshot)] += 1
        described = describe_snapshot(snapshot, self._sources)
        if snapshot.origins:
            self._left_out[described] = None
        elif snapshot.snapshot.endswith("untraced code") and (user := self._next_call):
            use = f"{steps.callee(user, self._log)} ({self._sources.place(user.site)})"
            self._left_out[f"{described}, first used by {use}"] = None
        return f"snapshot: {described}"

    def _call(self, call: Call, position: int) -> None:
        if reason := call.skipped or self._accident(call):
            name = steps.callee(call, self._log)
            self._add(f"# not run: {name} ({one_line(reason)})", call)
        elif self._open_blocks and self._open_blocks[-1][0] == position:
            self._close_block()
            if self._line_per_call:
                self._add("# end of the block", call, deeper=1)
        elif position in self._exits and len(self._open_blocks) < MAX_DEPTH:
            self._open_block(call, self._exits[position])
        else:
            self._run(call)
            if self._scenario.synchronize:
                self._synchronize(call)

    def _accident(self, call: Call) -> str:
        """Why the call failed, if the cell carried on and its arguments were not the cause."""
        if call.raised is None or call is self._scenario.failure:
            return ""
        name = error_name(call.raised)
        if name == "KeyboardInterrupt":
            return "it was interrupted"
        return "it ran out of memory" if name.endswith("MemoryError") else ""

    def _open_block(self, call: Call, end: int) -> None:
        header = f"with {self._code.value(call.args[0])}"
        new = steps.defined_by(call, self._log)
        if new:
            header += f" as {self._statements.pattern(call.result, set(new))}"
        self._open_blocks.append((end, self._add(f"{header}:", call)))

    def _close_block(self) -> None:
        _, header = self._open_blocks[-1]
        if next(x for x in reversed(self._groups[-1]) if x.code[0] != "#") is header:
            self._add("pass")
        self._open_blocks.pop()

    def _run(self, call: Call) -> None:
        contexts, remark = [], call.snapshot and self._note_snapshot(call)
        if call.raised:
            remark = one_line(f"raises {error_name(call.raised)}: {call.raised.message}", 120)
            if call is not self._scenario.failure:
                known = call.raised.type.module
                contexts.append(self._code.helper("caught", known and error_name(call.raised)))
            if error_name(call.raised).endswith("Warning"):
                contexts.append(f'{self._code.path("warnings", "catch_warnings")}(action="error")')
        elif call is self._scenario.failure:
            remark = "the process died in this call"
        elif call.result is not None and is_plain(call.result):
            remark = f"gave {one_line(_shown(call.result), 60)}"
        seeded = _with_seed(call)
        if call.entropy and seeded is call:
            contexts.append(self._code.helper("same_entropy", *call.entropy))
        if contexts:
            self._add(f"with {', '.join(contexts)}:")
        new = list(steps.defined_by(call, self._log))
        operands = self._operands(call) if self._with_operands else ()
        first, *rest = self._statements.call(seeded, new)
        line = self._add(first, call, remark, deeper=bool(contexts))
        line.operands = operands
        for code in rest:
            line = self._add(code, call, deeper=bool(contexts))
        if call.outputs:
            new += [i for i, _ in call.outputs if i not in new and i in self._names]
        line.results = tuple((i, self._names[i]) for i in new)

    def _operands(self, call: Call) -> tuple[tuple[int, str], ...]:
        """Operators and indexing write only where the recording says that they do."""
        if call.target.form not in (Form.FUNCTION, Form.METHOD):
            return ()
        used = (i for i in dict.fromkeys(steps.used_by(call)) if i not in call.writes)
        return tuple((i, self._names[i]) for i in used if self._log.objects[i].scalar is None)

    def _synchronize(self, call: Call) -> None:
        if steps.is_method(call, "begin_capture", "end_capture"):
            self._capturing_graph = call.target.name == "begin_capture"
        if not self._capturing_graph and steps.may_launch(call, self._log):
            self._add(f"{self._code.path('cupy.cuda', 'Device')}().synchronize()", call)

    def _bindings(self, reserved: bool) -> list[str]:
        """Gives the cell's variables their final values, where they do not have them yet."""
        values = {final.name: Ref(final.object) for final in self._log.finals}
        bindings = []
        for name, value in (values | self._log.containers).items():
            alive = all(i in self._names for i in refs(value))
            if alive and is_name(name) and (name in RESERVED) == reserved:
                code = self._code.value(value)
                if code != name:
                    bindings.append(f"{name} = {code}")
        return bindings

    def _finish(self, bindings: list[str]) -> Program:
        found = coverage(self._scenario, self._names.alive, self._sources)
        reasons = dict.fromkeys(found.unwritten, "nothing wrote to its memory") | found.unchecked
        notes = [f"# {label} is not checked: {reason}" for label, reason in reasons.items()]
        checks = [self._comparison(label, final) for label, final in found.compared.items()]
        if arrays := self._scenario.nonfinite:
            label = self._names[arrays[0]]
            checks.append(self._code.helper("expect_nonfinite", label, *map(Ref, arrays)))
        ending = [Line(code) for code in (*bindings, *notes)]
        if checks:
            ending.append(Line(self._code.helper("check_results")[:-1]))
            ending += [*(Line(f"{check},", 1) for check in checks), Line(")")]
        else:
            ending.append(Line("# There are no final values to check."))
        ending += map(Line, self._bindings(reserved=True))
        groups = [group for group in self._groups if group]
        return Program(
            self._code.set_up(),
            groups,
            ending,
            self._data,
            self._snapshots,
            list(self._left_out),
            [final.object for final in found.compared.values()],
            found.unchecked,
            found.unwritten,
            self._names.alive,
        )

    def _comparison(self, label: str, final: Final) -> str:
        """Its bytes, if the recording has their checksum, and then whatever else it holds."""
        checks = []
        if final.layout is not None and final.crc32 is not None:
            checks.append(self._array_comparison(label, final))
        if final.checksum is not None and self._scenario.exact:
            checksum = Code(f"{final.checksum:#010x}")
            checks.append(self._code.helper("compare_object", label, Ref(final.object), checksum))
        return " or ".join(checks)

    def _array_comparison(self, label: str, final: Final) -> str:
        assert final.layout is not None
        shape, dtype, sample = final.layout.shape, final.layout.dtype, None
        if final.sample is not None:
            count = min(math.prod(shape), FINAL_SAMPLE)
            sample = self._statements.load_array(final.sample, count, dtype)
        dtype_code, checksum = Code(self._code.dtype(dtype)), Code(f"{final.crc32:#010x}")
        exact = None if self._scenario.exact else False
        array = Ref(final.object)
        return self._code.helper(
            "compare", label, array, shape, dtype_code, checksum, sample, exact=exact
        )


def _same_statement(site: Site, other: Site | None) -> bool:
    return other is not None and (
        site is other or (site.first_line == other.first_line and site.filename == other.filename)
    )


def _shown(result: object) -> str:
    try:
        return repr(result)
    except ValueError:  # an integer of thousands of digits
        return "a long number"


def _with_seed(call: Call) -> Call:
    """Gives an unseeded generator the seed that it drew from the system in the original run."""
    seedable = call.target.name in ("default_rng", "SeedSequence", "PCG64", "MT19937", "Philox")
    if len(call.entropy) != 1 or not seedable or call.target.form is not Form.FUNCTION:
        return call
    return replace(call, args=call.entropy) if not (call.args or call.kwargs) else call
