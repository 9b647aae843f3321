"""The saved recording: one zip file of JSON, Parquet and raw blobs (docs/recording-format.md)."""

import errno
import functools
import json
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from gpudebug.errors import FormatError
from gpudebug.store.events import COLUMNS, MAX_EVENTS, Events
from gpudebug.store.files import atomic_write
from gpudebug.store.meta import checked_meta
from gpudebug.store.tables.folded import FOLDS
from gpudebug.store.trace import Bytes, Trace

FORMAT_VERSION = 2
SUFFIX = ".gpudebug"

MAX_MANIFEST_BYTES = 16 << 20
MAX_UNPACKED_BYTES = 64 << 30  # of one table or compressed blob

_MANIFEST, _EVENTS = "gpudebug.json", "events.parquet"
_EVENT_SCHEMA = pa.schema(
    [pa.field(name, pa.from_numpy_dtype(kind), nullable=False) for name, kind in COLUMNS.items()]
)
_DELTA_CODED = ["time_ns", "call_id"]
_EVENTS_PER_GROUP = 1 << 19
_COPY_BYTES = 16 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def save(trace: Trace, path: Path) -> Path:
    with atomic_write(path) as file:
        _write(trace, file)
    return path


def _write(trace: Trace, file: IO[bytes]) -> None:
    """A job is saved as its leading rank, with the others inside it. Loading merges them again."""
    others = dict(trace.ranks)
    trace = others.pop(trace.meta["rank"]) if others else trace
    manifest = {"format": "gpudebug", "version": _least_version(trace), "meta": trace.meta}
    manifest |= {"tables": list(trace.tables), "blobs": list(trace.blobs)}
    manifest |= {"ranks": list(others)} if others else {}
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
        with archive.open(_EVENTS, "w", force_zip64=True) as member:
            _write_events(trace.events, member)
        for name in trace.tables:
            table = trace.stored_table(name)
            with archive.open(f"tables/{name}.parquet", "w", force_zip64=True) as member:
                pq.write_table(table, member, compression="zstd", store_schema=False)
        for rank, other in others.items():
            with archive.open(f"ranks/{rank}{SUFFIX}", "w", force_zip64=True) as member:
                _write(other, member)
        for name in trace.blobs:
            # Tensors stay as they are, so that loading can map them.
            archive.compression = zipfile.ZIP_DEFLATED if name.endswith(".log") else 0
            archive.compresslevel = 1
            blob = trace.blob(name)
            with archive.open(f"blobs/{name}", "w", force_zip64=True) as member:
                for start in range(0, len(blob), _COPY_BYTES):
                    member.write(np.ascontiguousarray(blob[start : start + _COPY_BYTES]).data)


def _least_version(trace: Trace) -> int:
    """A reader of version 1 would take the events that a fold left for all that there were."""
    return 2 if FOLDS.name in trace.tables else 1


def _write_events(events: Events, member: IO[bytes]) -> None:
    with pq.ParquetWriter(
        member,
        _EVENT_SCHEMA,
        compression="zstd",
        use_dictionary=[name for name in COLUMNS if name not in _DELTA_CODED],
        column_encoding=dict.fromkeys(_DELTA_CODED, "DELTA_BINARY_PACKED"),
        write_statistics=False,
        store_schema=False,
    ) as writer:
        for start in range(0, len(events), _EVENTS_PER_GROUP):
            columns = [events.read(name, start, start + _EVENTS_PER_GROUP) for name in COLUMNS]
            writer.write_table(pa.Table.from_arrays(columns, schema=_EVENT_SCHEMA))


def claims(path: Path, head: bytes) -> bool:
    first_name = head[_LOCAL_HEADER.size :]
    by_content = head.startswith(b"PK\3\4") and first_name.startswith(_MANIFEST.encode())
    return by_content or (bool(head) and path.suffix.lower() == SUFFIX)


def read(path: Path) -> Trace:
    """Maps the file. Saving over it or deleting it later does no harm to the mapping."""
    with path.open("rb") as file, _damage_reported(path):
        return unpack(
            np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8), path
        )


