"""The Python side of the call tracer: all that the taps do not handle in C."""

import errno
import functools
import operator
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from gpudebug.capture.calls import _taps, callees, untapped
from gpudebug.capture.calls.arrays import Arrays
from gpudebug.capture.calls.codes import Action, Admission, Scope
from gpudebug.capture.calls.device import Cuda
from gpudebug.capture.calls.finals import Finals
from gpudebug.capture.calls.functions import Functions
from gpudebug.capture.calls.holders import Holders
from gpudebug.capture.calls.literals import NotCode, dtype_spec
from gpudebug.capture.calls.memory import is_array
from gpudebug.capture.calls.names import LIBRARIES, package_of, type_name
from gpudebug.capture.calls.objects import Objects
from gpudebug.capture.calls.special_calls import OpenCall, SpecialCalls
from gpudebug.capture.calls.syntax import SiteInfo
from gpudebug.capture.calls.watch import Watch
from gpudebug.capture.calls.writer import OverBudget, Writer
from gpudebug.capture.disk_bound import FILE_BYTES
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.errors import GpudebugError
from gpudebug.log import get_logger
from gpudebug.store.calls import (
    CUPY_PACKAGES,
    Call,
    Form,
    Layout,
    Named,
    Opaque,
    Origin,
    Raised,
    Site,
    Target,
)
from gpudebug.store.calls.encoding import DATA_BLOB, FORMAT_VERSION, LOG_BLOB, encode
from gpudebug.store.calls.summary import META_KEY
from gpudebug.store.filenames import is_entered

if TYPE_CHECKING:
    from gpudebug.capture.checks.calls import Inspector
    from gpudebug.capture.tensors.checker import Checker

P = ParamSpec("P")
R = TypeVar("R")
_Answer = tuple[int, int, int, int, bool, bool]  # a `Callee`, with the index of its target
MAX_MESSAGE_CHARACTERS = 2_000
_DEFAULT_ERROR_HANDLING = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}


