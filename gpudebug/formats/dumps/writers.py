"""Exports the tensors whose values were kept: as `.npy`, `.npz` or DumpData."""

import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from gpudebug.errors import FormatError, StorageError, UsageError
from gpudebug.formats.dumps.container import TensorType, encode_header
from gpudebug.progress import Progress
from gpudebug.store.files import atomic_write
from gpudebug.store.tables.tensors import parse_shape, records, tensor_listing
from gpudebug.store.tensors.arrays import HOW_TO_KEEP, row_array, tensor_title
from gpudebug.store.tensors.dtypes import parse_dtype
from gpudebug.store.tensors.pieces import pieces
from gpudebug.store.trace import Trace

Row = dict[Any, Any]
MAX_SLOTS = 100_000  # each earlier slot takes an entry in a DumpData header
_NAME_CHARACTERS = 80  # two of these fit a file name with room to spare
_NOT_KEPT: TensorType = ("float32", (0,))


def write_npz(trace: Trace, path: Path) -> list[Path]:
    named = _named(_kept_rows(trace))
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, row in Progress(named.items(), "Exporting", unit=" tensors"):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_array(trace, row, member)
    return [path]


def write_npy(trace: Trace, path: Path) -> list[Path]:
    named = _named(_kept_rows(trace))
    writers = {f"{name}.npy": partial(_write_array, trace, row) for name, row in named.items()}
    return _write_files(path, dict(writers))


def write_dumpdata(trace: Trace, path: Path) -> list[Path]:
    rows = _kept_rows(trace)
    calls: dict[int, list[Row]] = {}
    for row in rows.values():
        calls.setdefault(row["call_id"], []).append(row)
    several_ranks = len({row["rank"] for row in rows.values()}) > 1
    started_us = trace.meta.get("started_ns", 0) // 1000 or 10**15  # a stamp has 16 digits
    writers: dict[str, Callable[[IO[bytes]], None]] = {}
    for task, call in enumerate(calls.values()):
        first = call[0]
        stamp_us = started_us + first["time_ns"] // 1000
        name = first["module"] or first["op"]
        folder = f"rank_{first['rank']}/" if several_ranks else ""
        # Only dumps get a folder per step. A capture counts steps for each call site, so such
        # folders would break up its order.
        if first["file"]:
            folder += f"{first['step']}/"
        file_name = f"{folder}{_safe(first['op'])}.{_safe(name)}.{task}.0.{stamp_us}"
        writers[file_name] = partial(_write_dump, trace, call, name, stamp_us)
    return _write_files(path, writers)


def _kept_rows(trace: Trace) -> dict[Any, Row]:
    listing = tensor_listing(trace)
    kept = listing[listing["blob"] != ""]
    if kept.empty:
        raise UsageError(f"This recording holds no tensor values to export. {HOW_TO_KEEP}")
    return {row["label"]: row for row in records(kept)}


def _named(rows: dict[Any, Row]) -> dict[str, Row]:
    """`<label>.<op>.<io>.<slot>`, which the reader knows; a plain array keeps its own name."""
    uses = Counter(_safe(row["op"]) for row in rows.values())
    width = len(str(max(rows)))
    named = {}
    for label, row in rows.items():
        name = _safe(row["op"])
        plain = row["file"] and not row["module"] and (row["io"], row["slot"]) == ("output", 0)
        if not plain or uses[name] > 1:
            name = f"{label:0{width}d}.{name}.{row['io']}.{row['slot']}"
        named[name] = row
    return named


def _safe(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name).encode()[-_NAME_CHARACTERS:].decode(errors="ignore") or "_"


def _write_files(path: Path, writers: dict[str, Callable[[IO[bytes]], None]]) -> list[Path]:
    """One file goes to `path`; several go into a folder of that name."""
    if len(writers) == 1 and path.suffix and not path.is_dir():
        targets = dict(zip([path], writers.values(), strict=True))
    else:
        targets = {path / name: write for name, write in writers.items()}
        _make_folders(path, set(targets))
    for target, write in Progress(targets.items(), "Exporting", unit=" files"):
        with atomic_write(target, durable=False) as file:
            write(file)
    return list(targets)


def _make_folders(root: Path, targets: set[Path]) -> None:
    if root.is_file():
        raise UsageError(f"{root} is a file, and this export needs a folder for its files.")
    others = (file for file in root.rglob("[!.]*") if file.is_file() and file not in targets)
    if other := next(others, None):
        raise UsageError(
            f"{root} already holds {other.name}, which would be loaded along with this export. "
            "Name a new or empty folder."
        )
    try:
        root.mkdir(exist_ok=True)
        for folder in {target.parent for target in targets}:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot write {root}: {error.strerror or error}.") from error


def _write_array(trace: Trace, row: Row, file: IO[bytes]) -> None:
    array = row_array(trace.blobs, row)
    if array.dtype.type.__module__ != "ml_dtypes":
        # Given a real file, NumPy writes to it from C, and then does not say why a write failed.
        npy_format.write_array(SimpleNamespace(write=file.write), array, allow_pickle=False)
        return
    # .npy cannot name bfloat16 or float8. float32 holds each of their values exactly.
    header = {"descr": "<f4", "fortran_order": False, "shape": array.shape}
    npy_format.write_array_header_1_0(file, header)
    for piece in pieces(array):
        file.write(piece.astype("<f4").data)


def _write_dump(trace: Trace, call: list[Row], name: str, stamp_us: int, file: IO[bytes]) -> None:
    rows = {(row["io"], row["slot"]): row for row in call}
    file.write(encode_header(name, _types(rows, "input"), _types(rows, "output"), stamp_us))
    for place in sorted(rows):
        for piece in _raw_pieces(row_array(trace.blobs, rows[place])):
            file.write(piece.data)


def _types(rows: dict[tuple[str, int], Row], io: str) -> list[TensorType]:
    """The header's list of tensors. An empty tensor fills the slot of one that was not kept."""
    types = {slot: _type(row) for (side, slot), row in rows.items() if side == io}
    return [types.get(slot, _NOT_KEPT) for slot in range(max(types, default=-1) + 1)]


def _type(row: Row) -> TensorType:
    try:
        if not 0 <= row["slot"] < MAX_SLOTS:
            raise ValueError(f"the slots go from 0 to {MAX_SLOTS - 1:,}")
        return parse_dtype(row["dtype"]), parse_shape(row["shape"])
    except ValueError as error:
        raise FormatError(f"Cannot export {tensor_title(row)}: {str(error).rstrip('.')}.") from None


def _raw_pieces(array: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    return (np.ascontiguousarray(piece).view(np.uint8) for piece in pieces(array))
