"""Where this process runs, so that a recording can be matched with its notebook."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from gpudebug.heap.roots import find_shell


def whereabouts() -> dict[str, str]:
    """`host`, `folder`, and in a kernel `kernel` and `notebook`, as far as they are known."""
    found = {"host": socket.gethostname()}
    with suppress(OSError):  # the folder has been deleted
        found["folder"] = str(Path.cwd())
    shell = find_shell()
    if kernel := getattr(shell, "kernel", None):
        # A restart keeps the connection file, even if the notebook has been renamed.
        connection = getattr(getattr(kernel, "parent", None), "connection_file", "")
        notebook = shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
        found |= {"kernel": Path(connection).name, "notebook": notebook or ""}
    return {
        key: value.encode(errors="backslashreplace").decode()
        for key, value in found.items()
        if value and isinstance(value, str)
    }
