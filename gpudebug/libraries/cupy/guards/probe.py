"""Starts and ends the checks for writes out of bounds and uninitialised memory."""

from contextlib import ExitStack

from gpudebug.capture.probe import Probe


class GuardsProbe(Probe):
    library = "cupy"

    def start(self) -> None:
        from gpudebug.capture.probes.checks import ChecksProbe

        self._undo = ExitStack()
        if not (checks := ChecksProbe.of(self.session)):
            return
        from gpudebug.libraries.cupy.guards.allocator import Padding
        from gpudebug.libraries.cupy.guards.blanks import Blanks
        from gpudebug.libraries.cupy.guards.hooks import Hooks
        from gpudebug.libraries.cupy.guards.overruns import Overruns

        hooks, padding = Hooks(checks.calls), Padding(checks.log)
        overruns, blanks = Overruns(checks, hooks), Blanks(checks, hooks)
        self._undo.callback(hooks.remove)
        self._undo.callback(padding.remove)
        self._undo.callback(hooks.safely(overruns.finish))
        self._undo.callback(hooks.safely(blanks.finish))
        try:
            padding.install(hooks)
            overruns.install()
            blanks.install()
        except (AttributeError, TypeError) as error:
            self._undo.close()
            checks.log.leave_out(f"guards and uninitialised memory, in this CuPy ({error})")

    def stop(self, error: BaseException | None) -> None:
        self._undo.close()