def _saving(method: Callable[Concatenate["Tracer", P], R]) -> Callable[Concatenate["Tracer", P], R]:
    """Makes a method that writes to the log run in one thread at a time."""

    @functools.wraps(method)
    def locked(self: "Tracer", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self.lock:
            return method(self, *args, **kwargs)

    return locked


class Tracer:
    """Writes one session's call log: each call, and every input that a replay needs to repeat it.

    The taps log the common cases in C. They call the methods of this class, on the user's thread,
    for the rest: a site, callable or type that is new to them, an argument that must be saved, or a
    call that needs special care. The tracer passes that work to its parts, such as `Arrays`,
    `Objects`, `Watch` and `SpecialCalls`. The taps also check each call for the `checker` and show
    it to the `inspector`, if there are any, and go on doing so once the log has closed.

    `CallsProbe` makes a tracer, and only one runs in a process at a time. Its life has three
    stages:

    1. `start` opens the log, switches the taps on, and inserts taps into the user's functions.
    2. While the code runs, the taps call the methods from `failed` onwards. A limit, a full disk or
       a fault of ours closes the log early (`close_log`), and the user's code runs on.
    3. `stop` logs the final values of the variables, closes the log, and gives the user's functions
       their original code back. The tracer is not used again.
    """

    def __init__(
        self, session: SessionWriter, checker: "Checker | None", inspector: "Inspector | None"
    ) -> None:
        self.lock = threading.RLock()
        self._checker = checker
        self._inspector = inspector
        self._session = session
        self._options = options = session.options
        self._writer = Writer(session.blob_path(DATA_BLOB), options.max_saved_bytes, session.disk)
        self._max_calls = min(options.max_calls, 2**31 - 1)
        self.functions = Functions(functools.partial(session.note, "unseen"))
        self._cuda = inspector.cuda if inspector else Cuda(session)
        self._sites: dict[int, Site] = {}
        self._targets: dict[int, Target] = {}
        self._skipped_calls: set[int] = set()
        self._arrays = Arrays(self._writer, self._cuda)
        holders = Holders(self._cuda)
        self._objects = Objects(self._writer, self._arrays, holders, session.namespace)
        parts = self._writer, self._arrays, self._objects, holders
        self._watch = Watch(*parts, self._note_unchecked)
        self._special = SpecialCalls(*parts, self._watch, self._cuda, options.only_checks)
        self._finals = Finals(*parts, self._watch, session.namespace)

    def start(self) -> None:
        path = os.fsencode(self._session.blob_path(LOG_BLOB))
        recorder = self._session.recorder
        _taps.start(self, recorder, path, recorder.origin_ns, self._max_calls)
        if self._checker:
            self._checker.start(self._targets)
        if self._inspector:
            self._inspector.start(self._targets)
        self._arrays.watch_births()
        self._writer.amend(-1, "version", FORMAT_VERSION)
        self._write_environment()
        if (handling := np.geterr()) != _DEFAULT_ERROR_HANDLING:
            settings = tuple((k, v) for k, v in handling.items() if v not in ("call", "log"))
            self._writer.step(Call(-1, Target(Form.FUNCTION, "seterr", "numpy"), (), settings))
        self._special.randomness.start()
        self.functions.start()

    def stop(self, error: BaseException | None) -> None:
        try:
            _taps.close_open_call(error)
            if self._inspector:
                self._inspector.stop()
            _taps.stop_checking()
            _taps.halt()
            self._cuda.note_error(error)
            with self.lock:
                if not self._writer.closed:
                    self._finish_log()
        finally:
            _taps.stop()
            self._writer.close()
            self._special.randomness.stop()
            self.functions.stop()
            # A copy, or Python 3.13.0 empties its counters when it collects the summary.
            self._session.meta[META_KEY] = dict(vars(self._writer.summary))

    def _finish_log(self) -> None:
        try:
            _taps.untraced_code_runs()  # the cell may have ended in untraced code
            self._finals.write(self._special.lost_numbers)
        except OverBudget as error:
            return self.close_log(str(error))
        if names := ", ".join(self._finals.unsaved):
            self._session.note(
                "dropped",
                f"A replay will lack {names}: untraced code made it, and it could not be saved.",
            )
        for reason, unread in () if self._cuda.broken else self._finals.unread.items():
            self._session.note(
                "unseen",
                f"A replay is not checked against {', '.join(unread)}, which could not be read "
                f"{reason}.",
            )
        self._write_environment(self._cuda.names())
        self._writer.amend(-1, "complete", True)
        self._close_file()

    def _close_file(self) -> None:
        if code := _taps.close_log():
            cause = self._session.disk.refusal(code)
            self._session.note("dropped", f"The call log is cut short: {cause}.")

    def _write_environment(self, devices: dict[str, str] | None = None) -> None:
        loaded = {name: getattr(sys.modules.get(name), "__version__", "") for name in LIBRARIES}
        versions = {"python": sys.version.split()[0]} | {k: v for k, v in loaded.items() if v}
        versions |= self._special.installed.versions()
        self._writer.amend(-1, "environment", versions | (devices or {}))

    def close_log(self, reason: str) -> None:
        if not self._writer.closed:
            self._writer.amend(-1, "stopped", reason)
            self._writer.summary.stopped = reason
            self._writer.close()
            self._close_file()

    def _note_unchecked(self) -> None:
        self._session.note(
            "unseen",
            "Large arrays and objects were not checked for writes after every untraced call, which "
            "would have taken too long. Verify the replay.",
        )

    # The taps call the methods from here on.

    def failed(self, error: BaseException) -> bool:
        """Handles an error that a method below raised. Returns whether the user should see it."""
        if isinstance(error, GpudebugError) or not isinstance(error, Exception):
            return True
        _taps.halt()
        if isinstance(error, OverBudget):
            self.close_log(str(error))
        elif isinstance(error, OSError) and error.errno in (
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EFBIG,
        ):
            self.close_log(f"their inputs could not be saved ({error.strerror})")
        elif not self._writer.closed:
            get_logger("CAPTURE").debug("Tracing calls failed", exc_info=error)
            self._session.note("fault", f"Tracing calls failed: {type(error).__name__}: {error}")
            self.close_log("the tracer failed")
        return False

    def full(self) -> None:
        _taps.halt()
        if _taps.call_count() >= self._max_calls:
            self.close_log(f"their number reached {self._max_calls:,} (--max-calls)")
        elif not self._session.disk.spend(FILE_BYTES):
            self.close_log(f"their log would pass {self._session.disk.description}")
        else:
            self.close_log("the log could not be written")

    @_saving
    def count_saved(self, nbytes: int) -> None:
        self._writer.spend(nbytes if nbytes >= 0 else self._writer.bytes_left + 1)

    def kind_of_type(self, kind: type) -> int:
        self.functions.meet(kind)
        return callees.kind_of_type(kind)

    @_saving
    def site(self, info: SiteInfo, frame: FrameType) -> tuple[int, int]:
        """The site's constant, and its operator's. For a variable: whether it is a local one."""
        if info.scope:
            is_global = info.scope == "global"
            return self._writer.constant((info.name, is_global)), not is_global
        filename = self._session.sources.display_name(frame.f_code.co_filename)
        site = Site(
            filename, info.lineno, info.first_line, info.last_line, frame.f_code.co_qualname
        )
        self._sites[index := self._writer.constant(site)] = site
        return index, self._target(Target(Form.OPERATOR, info.name)) if info.name else -1

    def _target(self, target: Target) -> int:
        self._targets[index := self._writer.constant(target)] = target
        return index

    @_saving
    def access_target(self, form: str, name: str | None) -> int:
        if form == "truth":
            return self._target(Target(Form.FUNCTION, "bool", "builtins"))
        return self._target(Target(Form(form), name or form))

    @_saving
    def callee(self, callee: Any) -> _Answer:
        self.functions.make_way_for_torch(callee)
        self.functions.meet(callee)
        if function := callees.users_function(callee):
            if not self.functions.swapping:
                return self._untraced(function)
            if self.functions.is_tapped(function):
                return self._tapped(Scope.SHARED, callee, function)
            # Its code has just changed, so this answer must not be cached.
            if self.functions.adopt(function):
                return self._tapped(Scope.NONE, callee, function)
            self._session.note(
                "unseen",
                f"Calls inside {function.__qualname__} were not traced: its source is missing or "
                "has changed.",
            )
            return self._untraced(function)
        scope, action, target, written, special, takes_self = callees.classify(callee)
        if action is Action.TRACED and target and target.module.startswith(CUPY_PACKAGES):
            self._special.meet_cupy()
        return scope, action, self._target(target) if target else -1, written, special, takes_self

    def _tapped(self, scope: Scope, callee: Any, function: FunctionType) -> _Answer:
        if not (self._session.options.tensors and is_entered(function.__code__.co_filename)):
            return scope, Action.QUIET, -1, 0, False, False
        is_method = callee is not function
        target = Target(Form.METHOD, function.__name__) if is_method else callees.label(function)
        return scope, Action.ONLY_CHECKED, self._target(target), 0, False, is_method

    def _untraced(self, function: FunctionType) -> _Answer:
        return Scope.SHARED, Action.FOREIGN, self._target(callees.label(function)), 0, False, False

    @_saving
    def origin(self, site: int, target: int) -> int:
        """A number for an untraced call, by which its snapshots are put down to it."""
        self._writer.untraced_calls.append(Origin(str(self._targets[target]), self._sites[site]))
        return len(self._writer.untraced_calls) - 1

    @_saving
    def admit(self, site: int, target: int, values: list[Any]) -> Admission:
        return self._special.installed.admit(self._sites[site], self._targets[target], values)

    def audited(self, event: str, arguments: tuple[Any, ...]) -> None:
        self._special.installed.audited(event, arguments)

    def executes(self, arguments: tuple[Any, ...]) -> None:
        """`exec` or `eval` is about to run code, which by then cannot be given taps."""
        if gap := untapped.gap(arguments[0], sys._getframe().f_back, self._session.sources):
            self._session.note("unseen", gap)

    @_saving
    def abandon(self, call: OpenCall) -> None:
        """A guarded call is running the user's code, which is traced in its place."""
        self._special.ended(call, obstacle="a callback")
        self._count_if_skipped(call)
        self._writer.amend(call.id, "finished", True)

    @_saving
    def adopt_function(self, function: FunctionType) -> FunctionType:
        self.functions.adopt(function)
        return function

    @_saving
    def layout_constant(self, described: Any) -> int:
        dtype = np.dtype(described)
        if isinstance(described, type):
            return self._writer.constant(
                (type_name(described), Layout(dtype_spec(dtype), dtype.name))
            )
        return self._writer.constant((dtype_spec(dtype), dtype.name))

    @_saving
    def argument(self, value: Any, info: SiteInfo, position: int) -> bytes | tuple[bytes, str]:
        name = info.operands[position] if 0 <= position < len(info.operands) else ""
        if package_of(type(value)) in CUPY_PACKAGES:
            self._special.meet_cupy()
        self._watch.note_change_on_loan(value)
        try:
            described = self._objects.argument(value, name)
        except NotCode as error:
            label = value.__qualname__ if type(value) is FunctionType else type(value).__qualname__
            return encode(Opaque(label if label.startswith("<") else f"<{label}>")), str(error)
        if isinstance(described, Named) or (isinstance(value, np.dtype) and value.isbuiltin):
            _taps.remember_constant(value, self._writer.constant(described))
        return encode(described)

    @_saving
    def result(self, value: Any, call_id: int) -> bytes:
        made_by = None if call_id in self._skipped_calls else call_id
        if type(value) in (list, dict, set, bytearray) and self._arrays.met_object_arrays:
            _taps.untraced_code_runs()  # it may be an item of one, which plain Python can change
        return encode(self._objects.result(value, made_by))

    @_saving
    def before_untraced(self, keys: list[int]) -> None:
        if not self._writer.closed:
            self._watch.take_fingerprints(keys)

    @_saving
    def check(self, key: int) -> None:
        self._watch.check(key)

    @_saving
    def lend(self, origin: int, arguments: list[Any]) -> None:
        self._watch.lend(self._writer.untraced_calls[origin], arguments)

    @_saving
    def gave_number(self, index: int) -> None:
        origin = self._writer.untraced_calls[index]
        if origin in self._watch.borrowers or origin in self._arrays.reasons:
            self._special.note_number(origin, self._arrays.reasons.get(origin, "untraced code"))

    def indexed_length(self, iterable: Any) -> int:
        """The number of items, if iterating gives the same items as indexing; otherwise -1."""
        if is_array(iterable):
            return int(iterable.shape[0]) if iterable.ndim else -1
        return len(iterable) if isinstance(iterable, tuple) else -1

    def context(self, site: int, manager: Any) -> Any:
        is_manager = hasattr(type(manager), "__enter__") and hasattr(type(manager), "__exit__")
        return _Context(site, manager) if is_manager else manager

    def prepare(
        self,
        call_id: int,
        site: int,
        target_index: int,
        values: list[Any],
        keywords: tuple[str, ...] | None,
        reason: str | None,
        written: list[Any],
        guarded: bool,
    ) -> OpenCall | None:
        target, split = self._targets[target_index], len(values) - len(keywords or ())
        args, kwargs = values[:split], dict(zip(keywords or (), values[split:], strict=True))
        call = OpenCall(call_id, target, self._sites[site], written, reason or "")
        self._before(call, args, kwargs, guarded)
        if target.name == "resize":  # `resize` refuses an array that we also refer to
            call.written = []
        is_on_object = target.form in (Form.SETITEM, Form.METHOD) and target.name != "__call__"
        if guarded and is_on_object and args and not is_array(args[0]):
            self._special.let_go_of(call, args[0])
        return call

    @_saving
    def _before(
        self, call: OpenCall, args: list[Any], kwargs: dict[str, Any], guarded: bool
    ) -> None:
        self._special.before(call, args, kwargs, guarded)
        self._count_if_skipped(call)

    def _count_if_skipped(self, call: OpenCall) -> None:
        if call.skipped and call.id not in self._skipped_calls:
            self._skipped_calls.add(call.id)
            self._writer.summary.skipped[call.skipped] += not self._writer.closed

    @_saving
    def returned(self, call: OpenCall, result: Any) -> bool:
        """Whether a replay leaves the call out."""
        self._special.returned(call, result)
        self._count_if_skipped(call)
        return bool(call.skipped)

    @_saving
    def conclude(self, call: OpenCall, result: Any) -> None:
        self._skipped_calls.discard(call.id)
        self._special.concluded(call, result)

    @_saving
    def raised(
        self, call_id: int, duration_ns: int, error: BaseException | None, call: OpenCall | None
    ) -> None:
        self._cuda.note_error(error, call.launch if call else None)
        self._writer.amend(call_id, "raised", _describe(error))
        self._writer.amend(call_id, "finished", True)
        self._writer.amend(call_id, "duration_ns", duration_ns)
        if call and not call.skipped:
            # Left to run on, a call that was cut short might go on to write files.
            obstacle = "" if isinstance(error, Exception | None) else "it was interrupted"
            self._special.ended(call, obstacle=obstacle)
            self._count_if_skipped(call)
        if call and call.target.name == "end_capture":
            self._special.end_capture()


class _Context:
    """Wraps a context manager so that entering and leaving it are traced.

    Its methods are properties, so that they add no frames to a traceback.
    """

    def __init__(self, site: int, manager: Any) -> None:
        self._enter = _taps.traced_callable(site, manager.__enter__, False)
        self._exit = _taps.traced_callable(site, manager.__exit__, True)

    __enter__ = property(operator.attrgetter("_enter"))
    __exit__ = property(operator.attrgetter("_exit"))


def _describe(error: BaseException | None) -> Raised:
    if error is None:
        return Raised(Named("", "Exception"), "")
    try:
        message = str(error)[:MAX_MESSAGE_CHARACTERS]
    except Exception:
        message = ""
    return Raised(
        Named(type_name(type(error)).module, type(error).__name__),
        message.encode(errors="backslashreplace").decode(),
    )