def unpack(content: Bytes, name: object, *, with_ranks: bool = True) -> Trace:
    """A saved recording from its bytes. `name` is for messages. A job's ranks are not merged."""
    with _damage_reported(name):
        archive = zipfile.ZipFile(pa.BufferReader(pa.py_buffer(content)))
        manifest = _read_manifest(archive, name)
        member = functools.partial(_read_member, archive, content, name)
        tables = {
            table: functools.partial(
                _read_table, _open_parquet(member(f"tables/{table}.parquet")), name
            )
            for table in manifest["tables"]
        }
        blobs = {
            blob: functools.cache(
                functools.partial(member, archive.getinfo(f"blobs/{blob}").filename)
            )
            for blob in manifest["blobs"]
        }
        events = _open_events(_open_parquet(member(_EVENTS)), name)
        trace = Trace(manifest["meta"], events, tables, blobs)
        if not (with_ranks and manifest.get("ranks")):
            return trace
        ranks = {
            rank: unpack(member(f"ranks/{rank}{SUFFIX}"), name, with_ranks=False)
            for rank in manifest["ranks"]
        }
        return replace(trace, ranks={trace.meta["rank"]: trace, **ranks})


@contextmanager
def _damage_reported(name: object) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except MemoryError:
        raise FormatError(f"{name} does not fit in this process's memory.") from None
    except (
        *(zipfile.BadZipFile, zlib.error, struct.error, pa.ArrowException),
        *(EOFError, KeyError, OSError, OverflowError, RuntimeError, TypeError, ValueError),
    ) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise FormatError(
                f"{name} cannot be mapped into this process. Raise its limit on memory (ulimit -v)."
            ) from None
        raise FormatError(
            f"{name} is damaged or cut short ({error}). Copy or save it again."
        ) from error


def _read_manifest(archive: zipfile.ZipFile, name: object) -> dict[str, Any]:
    if archive.getinfo(_MANIFEST).file_size > MAX_MANIFEST_BYTES:
        raise ValueError("its manifest is past the limit of 16 MiB")
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["version"] > FORMAT_VERSION:
        raise FormatError(
            f"{name} has format version {manifest['version']}, and this gpudebug reads up to "
            f"{FORMAT_VERSION}. Upgrade gpudebug to open it."
        )
    return {**manifest, "meta": checked_meta(manifest["meta"])}


def _read_member(archive: zipfile.ZipFile, content: Bytes, name: object, member: str) -> Bytes:
    with _damage_reported(name):
        info = archive.getinfo(member)
        if info.compress_type != zipfile.ZIP_STORED:
            if info.file_size > MAX_UNPACKED_BYTES:
                raise ValueError(f"{member} unpacks past the limit of 64 GiB")
            return np.frombuffer(archive.read(info), np.uint8)
        start = info.header_offset + _LOCAL_HEADER.size
        start += sum(_LOCAL_HEADER.unpack_from(content.data, info.header_offset))
        stored = content[start : start + info.file_size]
        if zlib.crc32(stored.data) != info.CRC:
            raise ValueError(f"{member} fails its checksum")
        return stored


def _open_parquet(content: Bytes) -> pq.ParquetFile:
    # A copy: reading a mapping of a file that was since cut short would kill the process.
    parquet = pq.ParquetFile(pa.py_buffer(content.tobytes()))
    if parquet.metadata.num_rows * parquet.metadata.num_columns * 8 > MAX_UNPACKED_BYTES * 2:
        raise ValueError("a table unpacks past the limit")
    return parquet


def _read_table(parquet: pq.ParquetFile, name: object) -> pa.Table:
    with _damage_reported(name):
        return parquet.read(use_threads=False)


def _open_events(parquet: pq.ParquetFile, file_name: object) -> Events:
    groups = [parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups)]
    bounds = np.cumsum([0, *groups]).tolist()
    if bounds[-1] > MAX_EVENTS:
        raise ValueError(f"it claims more than {MAX_EVENTS:,} events")

    def read_column(name: str, start: int, stop: int) -> NDArray[Any]:
        column = np.empty(stop - start, COLUMNS[name])
        with _damage_reported(file_name):
            for group, first in enumerate(bounds[:-1]):
                low, high = max(start, first), min(stop, bounds[group + 1])
                if low < high:
                    values = parquet.read_row_group(group, [name], use_threads=False)[name]
                    if values.null_count:
                        raise ValueError(f"some events have no {name}")
                    numbers = values.cast(_EVENT_SCHEMA.field(name).type).to_numpy()
                    column[low - start : high - start] = numbers[low - first : high - first]
        return column

    return Events(bounds[-1], read_column)
