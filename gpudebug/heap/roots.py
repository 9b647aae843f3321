"""Where the search starts: variables, running functions, modules, history and the last error."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from types import FrameType, TracebackType
from typing import Any

from gpudebug.analysis.diagnosis.holders import PYPLOT
from gpudebug.cells import cell_name
from gpudebug.heap import figures, inert
from gpudebug.store.filenames import OWN_FOLDER, is_user_file

UNDERSCORES = ("_", "__", "___")
LAST_ERROR_NAMES = ("last_exc", "last_value", "last_traceback", "last_type")
_NUMBERED_OUTPUT = re.compile(r"_(\d+)")


class Tier(IntEnum):
    """An object belongs to the first tier that reaches it."""

    VARIABLE = 0  # the user's globals, and the locals of their running functions
    MODULE = 1  # modules' globals, and the locals of libraries' running functions
    HISTORY = 2
    TRACEBACK = 3
    LIBRARY_CACHE = 4  # one that a release may clear, such as CuPy's FFT plans
    RECORDING = 5  # gpudebug's own tables
    OUTSIDE = 6  # held by C code, or by something else that is no Python object
    GARBAGE = 7


RELEASABLE = (Tier.HISTORY, Tier.TRACEBACK, Tier.LIBRARY_CACHE, Tier.GARBAGE)


@dataclass(frozen=True, eq=False)
class Root:
    """A named starting point of the search, such as a variable or `Out[3]`."""

    label: str
    value: Any
    tier: Tier
    # A fence keeps earlier tiers out. Without it every function would lead, through its globals,
    # to `Out`. Only the user's variables cross a soft one: they may hold the last error too.
    fence: str = ""  # "", "soft" or "hard"
    named: bool = True  # worth telling as one of several holders
    library: bool = False
    opaque: bool = False  # its label is the whole path


def find_shell() -> Any:
    kinds = inert.loaded("IPython.core.interactiveshell", "InteractiveShell")
    return kinds[0].instance() if kinds and kinds[0].initialized() else None


def roots(namespace: dict[str, Any] | None, error: BaseException | None) -> list[Root]:
    """`namespace` is globals to search besides the notebook's; `error` is on its way up."""
    shell = find_shell()
    own = [shell.user_ns, shell.user_global_ns] if shell else [vars(sys.modules["__main__"])]
    namespaces = {id(names): names for names in [*own, namespace] if names is not None}
    found = []
    for names in namespaces.values():
        for name, value in list(dict.items(names)):
            if type(name) is str and not (shell and is_history(shell, name, value)):
                found.append(Root(name, value, Tier.VARIABLE))
    found += _running_functions()
    for name, names in inert.module_dicts().items():
        if id(names) not in namespaces:
            file = names.get("__file__")
            library = type(file) is str and not is_user_file(file)
            found.append(_hidden(name, names, Tier.MODULE, library))
    found += _open_figures()
    if shell:
        found += _shell(shell)
    found += [_hidden("globals()", names, Tier.HISTORY) for names in namespaces.values()]
    return found + list(_last_error(shell, error))


def is_history(shell: Any, name: str, value: Any) -> bool:
    """Whether IPython bound this name. In `for _ in batches`, the user did."""
    if name in UNDERSCORES:
        kept = getattr(shell.displayhook, name, None)
    elif number := _NUMBERED_OUTPUT.fullmatch(name):
        kept = outputs(shell).get(int(number[1]))
    else:
        return False
    return value is kept or value is shell.user_ns_hidden.get(name)


def outputs(shell: Any) -> dict[int, Any]:
    found: dict[int, Any] = shell.history_manager.output_hist if shell.history_manager else {}
    return found


def error_holders(shell: Any) -> list[Any]:
    """IPython's traceback formatters, and the debugger that `%debug` leaves on one."""
    formatters = [getattr(shell, name, None) for name in ("InteractiveTB", "SyntaxTB")]
    return [formatter for formatter in formatters if formatter is not None]


