"""Finds the dump files below a folder, and tells what kind each is."""

import csv
import enum
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpudebug.formats import large_file
from gpudebug.formats.dumps import names

MAPPING = "mapping.csv"
MAX_NAMES_BYTES = 256 << 20  # of mapping.csv, and of a file with the execution order
_HEAD_BYTES = 64 << 10


class FileKind(enum.Enum):
    NPY = enum.auto()
    NPZ = enum.auto()
    CONTAINER = enum.auto()  # DumpData
    STATISTICS = enum.auto()  # a CSV file


class DumpFile(NamedTuple):
    path: Path
    name: str  # the full name, if `mapping.csv` says that it was shortened
    kind: FileKind


def by_name(name: str) -> FileKind | None:
    lower = name.lower()
    if lower.endswith((".npy", ".npz")):
        return FileKind.NPY if lower.endswith(".npy") else FileKind.NPZ
    if lower == "statistic.csv":
        return FileKind.STATISTICS
    return FileKind.CONTAINER if names.is_raw_dump_name(name) else None


def by_content(head: bytes) -> FileKind | None:
    if head.startswith(b"\x93NUMPY"):
        return FileKind.NPY
    # The high bytes of a header length are zero; testing them first spares importing protobuf.
    if head[4:8] == bytes(4):
        from gpudebug.formats.dumps.ascend import is_container

        if is_container(head):
            return FileKind.CONTAINER
    from gpudebug.formats.dumps.statistic_csv import has_header

    return FileKind.STATISTICS if has_header(head) else None


def dump_files(root: Path, on_error: Callable[[Path, OSError], None]) -> Iterator[DumpFile]:
    """The dump files below `root`, in natural order.

    Hidden files are left out. Links are followed, but each folder is visited only once.
    """
    waiting, seen = [root], set()
    while waiting:
        folder = waiting.pop()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as scan:
                entries = [entry for entry in scan if not entry.name.startswith(".")]
            entries.sort(key=lambda entry: names.natural_order(entry.name))
            full_names = _full_names(folder)
        except OSError as error:
            on_error(folder, error)
            continue
        waiting += [Path(entry) for entry in reversed(entries) if os.path.isdir(entry)]  # noqa: PTH112
        for entry in entries:
            path, name = folder / entry.name, full_names.get(entry.name, entry.name)
            try:
                if entry.is_file() and (kind := by_name(name) or by_content(_head(path))):
                    yield DumpFile(path, name, kind)
                elif entry.is_symlink() and by_name(name):
                    path.stat()  # reports a broken link
            except OSError as error:
                on_error(path, error)


def check_names_file(path: Path) -> None:
    large_file.check_size(path, MAX_NAMES_BYTES, "Move it away to load the dumps without it.")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _full_names(folder: Path) -> dict[str, str]:
    mapping = folder / MAPPING
    if not mapping.is_file():
        return {}
    check_names_file(mapping)
    with mapping.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        try:
            return {row[0].strip(): row[1].strip() for row in csv.reader(file) if len(row) > 1}
        except csv.Error:  # some other tool's mapping.csv
            return {}
