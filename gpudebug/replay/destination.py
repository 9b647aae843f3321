"""Decides whether an export may replace what is at its path: only an untouched replay may go.

A replay carries a checksum of its own code. Running and saving a notebook does not change that.
"""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import xxhash

from gpudebug.errors import UsageError
from gpudebug.replay.data_file import data_path, is_data_file, mark_of
from gpudebug.store.files import storage_errors

SUFFIXES = (".ipynb", ".py")
SIGNATURE = "Replay exported by gpudebug"
CHECKSUM_KEY = "gpudebug_checksum"  # in a notebook's metadata
_CHECKSUM_LINE = "# Checksum "  # a script's second line
_WAY_OUT = "Delete it or pick another name."


def check_destination(path: Path, libraries: Collection[str] = ()) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(
            f"A replay is a notebook or a script: end {str(path)!r} with .ipynb or .py."
        )
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give the name of a file.")
    imported = ("numpy", "cupy", "cupyx", "scipy", "torch", *libraries)
    if path.suffix.lower() == ".py" and path.stem in imported:
        raise UsageError(f"A script named {path.name} would hide that library. Rename it.")
    data = data_path(path)
    with storage_errors(f"Cannot write {path}"):
        if _has_content(path) and (reason := _reason_to_keep(path)):
            raise UsageError(f"{path} {reason}. {_WAY_OUT}")
        if _has_content(data) and not is_data_file(data):
            raise UsageError(f"{data} exists and is not a replay's data as exported. {_WAY_OUT}")


def check_data_is_unshared(path: Path, data: Path, new_mark: str) -> None:
    """A copy of a replay, or a renamed one, still reads the data file of the first name."""
    if not _has_content(data) or (mark := mark_of(data)) == new_mark.encode():
        return
    for other in path.parent.iterdir():
        is_other = other.suffix.lower() in SUFFIXES and other.resolve() != path.resolve()
        if is_other and _is_replay(other):
            text = other.read_bytes()
            if mark in text and data.name.encode() in text:
                raise UsageError(f"{other} needs the data in {data}. Pick another name.")


def signed_script(body: str) -> str:
    # The first two lines hold no text from the recording: Python reads an encoding there.
    return f"# {SIGNATURE}\n{_CHECKSUM_LINE}{_checksum(body)}\n{body}"


def notebook_checksum(cells: list[Any]) -> str:
    """Empty cells do not count, since running the last cell adds one."""
    sources = [(cell["cell_type"], "".join(cell["source"])) for cell in cells]
    return _checksum(json.dumps([pair for pair in sources if pair[1].strip()]))


def _reason_to_keep(path: Path) -> str:
    if not _is_replay(path):
        return "exists and is not a replay"
    edited = "is a replay that has been edited"
    try:
        text = path.read_text(encoding="utf-8")
        if path.suffix.lower() == ".py":
            if _CHECKSUM_LINE in text:
                return "" if text == signed_script(text.split("\n", 2)[-1]) else edited
        elif checksum := (notebook := json.loads(text))["metadata"].get(CHECKSUM_KEY):
            return "" if checksum == notebook_checksum(notebook["cells"]) else edited
    except (ValueError, LookupError, TypeError, AttributeError):
        return edited
    return "is a replay with no checksum, so it may have been edited"


def _is_replay(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(1000)


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _checksum(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())
