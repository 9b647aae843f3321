"""Tells whether a library's call reached outside the process, so that no replay may repeat it."""

import os
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpudebug.store.calls import READS_A_FILE, WRITES_A_FILE
from gpudebug.store.filenames import OWN_FOLDER, is_user_file

USES_THE_NETWORK, STARTS_A_PROCESS, PLOTS = "uses the network", "starts a process", "plots"
_PROCESS_EVENTS = (
    *("subprocess.", "webbrowser.", "os.system", "os.exec", "os.fork", "os.kill", "os.spawn"),
    "os.posix_spawn",
)
_HARMLESS_EVENTS = ("os.listdir", "os.scandir", "os.walk", "os.fwalk", "os.putenv", "os.unsetenv")
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/usr/share/", "/dev/null", "/dev/urandom")
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LONGEST_PATH = 4096
_URL = re.compile(r"[\w+:.-]+://")
# Code that only finds out what is installed. The last runs `lscpu` for scikit-learn's first fit.
_LOOKING_AROUND = ("<frozen importlib", "/importlib/metadata/", "/loky/backend/context.py")


def effect_of(event: str, arguments: tuple[Any, ...]) -> str:
    """What one of Python's audit events says about a call, or "" if it is harmless."""
    if event == "open":
        path = (
            os.fsdecode(arguments[0]) if isinstance(arguments[0], str | bytes | os.PathLike) else ""
        )
        if arguments[2] & _WRITING_FLAGS:
            return "" if path == os.devnull else WRITES_A_FILE
        return READS_A_FILE if path and _is_users_data(path) else ""
    if event in _HARMLESS_EVENTS or event == "socket.gethostname":
        return ""
    if event == "os.mkdir" and os.access(arguments[0], os.F_OK):
        return ""
    if event.startswith(_PROCESS_EVENTS):
        return STARTS_A_PROCESS
    if event.startswith("builtins.input"):
        return "reads the keyboard"
    return USES_THE_NETWORK if event.startswith("socket.") else WRITES_A_FILE


def is_incidental(is_calling_thread: bool) -> bool:
    """Whether the running code only looks around, or is a thread of ours or the notebook's."""
    frames = traceback.walk_stack(sys._getframe())
    filenames = [frame.f_code.co_filename for frame, _ in frames]
    if any(part in name for name in filenames for part in _LOOKING_AROUND):
        return True
    outermost = [name for name in filenames if not name.endswith("threading.py")][-1]
    is_background = outermost.startswith(OWN_FOLDER) or "/ipykernel/" in outermost
    return is_background and not is_calling_thread


def names_a_file(texts: Iterable[str]) -> bool:
    """Compiled code opens files without an audit event, so the arguments are looked at too."""
    return any(
        _URL.match(text) or _is_path(text) for text in texts if 1 < len(text) < _LONGEST_PATH
    )


def _is_path(text: str) -> bool:
    """A bare word that happens to name a folder, such as "data", is not taken for it."""
    try:
        exists = Path(text).is_file() or (os.sep in text and Path(text).is_dir())
    except OSError:  # no file could have such a name
        return False
    return exists and _is_users_data(text)


def figures() -> list[object]:
    """A value that changes when something is drawn with pyplot."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    managers = helpers.Gcf.get_all_fig_managers() if helpers else []
    return [
        (manager.num, [len(axes.get_children()) for axes in manager.canvas.figure.axes])
        for manager in managers
    ]


def _is_users_data(path: str) -> bool:
    """A replay may read what was installed with a library. Warnings quote source files."""
    path = os.path.normpath(Path(path).absolute())
    return is_user_file(path) and not path.startswith(_SYSTEM_FOLDERS) and not path.endswith(".py")
