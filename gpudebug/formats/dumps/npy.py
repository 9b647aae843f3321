"""Lists `.npy` and `.npz` files from their headers.

`numpy.load` refuses MindSpore's bfloat16, and cannot map the members of an `.npz`.
"""

import ast
import struct
import zipfile
import zlib
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from gpudebug.formats.dumps import names
from gpudebug.formats.dumps.found import FileData, Found, FoundTensor
from gpudebug.store.tensors import layouts
from gpudebug.store.tensors.dtypes import dtype_name, parse_dtype
from gpudebug.store.tensors.payload import Payload, file_bytes
from gpudebug.store.trace import Bytes
from gpudebug.units import format_bytes

MAGIC = npy_format.MAGIC_PREFIX
MAX_HEADER_BYTES = 10_000  # NumPy's own limit
MAX_UNPACKED_BYTES = 16 << 30  # of a compressed member

# MindSpore writes `<E2`; `numpy.save` writes the others for ml_dtypes' types (and `|V2` for void).
_FOREIGN_DESCRS = {"<E2": "bfloat16", "<V2": "bfloat16", "<f1": "float8_e5m2"}
_NAMED_DTYPES = {
    "bfloat16": "bfloat16",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e5m2": "float8_e5m2",
}
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)
_LOCAL_HEADER = struct.Struct("<26xHH")


def list_npy(path: Path, name: str, found: Found) -> None:
    with path.open("rb") as file:
        tensor = _tensor(path, name, file, path.stat().st_size)
    tensor.data = FileData(path)
    found.tensors.append(tensor)


def list_npz(path: Path, name: str, found: Found) -> None:
    try:
        archive = zipfile.ZipFile(path)
    except _ZIP_ERRORS as error:
        raise ValueError(f"it is not a whole zip file ({error})") from None
    with archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            try:
                with archive.open(member) as file:
                    tensor = _tensor(path, member.filename, file, member.file_size)
            except (ValueError, *_ZIP_ERRORS) as error:
                found.problems.append((path / member.filename, str(error)))
            else:
                tensor.data = FileData(path, partial(_member_bytes, member))
                found.tensors.append(tensor)


def _tensor(path: Path, name: str, file: IO[bytes], nbytes: int) -> FoundTensor:
    stem = name[:-4] if name.lower().endswith(".npy") else name
    named = names.parse_tensor(stem) or names.TensorName(names.Operator(stem), "output", 0, "", "")
    payload = _parse_header(*_read_header(file), named.dtype)
    if payload.offset + payload.nbytes > nbytes:
        raise ValueError(
            f"it is cut short: {payload.dtype} {payload.shape} takes {payload.nbytes:,} bytes, "
            f"and it has {nbytes - payload.offset:,}"
        )
    if named.layout and not payload.layout:
        payload = replace(payload, layout=named.layout, note=layouts.why_raw(named.layout))
    return FoundTensor(path, named.operator, named.io, named.slot, payload.columns())


def _read_header(file: IO[bytes]) -> tuple[str, int]:
    """The header's text, and where the values start."""
    start = file.read(len(MAGIC) + 2)
    if not start.startswith(MAGIC) or start[-2:-1] not in (b"\1", b"\2", b"\3"):
        raise ValueError("it does not start as an .npy file does" if start else "it is empty")
    width = 2 if start[-2] == 1 else 4
    length = int.from_bytes(file.read(width), "little")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    encoding = "utf-8" if start[-2] == 3 else "latin-1"
    return file.read(length).decode(encoding), len(start) + width + length


@lru_cache(maxsize=4096)
def _parse_header(text: str, offset: int, named_dtype: str) -> Payload:
    try:
        header = ast.literal_eval(text)
        descr, shape, column_major = header["descr"], header["shape"], header["fortran_order"]
        valid = isinstance(shape, tuple) and all(type(n) is int and n >= 0 for n in shape)
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        valid = False
    if not valid or not layouts.is_possible(shape):
        raise ValueError("its .npy header is damaged")
    spelling = _NAMED_DTYPES.get(named_dtype.lower().replace("_", ""))
    is_widened = descr == "<f4"  # msaccucmp and older MindSpore write bfloat16 so
    if spelling is None or is_widened:
        spelling = _FOREIGN_DESCRS.get(str(descr), str(descr))
    dtype = parse_dtype(spelling)
    note = ""
    if dtype.type is np.void and not dtype.names:
        note = f"raw: the file gives its dtype only as {descr}; view it as the type that it was"
    if column_major and len(shape) > 1:
        stored = shape[::-1]
        return Payload(dtype_name(dtype), shape, offset, layouts.COLUMN_MAJOR, stored, note=note)
    return Payload(dtype_name(dtype), shape, offset, note=note)


def _member_bytes(member: zipfile.ZipInfo, path: Path) -> Bytes:
    if member.compress_type == zipfile.ZIP_STORED:
        return file_bytes(path, _checked_start(member, path), member.file_size)
    if member.file_size > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{member.filename} unpacks to more than {format_bytes(MAX_UNPACKED_BYTES)}, which is "
            "the limit; save it without compression"
        )
    try:
        with zipfile.ZipFile(path) as archive:
            return np.frombuffer(archive.read(member), np.uint8)
    except _ZIP_ERRORS as error:
        raise ValueError(f"{member.filename} is damaged ({error})") from None


@lru_cache(maxsize=256)
def _checked_start(member: zipfile.ZipInfo, path: Path) -> int:
    """Where an uncompressed member starts. Mapping it bypasses zipfile, and so its checksum."""
    local = file_bytes(path, member.header_offset, _LOCAL_HEADER.size)
    start: int = member.header_offset + len(local) + sum(_LOCAL_HEADER.unpack(local.data))
    if zlib.crc32(file_bytes(path, start, member.file_size).data) != member.CRC:
        raise ValueError(f"{member.filename} is damaged (it fails its checksum)")
    return start
