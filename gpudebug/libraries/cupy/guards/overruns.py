"""Finds writes out of bounds.

CuPy's own kernels stay inside their arrays. So a block's bands are painted only once a custom
kernel is given it or its address is handed out, and other calls cost no launch and no wait.
"""

import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import numpy as np

from gpudebug.analysis.findings import Kind, Severity
from gpudebug.capture.calls import effects
from gpudebug.capture.calls.device import Launch
from gpudebug.capture.calls.memory import is_device_array, place_of
from gpudebug.capture.checks.calls import CallCheck, CheckedCall, When, variable_of
from gpudebug.capture.checks.log import Where
from gpudebug.capture.probes.checks import ChecksProbe
from gpudebug.capture.tensors.places import Place
from gpudebug.heap import inert
from gpudebug.libraries.cupy.driver import CupyDriver
from gpudebug.libraries.cupy.guards import launches
from gpudebug.libraries.cupy.guards.allocator import guarded_memory
from gpudebug.libraries.cupy.guards.bands import Bands, Damage
from gpudebug.libraries.cupy.guards.hooks import Hooks
from gpudebug.libraries.cupy.guards.launches import Writer
from gpudebug.units import first_few, format_count

MAX_SUSPECTS = 32  # blocks that are read after a call that was not given them
MAX_NAMED = 5
_LOWEST_ADDRESS = 1 << 32
_EXPORTS = ("data", "__cuda_array_interface__", "__dlpack__", "toDlpack")


@dataclass(eq=False)
class _OpenCall:
    """The taps own it, so it goes when the call ends, even by raising."""

    call: CheckedCall
    outer: "Callable[[], _OpenCall | None]"
    has_launched: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: Callable[[], _OpenCall | None] = lambda: None
        self.just_lent: weakref.WeakSet[Bands] = weakref.WeakSet()
        self.uses_cuda = False


