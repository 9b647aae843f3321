"""The private folder in which recordings live until they are saved.

Two lock files say what a recording's folder is doing, and the kernel releases them when a process
dies: `writing.lock` is held by the session that writes it, and `using.lock` by whoever has it open.
"""

import fcntl
import json
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from gpudebug.errors import UsageError
from gpudebug.units import parse_bytes

META = "meta.json"
DEFAULT_MAX_BYTES = "4GiB"
MAX_FINISHED = 20

_WRITING, _USING = "writing.lock", "using.lock"
_SETTLED_AFTER_S = 60  # a younger folder with no metadata is still being set up
_writers: "weakref.WeakSet[Entry]" = weakref.WeakSet()


class Entry:
    """One recording's folder, safe from eviction while this object lives."""

    def __init__(self, path: Path, *, writing: bool = False) -> None:
        self.path = path
        weakref.finalize(self, os.close, _lock(path / _USING, fcntl.LOCK_SH)).atexit = False
        self._writing = _lock(path / _WRITING, fcntl.LOCK_EX) if writing else None
        if writing:
            _writers.add(self)

    def is_running(self) -> bool:
        return _is_held(self.path / _WRITING)

    def finish(self) -> None:
        if self._writing is not None:
            os.close(self._writing)
        self._writing = None

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def mention(self) -> bool:
        """Marks the folder as mentioned to the user.

        Returns True only the first time, in any process.
        """
        try:
            (self.path / "mentioned").touch(exist_ok=False)
        except OSError:
            return False
        return True


def root() -> Path:
    chosen = os.environ.get("GPUDEBUG_CACHE_DIR")
    base = (
        Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("gpudebug")
    )
    return base / "recordings"


def create_entry() -> Entry:
    root().mkdir(mode=0o700, parents=True, exist_ok=True)
    evict()
    return Entry(Path(tempfile.mkdtemp(prefix=f"{time.time_ns()}-", dir=root())), writing=True)


def unfinished(*, of_workers: bool = False) -> Iterator[Entry]:
    """The recordings that dead processes left, newest first.

    Those of Dask workers belong to their client's recording, so they are listed apart, with
    `of_workers`.
    """
    for path in reversed(_folders()):
        meta = _read_meta(path)
        abandoned = meta.get("status") == "running" and not _is_held(path / _WRITING)
        if abandoned and ("dask_worker" in meta) == of_workers:
            with suppress(OSError):
                yield Entry(path)


def evict() -> None:
    """Removes the oldest recordings while the cache is over its limits.

    Finished ones go first, and one that is in use is never removed.
    """
    try:
        max_bytes = parse_bytes(os.environ.get("GPUDEBUG_CACHE_MAX_BYTES") or DEFAULT_MAX_BYTES)
    except ValueError as error:
        raise UsageError(f"GPUDEBUG_CACHE_MAX_BYTES: {error}.") from None
    sizes = {path: _size(path) for path in _folders()}
    crashed = [path for path in sizes if _read_meta(path).get("status") == "running"]
    finished = [path for path in sizes if path not in crashed]
    total, surplus = sum(sizes.values()), len(finished) + 1 - MAX_FINISHED
    # The latest crash is kept whatever its size, since the user may want to recover it.
    dead = [path for path in crashed if not _is_held(path / _WRITING)]
    for path in finished + dead[:-1]:
        if (total > max_bytes or (surplus > 0 and path in finished)) and _remove_if_idle(path):
            total, surplus = total - sizes[path], surplus - 1


def _folders() -> list[Path]:
    """Oldest first. Only folders named as `create_entry` names them."""
    return sorted(path for path in root().glob(f"{'[0-9]' * 19}-*") if path.is_dir())


def _read_meta(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((path / META).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def _size(path: Path) -> int:
    total = 0
    for parent, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_blocks * 512
    return total


def _remove_if_idle(path: Path) -> bool:
    try:
        if not (path / META).exists() and time.time() - path.stat().st_mtime < _SETTLED_AFTER_S:
            return False
        if any(path.rglob("*.gpudebug")):  # somebody saved a recording in here
            return False
        held = _lock(path / _USING, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    shutil.rmtree(path, ignore_errors=True)
    os.close(held)
    return True


def _lock(path: Path, mode: int) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, mode)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _is_held(path: Path) -> bool:
    try:
        os.close(_lock(path, fcntl.LOCK_SH | fcntl.LOCK_NB))
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def _let_go_in_child() -> None:
    """Drops the locks in a forked child, which would make a dead recording look alive."""
    for entry in list(_writers):
        entry.finish()


os.register_at_fork(after_in_child=_let_go_in_child)
