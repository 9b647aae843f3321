"""Traces the calls that the user's code makes to NumPy, SciPy and CuPy."""

import sys
import traceback
from types import FrameType
from typing import TYPE_CHECKING

from gpudebug.capture import session_writer
from gpudebug.capture.calls.untapped import has_taps
from gpudebug.capture.probe import Probe
from gpudebug.capture.probes.tensors import TensorProbe

if TYPE_CHECKING:
    from gpudebug.capture.calls.tracer import Tracer


class CallsProbe(Probe):
    _tracer: "Tracer | None" = None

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
        self._tracer = Tracer(self.session, tensors.checker if tensors else None)
        self._tracer.start()
        if tensors:
            tensors.is_tapped = True
        if block := _untapped_block():
            filename = self.session.sources.display_name(block.f_code.co_filename)
            place = f"{filename} line {block.f_lineno}"
            self.session.note(
                "unseen",
                f"Calls written directly in the `with` block at {place} were not traced, as that "
                "code was already running; calls in your functions were. Move the block's code "
                "into a function, or use %%trace_api or `gpudebug run --api`.",
            )

    def stop(self, error: BaseException | None) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer.stop(error)


def _untapped_block() -> FrameType | None:
    """The frame that holds `with gpudebug.record(...)`, if there is one and it has no taps."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "record.__enter__" and (caller := frame.f_back):
            return None if has_taps(caller.f_code) else caller
    return None
