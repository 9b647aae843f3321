"""Calls that need more than a line in the log: snapshots, random state and kernels.

The outputs of custom kernels and of CuPy's random functions are saved, up to MOST_OUTPUT_BYTES or a
quarter of `--max-saved-bytes`, so that a replay can run on NumPy. Each such call waits for the
device.
"""

import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import GeneratorType
from typing import Any

import numpy as np

from gpudebug.capture.calls import _taps, effects
from gpudebug.capture.calls.arrays import Arrays
from gpudebug.capture.calls.borrowed import Unreadable
from gpudebug.capture.calls.device import Cuda, Launch
from gpudebug.capture.calls.holders import Holders
from gpudebug.capture.calls.installed import Guard, Installed
from gpudebug.capture.calls.literals import NotCode
from gpudebug.capture.calls.memory import holds_only_bytes, is_array, is_device_array
from gpudebug.capture.calls.names import LIBRARIES, module_of, package_of
from gpudebug.capture.calls.objects import Objects
from gpudebug.capture.calls.randomness import UNKNOWN_DEVICE_STATE, Randomness
from gpudebug.capture.calls.watch import ALWAYS_HASHED_BYTES, Fingerprint, Watch
from gpudebug.capture.calls.writer import Writer
from gpudebug.store.calls import (
    CUPY_PACKAGES,
    INPUTS,
    Call,
    Form,
    Made,
    Named,
    Origin,
    Site,
    Target,
)

# Saved kernel outputs let a replay run on NumPy. They are optional, so they get only a part of
# --max-saved-bytes.
MOST_OUTPUT_BYTES = 256 << 20


@dataclass(slots=True)
class OpenCall:
    """A call that has begun and has not yet returned."""

    id: int
    target: Target
    site: Site
    written: list[Any]
    skipped: str = ""
    random_state: Any = None
    saves_outputs: bool = False
    launch: Launch | None = None
    on_device: bool = False
    device_inputs: list[Any] = field(default_factory=list)
    guard: Guard | None = None
    writes_receiver: bool = False  # which `written` leaves out
    fingerprints: dict[int, Fingerprint] = field(default_factory=dict)  # of its arguments

    @property
    def origin(self) -> Origin:
        return Origin(str(self.target), self.site)


