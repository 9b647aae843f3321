"""Writing a file so that it is either whole or not there."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gpudebug.errors import StorageError
from gpudebug.store.inputs import check_is_no_input


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Whatever was at `path` stays until the new content is complete."""
    check_is_no_input(path)
    target = path.resolve()
    partial = target.with_name(f".{target.name[:200]}.{secrets.token_hex(4)}.partial")
    with storage_errors(f"Cannot write {path}"):
        file = partial.open("xb")
        try:
            with file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def storage_errors(what: str) -> Iterator[None]:
    """Turns the system's error into ours, which begins with `what`."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"{what}: {error.strerror or error}.") from error
