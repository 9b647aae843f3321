"""Keeps a command from writing over what it reads, under whatever name or link."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from gpudebug.errors import UsageError

_Identity = tuple[int, int]
_spared: ContextVar[Callable[[], dict[_Identity, Path]]] = ContextVar("spared", default=dict)


def code_files(meta: Mapping[str, Any]) -> list[Path]:
    """The script and the notebook that a recording was made of."""
    paths = (Path(meta.get(key, "")) for key in ("filename", "notebook"))
    return [path for path in paths if path.is_absolute()]


@contextmanager
def sparing(inputs: Iterable[Path]) -> Iterator[None]:
    """In this block, `atomic_write` refuses these files. Writers derive names of their own."""
    token = _spared.set(functools.cache(lambda: _by_identity(inputs)))
    try:
        yield
    finally:
        _spared.reset(token)


def check_is_no_input(output: Path, inputs: Iterable[Path] | None = None) -> None:
    """The default for `inputs` is those of the enclosing `sparing`."""
    if not (identity := _identity(output)):
        return
    if found := (_spared.get()() if inputs is None else _by_identity(inputs)).get(identity):
        alias = "" if found.absolute() == output.absolute() else f" {found}"
        raise UsageError(f"Writing {output} would overwrite the input{alias}. Pick another name.")


def _by_identity(paths: Iterable[Path]) -> dict[_Identity, Path]:
    return {identity: path for path in paths if (identity := _identity(path))}


def _identity(path: Path) -> _Identity | None:
    try:
        # Resolved as `atomic_write` does, which accepts "missing/../name".
        status = Path(os.path.realpath(path)).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