class SpecialCalls:
    """The extra work around calls that are skipped, draw random numbers or use the GPU."""

    def __init__(
        self,
        writer: Writer,
        arrays: Arrays,
        objects: Objects,
        holders: Holders,
        watch: Watch,
        cuda: Cuda,
        spares_waits: bool,
    ) -> None:
        """With `spares_waits`, it waits only for kernels that choose their own addresses."""
        self._spares_waits = spares_waits
        self._writer = writer
        self._arrays = arrays
        self._objects = objects
        self._holders = holders
        self._watch = watch
        self._cuda = cuda
        self.installed = Installed(writer, objects, holders)
        self._output_bytes_left = min(MOST_OUTPUT_BYTES, writer.bytes_left // 4)
        self._has_met_cupy = False
        self._captured: set[int] = set()  # arrays that captured calls make or write
        self._versions_before_capture: dict[int, int] = {}
        self.lost_numbers: dict[str, str] = {}  # results that no replay computes, with the reason
        self.randomness = Randomness(writer, lambda state: objects.argument(state, "", ""))

    def before(
        self, call: OpenCall, args: list[Any], kwargs: dict[str, Any], guarded: bool
    ) -> None:
        target, receiver = call.target, args[0] if args else None
        given = [*args, *kwargs.values()]
        package = effects.package(target, receiver)
        call.on_device = package in CUPY_PACKAGES
        if target.form in (Form.FUNCTION, Form.METHOD) and (package in LIBRARIES or not guarded):
            call.skipped = effects.skip_reason(target, args, kwargs) or call.skipped
            self._note_writes(call, effects.further_writes(target, args, kwargs))
        if call.on_device:
            self._before_device_call(call, args, kwargs)
        if call.skipped:
            self._writer.amend(call.id, "skipped", call.skipped)
            if not call.skipped.endswith(" a file"):
                call.device_inputs = _may_be_written(call, args, kwargs)
            self._watch.lend(call.origin, given)
            _taps.untraced_code_runs()
            return
        if guarded:
            self._guard(call, given)
        elif package == "scipy":
            arrays = [x for x in effects.leaves(given) if isinstance(x, np.ndarray)]
            is_cheap = sum(array.nbytes for array in arrays) <= ALWAYS_HASHED_BYTES
            call.fingerprints = self._watch.before_call(arrays if is_cheap else ())
        if guarded or package == "scipy" or target.module in ("numpy.random", "numpy.matlib"):
            draws = target.module == "numpy.random" and hasattr(np.random.RandomState, target.name)
            call.random_state = self.randomness.before_host_call(call.id, target, draws, given)

    def let_go_of(self, call: OpenCall, receiver: Any) -> None:
        """pandas counts the references to an object, to warn of `df["a"][0] = 1`."""
        others = [value for value in call.written if value is not receiver]
        call.writes_receiver, call.written = len(others) < len(call.written), others
        if call.skipped and call.writes_receiver:
            self._forget_changed(call, receiver)

    def _guard(self, call: OpenCall, given: list[Any]) -> None:
        with self._holders.timed():
            call.fingerprints = self._watch.before_call(given)
            call.guard = self.installed.guard(call.id, call.site, call.target, given)
        if any(map(is_device_array, effects.leaves(given))):
            call.on_device = call.saves_outputs = True

    def _note_writes(self, call: OpenCall, written: list[Any]) -> None:
        if ids := tuple(entry[0] for entry in map(_taps.find, written) if entry):
            self._writer.amend(call.id, "writes", ids)
            call.written += written

    def _before_device_call(self, call: OpenCall, args: list[Any], kwargs: dict[str, Any]) -> None:
        target, receiver = (
            call.target,
            args[0] if args and call.target.form is Form.METHOD else None,
        )
        if self._cuda.broken:
            return
        self.meet_cupy(call.id)
        if target.module == "cupy.random":
            call.skipped = call.skipped or self.randomness.before_device_call(
                call.id, target, args, kwargs
            )
        is_random = "cupy.random" in (
            target.module,
            module_of(type(receiver))[: len("cupy.random")],
        )
        seeds = [value for value in (*args[1:], *kwargs.values()) if value is not None]
        if is_random and receiver is not None and target.name == "seed" and not seeds:
            call.skipped = UNKNOWN_DEVICE_STATE
            _taps.forget(receiver)
        call.saves_outputs = is_random
        if effects.is_kernel(receiver) and target.name == "__call__":
            call.saves_outputs = True
            # Without this wait, the kernel would be blamed for a fault of earlier work.
            if (not self._spares_waits or effects.is_raw(receiver)) and self._cuda.wait():
                call.launch = Launch(args[0].name, call.id, call.site.filename, call.site.lineno)
        if type(receiver).__name__ == "Graph" and target.name == "launch":
            self._note_writes(
                call,
                [a for a in _taps.all_tracked() if (_taps.find(a) or [-1])[0] in self._captured],
            )

    def meet_cupy(self, call_id: int | None = None) -> None:
        """At the first use of CuPy, logs the device and stream that earlier cells made current."""
        if self._has_met_cupy or self._cuda.broken:
            return
        self._has_met_cupy = True
        _taps.set_device_array_type(sys.modules["cupy"].ndarray)
        cuda = sys.modules["cupy"].cuda
        try:
            device, stream = cuda.runtime.getDevice(), cuda.get_current_stream()
        except RuntimeError as error:  # no driver, say: the user's call will raise it
            return self._cuda.note_error(error)
        use = Target(Form.METHOD, "use")
        with self._writer.ahead_of(call_id):
            if device:
                self._writer.step(Call(-1, use, (Made(Named("cupy.cuda", "Device"), (device,)),)))
            if stream.ptr:
                self._writer.step(Call(-1, use, (self._objects.argument(stream),)))

    def returned(self, call: OpenCall, result: Any) -> None:
        """Runs when the call has returned, before its result is logged."""
        if call.launch:
            self._cuda.wait(call.launch)
        if call.skipped:
            for written in call.written:
                _taps.mark_written(written)
            with self._writer.blaming([call.origin]):
                self._snapshot_changes(call)
                self._objects.snapshot(result, call.skipped)
            if any(type(x) in (float, complex) for x in effects.leaves(result, whole=True)):
                self.note_number(call.origin, call.skipped)
        else:
            self.ended(call, result)

    def note_number(self, origin: Origin, reason: str) -> None:
        """A call that a replay leaves out gave a float, which later calls carry as a literal."""
        if reason not in INPUTS:
            place = f"the result of {origin.op} (line {origin.site.lineno})"
            self.lost_numbers[place] = f"it is a number from a call that was left out ({reason})"

    def ended(self, call: OpenCall, result: Any = None, obstacle: str = "") -> None:
        """Learns what a logged call did, however it ended. `obstacle` forbids repeating it."""
        with self._holders.timed():
            if call.guard and (reason := self.installed.release(call.guard) or obstacle):
                return self._withdraw(call, reason)
            self._note_writes(call, self._watch.changed_by_call(call.fingerprints))
            if call.guard:
                changed = bool(call.written) or call.writes_receiver
                self.installed.note_use(call.guard, result, changed)
                if type(result) in (GeneratorType, map):
                    self._arrays.lazy_origins = (replace(call.origin, is_suspect=False),)
        for written in call.written:
            _taps.mark_written(written)
        if call.random_state is not None:
            self.randomness.after_host_call(call.id, call.random_state)

    def _withdraw(self, call: OpenCall, reason: str) -> None:
        """Makes untraced code of a guarded call. Its results are saved only once they are used."""
        call.skipped = reason
        self._writer.amend(call.id, "skipped", reason)
        for key, fingerprint in call.fingerprints.items():
            self._watch.save_changes(key, fingerprint, reason, [call.origin])
        self._arrays.reasons[call.origin] = reason

    def _snapshot_changes(self, call: OpenCall) -> None:
        for changed in {id(value): value for value in call.written + call.device_inputs}.values():
            if is_array(changed) and holds_only_bytes(changed.dtype):
                self._arrays.overwrite(changed, call.skipped)
            else:
                self._forget_changed(call, changed)

    def _forget_changed(self, call: OpenCall, changed: Any) -> None:
        if package_of(type(changed)) not in CUPY_PACKAGES and _taps.find(changed):
            self._objects.forget(changed, call.skipped, (call.origin,))

    def concluded(self, call: OpenCall, result: Any) -> None:
        """Runs after the call's result is logged."""
        if not call.on_device:
            return
        if call.target.name == "begin_capture":
            self._cuda.capture_call, self._versions_before_capture = call.id, _device_versions()
        elif call.target.name == "end_capture":
            self.end_capture()
        elif call.saves_outputs and not (call.skipped or self._spares_waits):
            outputs = [*effects.leaves(result), *call.written]
            self._save_outputs(call.id, list(filter(is_device_array, outputs)))

    def end_capture(self) -> None:
        self._cuda.capture_call = None
        changed = _device_versions().items() - self._versions_before_capture.items()
        self._captured |= {object_id for object_id, _ in changed}
        while self._cuda.after_capture:
            with suppress(Unreadable):
                self._cuda.after_capture.pop()()

    def _save_outputs(self, call_id: int, outputs: list[Any]) -> None:
        by_id = {entry[0]: array for array in outputs if (entry := _taps.find(array))}
        nbytes = sum(array.nbytes for array in by_id.values())
        if self._cuda.capture_call is not None:
            return
        if nbytes > min(self._output_bytes_left, self._writer.bytes_left):
            return
        self._output_bytes_left -= nbytes
        with suppress(Unreadable, NotCode):
            saved = [(key, self._arrays.contents(array)) for key, array in by_id.items()]
            self._writer.amend(call_id, "outputs", tuple(saved))


def _device_versions() -> dict[int, int]:
    entries = map(_taps.find, filter(is_device_array, _taps.all_tracked()))
    return {entry[0]: entry[2] for entry in entries if entry}


def _may_be_written(call: OpenCall, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The device arrays that a skipped call could reach.

    Writes to device memory cannot be detected, so all of these are saved after the call.
    """
    given = (
        [] if call.written else [a for a in effects.leaves([args, kwargs]) if is_device_array(a)]
    )
    addresses = effects.addresses(call.target, args, kwargs)
    return given + [array for address in addresses for array in effects.arrays_at(address)]