def cell_of(traceback: TracebackType | None) -> str:
    """ "In[7]" for an error that came out of that cell, else ""."""
    for entry in _entries(traceback):
        if name := cell_name(entry.tb_frame.f_code.co_filename):
            return name
    return ""


def _hidden(label: str, value: Any, tier: Tier, library: bool = False) -> Root:
    return Root(label, value, tier, fence="hard", named=False, library=library)


def _running_functions() -> Iterator[Root]:
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame:
            code = frame.f_code
            if not code.co_filename.startswith(OWN_FOLDER):
                user = is_user_file(code.co_filename)
                tier = Tier.VARIABLE if user else Tier.MODULE
                for name, value in inert.frame_variables(frame):
                    yield Root(
                        f"{code.co_name}(): {name}", value, tier, named=user, library=not user
                    )
            frame = frame.f_back


def _open_figures() -> Iterator[Root]:
    """The fence is needed because each figure leads, through a callback, to all the others."""
    if managers := figures.managers():
        for number, manager in list(managers.items()):
            label = f"{PYPLOT}[{inert.literal(number)}]"
            yield Root(label, manager, Tier.MODULE, library=True, opaque=True)
        yield _hidden(PYPLOT, managers, Tier.MODULE, library=True)


def _shell(shell: Any) -> Iterator[Root]:
    yield _hidden("get_ipython()", shell, Tier.MODULE, library=True)
    if kernel := getattr(shell, "kernel", None):
        yield _hidden("get_ipython().kernel", kernel, Tier.MODULE, library=True)
    shown = outputs(shell)
    for number, value in list(shown.items()):
        yield Root(f"Out[{inert.literal(number)}]", value, Tier.HISTORY)
    in_out = set(map(id, shown.values()))
    for name, value in [*shell.user_ns.items(), *shell.user_ns_hidden.items()]:
        if type(name) is str and is_history(shell, name, value):
            yield Root(
                name, value, Tier.HISTORY, named=name in UNDERSCORES or id(value) not in in_out
            )
    for name in UNDERSCORES:
        value = getattr(shell.displayhook, name, None)
        yield Root(f"get_ipython().displayhook.{name}", value, Tier.HISTORY, named=False)
    yield _hidden("Out", shown, Tier.HISTORY)
    yield _hidden("get_ipython().user_ns_hidden", shell.user_ns_hidden, Tier.HISTORY)
    yield _hidden("get_ipython().displayhook", shell.displayhook, Tier.HISTORY)
    if result := shell.last_execution_result:
        label = "get_ipython().last_execution_result"
        yield Root(label, result, Tier.HISTORY, fence="soft", named=False)


def _last_error(shell: Any, error: BaseException | None) -> Iterator[Root]:
    starts = [error, *(vars(sys).get(name) for name in LAST_ERROR_NAMES)]
    starts.append(getattr(getattr(shell, "last_execution_result", None), "error_in_exec", None))
    starts += [getattr(holder, "tb", None) for holder in error_holders(shell)]
    seen: set[int] = set()
    label = "last traceback"
    for start in starts:
        pending: list[Any] = [start]
        while pending:
            value = pending.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if inert.is_a(value, BaseException):
                for name in ("__context__", "__cause__", "__traceback__"):
                    pending.append(inert.field(BaseException, name, value))
                if inert.is_a(value, BaseExceptionGroup):
                    pending += inert.field(BaseExceptionGroup, "exceptions", value)
                if value is start and (cell := cell_of(pending[2])):
                    label = f"traceback of {cell}"
                yield Root(f"{label}, error", value, Tier.TRACEBACK, fence="soft", named=False)
            elif inert.is_a(value, TracebackType):
                for entry in _entries(value):
                    function = f"{label}, {entry.tb_frame.f_code.co_name}()"
                    yield Root(function, entry.tb_frame, Tier.TRACEBACK, fence="soft")
                    yield Root(label, entry, Tier.TRACEBACK, fence="soft", named=False)
    for holder in error_holders(shell):
        yield _hidden(label, holder, Tier.TRACEBACK)


def _entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next
