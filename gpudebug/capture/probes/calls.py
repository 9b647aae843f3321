"""Traces the calls that the user's code makes to NumPy, SciPy and CuPy."""

import sys
import traceback
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from gpudebug.capture import session_writer
from gpudebug.capture.calls.untapped import has_taps
from gpudebug.capture.muting import muted
from gpudebug.capture.patching import replace
from gpudebug.capture.probe import Probe
from gpudebug.capture.probes.checks import ChecksProbe
from gpudebug.capture.probes.tensors import TensorProbe
from gpudebug.store.tables.checks import ASSERTS_CHECKED
from gpudebug.store.tables.tensors import OPERATORS_SEEN

if TYPE_CHECKING:
    from gpudebug.capture.calls.tracer import Tracer


class CallsProbe(Probe):
    _tracer: "Tracer | None" = None
    _block = ""  # the place of a `with` block that has no taps, until the report has been told

    def prepare(self) -> None:
        if self.session.options.api:
            import gpudebug.capture.calls.tracer  # noqa: F401

    def start(self) -> None:
        if not self.session.options.api:
            return
        if any(outer.options.api for outer in session_writer.active if outer is not self.session):
            self.session.note("unseen", "Calls went to the enclosing recording, which traces them.")
            return
        from gpudebug.capture.calls.tracer import Tracer

        tensors = self.session.probe(TensorProbe)
        checks = ChecksProbe.of(self.session)
        self._tracer = Tracer(
            self.session, tensors.checker if tensors else None, checks.calls if checks else None
        )
        self._tracer.start()
        if tensors:
            tensors.is_tapped = True
        if block := _untapped_block():
            filename = self.session.sources.display_name(block.f_code.co_filename)
            self._block = f"{filename} line {block.f_lineno}"
            options = self.session.options
            may_be_torch = (options.tensors or options.check) and "torch" in sys.modules
            if not may_be_torch or _names_array_library(block):
                self._tell_of_block("NumPy and CuPy calls" if may_be_torch else "Calls")

    def stop(self, error: BaseException | None) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer.stop(error)
        if self._block and self.session.meta.keys().isdisjoint([OPERATORS_SEEN, ASSERTS_CHECKED]):
            self._tell_of_block("Calls")

    def _tell_of_block(self, calls: str) -> None:
        place, self._block = self._block, ""
        options = self.session.options
        done = "checked" if options.check or options.tensors else "traced"
        flag = "--check" if options.check else "--tensors" if options.tensors else "--api"
        self.session.note(
            "unseen",
            f"{calls} written directly in the `with` block at {place} were not {done}, as that "
            "code was already running; calls in your functions were. Move the block's code "
            f"into a function, or use `gpudebug run {flag}`.",
        )

    def adopt_tests(self, module: ModuleType) -> None:
        if self._tracer:
            self._tracer.functions.adopt_tests(module)


class PytestProbe(Probe):
    """pytest imports test files by itself, to rewrite their asserts, so they come without taps."""

    library = "_pytest.assertion.rewrite"
    _undo: Callable[[], None] | None = None

    def start(self) -> None:
        if not (self.session.options.api and (calls := self.session.probe(CallsProbe))):
            return

        def wrap(original: Any) -> Any:
            def exec_module(loader: Any, module: ModuleType) -> None:
                __tracebackhide__ = True
                original(loader, module)
                with muted(), self.session.guard("Tracing a test file"):
                    calls.adopt_tests(module)

            return exec_module

        hook = sys.modules[self.library].AssertionRewritingHook
        self._undo = replace(hook, "exec_module", wrap)

    def stop(self, error: BaseException | None) -> None:
        undo, self._undo = self._undo, None  # a cycle through it would keep the recording open
        if undo:
            undo()


def _names_array_library(block: FrameType) -> bool:
    """Calls to these need taps, whereas PyTorch's operators are seen wherever they are written."""
    named = (block.f_globals.get(name) for name in block.f_code.co_names)
    packages = {each.__name__.partition(".")[0] for each in named if type(each) is ModuleType}
    return not packages.isdisjoint(("numpy", "scipy", "cupy", "cupyx"))


def _untapped_block() -> FrameType | None:
    """The frame that holds `with gpudebug.record(...)`, if there is one and it has no taps."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "record.__enter__" and (caller := frame.f_back):
            return None if has_taps(caller.f_code) else caller
    return None