class Overruns(CallCheck):
    def __init__(self, checks: ChecksProbe, hooks: Hooks) -> None:
        self._checks, self._log, self._cuda = checks, checks.log, checks.calls.cuda
        self._hooks = hooks
        self._cupy = sys.modules["cupy"]
        self._thread = _Thread()
        self._bands: weakref.WeakValueDictionary[int, Bands] = weakref.WeakValueDictionary()
        self._captured: weakref.WeakSet[Bands] = weakref.WeakSet()
        self._has_lent = False
        self._unguarded: dict[str, None] = {}
        self._on_free = hooks.safely(self._freed)
        self._launches = self._log.tally("the guards after {}", "custom kernel")
        self._blocks = self._log.tally("the guards of {}", "array")

    def install(self) -> None:
        cupy, hooks = self._cupy, self._hooks
        launching, lend = hooks.safely(self._launching), hooks.safely(self._lend)

        def on_elementwise(frame: FrameType | None, kernel: Any, *given: Any) -> Any:
            return launching(frame, kernel, *given) if effects.is_raw(kernel) else None

        def on_export(frame: FrameType | None, array: Any, *_: Any) -> None:
            makes_view = launches.module_of_frame(frame).endswith("stride_tricks")
            if makes_view or not launches.is_cupys_own(frame):
                lend(array)

        hooks.add(cupy.RawKernel, "__call__", launching)
        hooks.add(cupy.cuda.Function, "__call__", launching)
        hooks.add(cupy.ElementwiseKernel, "__call__", on_elementwise)
        hooks.add(cupy.ReductionKernel, "__call__", on_elementwise)
        for name in _EXPORTS:
            if hasattr(cupy.ndarray, name):
                hooks.add(cupy.ndarray, name, on_export)
        self._checks.calls.add(self)

    def finish(self) -> None:
        everything = self._live()
        for bands in everything:
            bands.on_free = None
        if self._blocks.count or self._unguarded:
            self._log.leave_out("writes that land beyond the guards, 1 KiB before and 4 KiB after")
        if names := [f"`{name}`" for name in self._unguarded if name]:
            listed = first_few(names, MAX_NAMED)
            self._log.leave_out(
                f"writes around arrays from before the cell or from another library, which have "
                f"no guard ({listed})"
            )
        elif self._blocks.count or self._unguarded:
            self._log.leave_out("writes around arrays from before the cell, which have no guard")
        self._check_late(list(filter(self._is_due, everything)), "at the end")

    # Calls of the user's.

    def wants(self, place: Place, function: Any) -> When:
        if not launches.is_array_routine(place):
            return When.ALWAYS
        return When.GIVEN_DEVICE_ARRAYS if self._has_lent else When.NEVER

    def before(self, call: CheckedCall) -> _OpenCall | None:
        if launches.is_array_routine(call.place) and not self._overhanging(call):
            return None
        if _launches_graph(call):
            self._paint(list(self._captured), True)
        opened = _OpenCall(call, self._thread.open)
        self._thread.open = weakref.ref(opened)
        return opened

    def after(self, call: CheckedCall, state: _OpenCall, result: Any) -> None:
        self._thread.open = state.outer
        if state.has_launched or not (self._has_lent or self._captured):
            return
        if launches.is_array_routine(call.place):
            suspects = self._overhanging(call)
        elif _launches_graph(call):
            suspects = list(self._captured)
        else:
            suspects = [*self._thread.just_lent, *self._reachable(call.operands)]
            self._thread.just_lent.clear()
        if suspects:
            arrays = list(filter(is_device_array, effects.leaves(call.operands)))
            self._check(suspects, launches.writer_of(call), call, arrays)

    def _overhanging(self, call: CheckedCall) -> list[Bands]:
        """The blocks of views that reach outside them, as `as_strided` can make."""
        found = []
        for array in filter(is_device_array, effects.leaves(call.operands)):
            memory = guarded_memory(array)
            if memory is not None and (bands := memory.bands) and bands.is_lent:
                found += [bands] * any(map(bands.distance_to, place_of(array).span))
        return found

    def _reachable(self, operands: Any) -> list[Bands]:
        """The lent blocks that code with these operands may know."""
        found: list[Bands] = []
        for given in effects.leaves(operands, 2):
            value: Any = given.value if type(given) is ctypes.c_void_p else given
            if inert.is_a(value, (self._cupy.ndarray, self._cupy.cuda.MemoryPointer)):
                memory = guarded_memory(value)
                found += [memory.bands] if memory is not None and memory.bands else []
            elif type(value) in (int, np.uint64, np.int64) and value >= _LOWEST_ADDRESS:
                found += [bands for bands in self._live() if not bands.distance_to(int(value))]
            elif any("__cuda_array_interface__" in each for each in inert.class_dicts(value)):
                found += self._lent()
        return [bands for bands in found if bands.is_lent]

    # Hooks in CuPy.

    def _lend(self, array: Any) -> None:
        if (bands := self._bands_of(array)) is None:
            return
        bands.is_lent = True
        self._thread.just_lent.add(bands)
        self._paint([bands], True)
        if not self._has_lent:
            self._has_lent = True
            self._checks.calls.renew()

    def _launching(
        self, frame: FrameType | None, kernel: Any, args: Any, kwargs: Any
    ) -> Callable[[Any], Any] | None:
        opened, kwargs = self._thread.open(), kwargs or {}
        call = opened.call if opened else None
        is_direct = bool(call and call.operands and call.operands[0] is kernel)
        if isinstance(kernel, self._cupy.cuda.Function):  # beneath each RawKernel, too
            if frame and launches.module_of_frame(frame).startswith("cupyx.jit"):
                name = getattr(frame.f_locals.get("self"), "__name__", "")
            elif not is_direct:
                return None
            else:
                name = ""
            writer, given = launches.raw_launch(name or "kernel", args, kwargs)
        elif not is_direct and (launches.is_cupys_own(frame) or kernel.name.startswith("cupy_")):
            return None
        elif isinstance(kernel, self._cupy.RawKernel):
            writer, given = launches.raw_launch(kernel.name, args, kwargs)
        else:
            writer, given = launches.elementwise_launch(kernel, args, kwargs), args
        if opened:
            opened.has_launched = True
        kinds = self._cupy.ndarray, self._cupy.cuda.MemoryPointer
        arrays = [value for value in effects.leaves(given) if inert.is_a(value, kinds)]
        suspects = self._suspects(arrays, call) + self._reachable(given) * self._has_lent
        stream = kwargs.get("stream")
        if (stream is not None and stream.is_capturing()) or not self._cuda.can_read():
            self._captured.update(suspects)
            self._checks.scratch.is_usable()  # it says why not
            return None
        self._paint(suspects, stream is not None or len(args) > 4)
        check = self._hooks.safely(self._launched)
        return lambda result: (check(suspects, writer, call, arrays, is_direct), result)[1]

    def _suspects(self, arrays: list[Any], call: CheckedCall | None) -> list[Bands]:
        found = []
        for array in arrays:
            if bands := self._bands_of(array, call):
                found.append(bands)
            elif memory := getattr(array, "data", array).mem:
                if len(self._unguarded) <= MAX_NAMED and memory.size:
                    self._unguarded[_name(array, call)] = None
                # Or the next kernel would be blamed for what this one does to a neighbour.
                ends = memory.ptr, memory.ptr + memory.size
                for other in self._live()[-MAX_SUSPECTS:]:
                    found += [other] * (min(map(other.distance_to, ends)) <= other.block.rear)
        may_hold_addresses = any(getattr(each, "dtype", "") in ("u8", "i8") for each in arrays)
        return found + (self._lent() if self._has_lent and may_hold_addresses else [])

    def _launched(
        self,
        suspects: list[Bands],
        writer: Writer,
        call: CheckedCall | None,
        arrays: list[Any],
        is_direct: bool,
    ) -> None:
        self._launches.count += 1
        self._thread.just_lent.clear()
        cause = None
        if call and is_direct and call.call_id is not None:  # the tracer has waited before it
            cause = Launch(writer.name, call.call_id, call.where.filename, call.where.lineno)
        self._check(suspects, writer, call, arrays, cause)

    def _freed(self, bands: Bands) -> None:
        if not self._is_due(bands):
            return
        if self._thread.uses_cuda:
            self._check_late([bands], "when it was freed")
        else:  # a CUDA call could make a context
            self._log.leave_out("the guards of arrays that another thread freed")

    # The bands.

    def _bands_of(self, array: Any, call: CheckedCall | None = None) -> Bands | None:
        if (memory := guarded_memory(array)) is None:
            return None
        bands: Bands | None = memory.bands
        if bands is None or bands.on_free is not self._on_free:
            base = getattr(array, "base", None)
            whole = array if base is None else base
            bands = memory.bands = Bands(memory._owner, whole, _name(whole, call))
            bands.on_free = self._on_free
            self._bands[bands.block.serial] = bands
        return bands

    def _live(self) -> list[Bands]:
        return [bands for held in self._bands.valuerefs() if (bands := held())]

    def _lent(self) -> list[Bands]:
        return [bands for bands in self._live() if bands.is_lent][-MAX_SUSPECTS:]

    def _is_due(self, bands: Bands) -> bool:
        return bool(bands.colour) and (bands.is_lent or bands.checked_after < self._launches.count)

    def _by_device(self, blocks: Iterable[Bands]) -> Iterator[list[Bands]]:
        """Each device is current while its blocks are handled."""
        blocks = list(dict.fromkeys(blocks))
        for device in {bands.block.device for bands in blocks}:
            if self._checks.scratch.is_usable():
                self._thread.uses_cuda = True
                with _driver(device).selected():
                    yield [bands for bands in blocks if bands.block.device == device]

    def _paint(self, blocks: list[Bands], for_any_stream: bool) -> None:
        for group in self._by_device(bands for bands in blocks if not bands.colour):
            # The block's last owner may still be at work, on the stream that it was taken for.
            if not for_any_stream or self._cuda.wait():
                for bands in group:
                    bands.paint()
                self._blocks.count += len(group)
                if for_any_stream:
                    self._cuda.wait()

    def _damaged(
        self, blocks: list[Bands], cause: Launch | None = None
    ) -> list[tuple[Bands, Damage]]:
        found = []
        for group in self._by_device(bands for bands in blocks if bands.colour):
            for bands in group if self._cuda.wait(cause) else ():
                bands.checked_after = self._launches.count
                if damage := list(bands.damage()):
                    found += [(bands, each) for each in damage]
                    bands.paint()
                    self._cuda.wait()
        return found

    # The findings.

    def _check(
        self,
        suspects: list[Bands],
        writer: Writer,
        call: CheckedCall | None,
        arrays: list[Any],
        cause: Launch | None = None,
    ) -> None:
        for bands, damage in self._damaged(suspects, cause):
            where = replace(call.where, op=writer.name) if call else self._log.here(writer.name)
            given = [each for each in arrays if getattr(guarded_memory(each), "bands", 0) is bands]
            whole = [each for each in given if getattr(each, "base", None) is None]
            name = (_name(whole[0], call) if whole else "") or bands.name
            headline = f"{writer} wrote {_extent(name, damage)}, at {where}."
            sizes = _size(name, bands)
            sizes += f", and the launch has {writer.size}." if writer.threads else "."
            details = [sizes]
            if views := [_name(each, call) for each in given if not whole]:
                details.append(f"It was given `{views[0]}`, a view of that." * bool(views[0]))
            elif not (given or bands.is_lent):
                details.append("It was not given that array, but a neighbour that has no guard.")
            if writer.threads > bands.size and damage.is_past_end:
                advice = f"have the threads with an index of {bands.size:,} or more write nothing"
            else:
                advice = (
                    "check the indices that it writes to, and the sizes and dtypes that it takes"
                )
            self._report(where, name, damage, headline, details, advice)

    def _check_late(self, blocks: list[Bands], when: str) -> None:
        for bands, damage in self._damaged(blocks):
            where = self._log.here() if "freed" in when else Where("", 0)
            moment = f"{when}, at {where}" if where.lineno else when
            headline = f"Something wrote {_extent(bands.name, damage)}. That was found {moment}."
            culprit = "code that was given its address" if bands.is_lent else "a kernel"
            advice = f"look for {culprit}, and writes further than it should"
            details = [f"{_size(bands.name, bands)}."]
            self._report(where, bands.name, damage, headline, details, advice)

    def _report(
        self, where: Where, name: str, damage: Damage, headline: str, sizes: list[str], advice: str
    ) -> None:
        if damage.count == 1:
            values = f"The write is at flat index {damage.lowest:,}, with the value"
        else:
            values = f"The writes are at flat indices {damage.lowest:,} to {damage.highest:,}, "
            values += "and the nearest has the value"
        details = [*sizes, f"{values} {damage.nearest_value}."]
        if damage.reaches_edge:
            details.append("They reach the guard's far end, so other arrays may be damaged.")
        side = "after" if damage.is_past_end else "before"
        self._log.report(
            *(Severity.ERROR, Kind.OUT_OF_BOUNDS_WRITE, where, headline, details, advice),
            arrays=[name] * bool(name),
            topic=(where.op, name, side),
            evidence={"side": side, "elements": damage.count},
        )


_driver = functools.cache(CupyDriver)


def _launches_graph(call: CheckedCall) -> bool:
    return call.place.op == "launch" and "Graph" in map(inert.type_name, call.operands[:1])


def _name(array: Any, call: CheckedCall | None) -> str:
    return call.name_of(array) if call else variable_of(array)


def _extent(name: str, damage: Damage) -> str:
    count = "at least " * damage.reaches_edge + format_count(damage.count, "element")
    side = "past the end" if damage.is_past_end else "before the start"
    return f"{count} {side} of {f'`{name}`' if name else 'an array'}"


def _size(name: str, bands: Bands) -> str:
    shape = f" in the shape {bands.shape}" if bands.shape and len(bands.shape) > 1 else ""
    count = format_count(bands.size, f"{bands.dtype.name} element")
    return f"{f'`{name}`' if name else 'The array'} has {count}{shape}"
