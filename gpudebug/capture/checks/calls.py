"""How a check sees a call of the user's, before and after it runs."""

import ast
import enum
import functools
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinMethodType, FrameType, MethodWrapperType
from typing import Any, NamedTuple

from gpudebug.capture.calls import _taps, effects
from gpudebug.capture.calls.callees import classify
from gpudebug.capture.calls.codes import Action
from gpudebug.capture.calls.device import Cuda
from gpudebug.capture.calls.memory import is_device_array
from gpudebug.capture.calls.syntax import SiteInfo
from gpudebug.capture.checks.log import CheckLog, Where
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors import places, wording
from gpudebug.capture.tensors.places import Place
from gpudebug.capture.tensors.user_frames import user_frame
from gpudebug.cuda_errors import sticky_raised
from gpudebug.errors import GpudebugError
from gpudebug.heap import inert
from gpudebug.log import get_logger
from gpudebug.store.calls import Form, Target

MAX_FAULTS = 20  # of one check, before it is given up
# These only pass a call on: `partial(cupy.take, a)` and `a.__getitem__`. They are not traced.
WRAPPERS = (functools.partial, MethodWrapperType)


class When(enum.IntFlag):
    """Which of the calls at a place a check is shown. The taps tell them apart in C."""

    NEVER = 0
    ALWAYS = 1
    GIVEN_DEVICE_ARRAYS = 2  # a CuPy array is an operand, or is in a list or tuple that is one
    GIVEN_ARRAY_KEY = 4  # in `a[key]`, `a` is a CuPy array and `key` more than numbers and slices


class LibraryCall(NamedTuple):
    """What an array library is asked to do. A method's receiver is the first of `args`."""

    target: Target
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(slots=True)
class CheckedCall:
    """A call that is about to run, or has just run. It keeps its operands alive."""

    place: Place
    call_id: int | None  # of the logged call that it is, or that it runs beneath
    function: Any  # None for an operator, an item or an attribute
    operands: list[Any]  # with the receiver first, if `place.has_receiver`; keywords' values last
    keywords: tuple[str, ...]
    is_traced: bool  # false for foreign code, such as a Numba kernel

    @property
    def args(self) -> list[Any]:
        return self.operands[: len(self.operands) - len(self.keywords)]

    @property
    def kwargs(self) -> dict[str, Any]:
        values = self.operands[len(self.operands) - len(self.keywords) :]
        return dict(zip(self.keywords, values, strict=True))

    @property
    def where(self) -> Where:
        place, info = self.place, self.place.info
        op = place.op
        if place.target.name == "__call__" and self.operands:  # kernels of a type share a place
            op = places.identify(place.target, self.function, self.operands[0])[0]
        lines = info.first_line, info.last_line
        return Where(
            place.filename, info.lineno, op, self.call_id, place.wording, lines, place.scopes
        )

    @property
    def expression(self) -> str:
        """As the user wrote it, or else the name of the call."""
        return self.place.wording().expression or self.where.op

    def unwrapped(self) -> LibraryCall | None:
        """The call itself if it is traced, or the one on CuPy's arrays behind `WRAPPERS`."""
        function, args, kwargs = self.function, self.args, self.kwargs
        if self.is_traced:
            return LibraryCall(self.place.target, args, kwargs)
        if type(function) not in WRAPPERS:
            return None
        while type(function) is functools.partial:
            args, kwargs = [*function.args, *args], function.keywords | kwargs
            function = function.func
        if type(function) in (MethodWrapperType, BuiltinMethodType) and is_device_array(
            receiver := function.__self__
        ):
            return LibraryCall(Target(Form.METHOD, function.__name__), [receiver, *args], kwargs)
        if not any(map(is_device_array, effects.leaves([args, kwargs]))):
            return None
        callee = classify(function)
        if not callee.target or callee.action not in (Action.TRACED, Action.IF_GIVEN_ARRAYS):
            return None
        receivers = [getattr(function, "__self__", function)] * callee.takes_self
        return LibraryCall(callee.target, [*receivers, *args], kwargs)

    def name_of(self, value: Any) -> str:
        """What the user wrote for an operand or an item of one; or its variable; or ""."""
        place = self.place
        source = wording.parsed(place.sources.text(place.path))
        node = source.node_at(place.info.span)
        is_step_of_loop = place.target.form is Form.GETITEM and not place.info.is_subscript
        nodes = wording.operands_of(node, place.has_receiver) if node else []
        for written, given in _paired([] if is_step_of_loop else nodes, self.operands):
            if given is value:
                return source.text(written)
        if self.operands and value is self.operands[-1] and place.target.form is Form.SETITEM:
            return "".join(place.wording().operands[2:]) or variable_of(value)
        return variable_of(value)


def _paired(nodes: list[ast.expr], values: Any) -> Iterator[tuple[ast.expr, Any]]:
    for node, value in zip(nodes, values, strict=False):
        yield node, value
        is_display = isinstance(node, ast.Tuple | ast.List) and type(value) in (tuple, list)
        items = getattr(node, "elts", []) if is_display else []
        if ast.Starred not in map(type, items):
            yield from _paired(items, value if items else ())


