"""Keeps the files of a running recording away from the numbers that the user's files get."""

import fcntl
import os
import resource
from contextlib import suppress

# As in native/mapped_log.h, which says why.
_FIRST = 512


def set_aside(descriptor: int) -> int:
    """Moves a descriptor to a high number, if one is free."""
    first = min(_FIRST, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    try:
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, first)
    except OSError:
        return descriptor
    os.close(descriptor)
    return moved


def open_aside(path: str | os.PathLike[str], flags: int, mode: int = 0o600) -> int:
    """`os.open`, and an `opener` for `open`."""
    return set_aside(os.open(path, flags, mode))


def close(descriptor: int) -> None:
    """The user's code may have closed it already."""
    with suppress(OSError):
        os.close(descriptor)