def variable_of(value: Any) -> str:
    """A variable that holds this very object where the user's code is running, or ""."""
    if not (frame := user_frame(sys._getframe())):
        return ""
    variables = [*inert.frame_variables(frame), *list(frame.f_globals.items())]
    names = [name for name, held in variables if held is value and isinstance(name, str)]
    return min(names, key=lambda name: name.startswith("_"), default="")


class CallCheck:
    """A check of calls. `Inspector.add` takes it.

    Its methods run in the user's thread, with allocations muted and tracing paused. An error in
    one becomes a note, unless it is a `GpudebugError`, which is raised in the user's frame.
    """

    def wants(self, place: Place, function: Any) -> When:
        """Asked once for each place, with the callable of its first call."""
        return When.NEVER

    def before(self, call: CheckedCall) -> Any:
        """Anything but None has `after` called with it."""

    def after(self, call: CheckedCall, state: Any, result: Any) -> None:
        """Not called if the call raises."""


_Inspection = tuple[CheckedCall, list[tuple[CallCheck, Any]]]


class Inspector:
    """Passes calls from the taps to the checks that want them. The `Tracer` starts it."""

    def __init__(self, session: SessionWriter, log: CheckLog, cuda: Cuda) -> None:
        self.cuda = cuda
        self.has_started = False
        self._session = session
        self._log = log
        self._lock = threading.Lock()
        self._checks: list[CallCheck] = []
        self._places: list[tuple[Place, list[tuple[CallCheck, int]]]] = []
        self._targets: Mapping[int, Target] | None = None
        self._faults: Counter[CallCheck] = Counter()

    def add(self, check: CallCheck) -> None:
        self._checks.append(check)
        self.renew()

    def remove(self, check: CallCheck) -> None:
        self._checks = [each for each in self._checks if each is not check]
        self.renew()

    def start(self, targets: Mapping[int, Target]) -> None:
        """`targets` is the tracer's, by the numbers that the taps know."""
        self._targets, self.has_started = targets, True
        self.renew()

    def stop(self) -> None:
        self._targets = None
        _taps.inspect_with(None)

    def renew(self) -> None:
        """Has each place asked about again, as when a check's `wants` would answer otherwise."""
        if self._targets is not None:
            if array_type := getattr(sys.modules.get("cupy"), "ndarray", None):
                _taps.set_device_array_type(array_type)
            _taps.inspect_with(self)

    # The taps call the methods from here on.

    def place(
        self,
        info: SiteInfo,
        frame: FrameType,
        target: int,
        function: Any,
        first: Any,
        has_receiver: int,
    ) -> tuple[int, int]:
        """Its id, and which of its calls any check wants."""
        if not self._checks or self._targets is None:
            return 0, When.NEVER
        called, sources = self._targets[target], self._session.sources
        place = places.describe(info, frame, called, function, first, bool(has_receiver), sources)
        wishes = [(check, int(check.wants(place, function))) for check in self._checks]
        wanted = 0
        for _, when in wishes:
            wanted |= when
        with self._lock:
            self._places.append((place, [(check, when) for check, when in wishes if when]))
            return len(self._places) - 1, wanted

    def before(
        self,
        place_id: int,
        circumstances: int,
        call_id: int,
        function: Any,
        operands: list[Any],
        keywords: tuple[str, ...] | None,
        is_traced: int,
    ) -> _Inspection | None:
        place, wishes = self._places[place_id]
        logged_as = None if call_id < 0 else call_id
        call = CheckedCall(place, logged_as, function, operands, keywords or (), bool(is_traced))
        waiting = []
        for check, when in wishes:
            try:
                if when & circumstances and (state := check.before(call)) is not None:
                    waiting.append((check, state))
            except Exception as error:
                if self.failed(error, check):
                    raise
        return (call, waiting) if waiting else None

    def after(self, inspection: _Inspection, result: Any) -> None:
        call, waiting = inspection
        for check, state in waiting:
            try:
                check.after(call, state, result)
            except Exception as error:
                if self.failed(error, check):
                    raise

    def failed(self, error: BaseException, check: CallCheck | None = None) -> bool:
        """Handles an error of a check's, or of ours. Returns whether the user should see it."""
        if isinstance(error, GpudebugError) or not isinstance(error, Exception):
            return True
        if sticky_raised(error):  # of the user's earlier work, and their next call meets it too
            self.cuda.note_error(error)
        elif isinstance(error, MemoryError):
            self._log.leave_out("calls whose check had no memory to work in")
        else:
            get_logger("CAPTURE").debug("Checking a call failed", exc_info=error)
            self._session.note("fault", f"Checking a call failed: {type(error).__name__}: {error}")
            if check:
                self._faults[check] += 1
                if self._faults[check] == MAX_FAULTS:
                    self.remove(check)
        return False
