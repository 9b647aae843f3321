"""A recording's folder in the cache: what a session writes, read as a Trace at any moment."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import decode_source
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from gpudebug.errors import FormatError
from gpudebug.store import (
    imported,
    journal,
    last_stack,
    library_lines,
    process_samples,
    recorder_files,
    step_rows,
    tensor_rows,
    transfer_rows,
)
from gpudebug.store.cache import META, Entry
from gpudebug.store.event_file import EventFile
from gpudebug.store.filenames import is_user_file
from gpudebug.store.files import atomic_write
from gpudebug.store.merge import merge_traces
from gpudebug.store.meta import checked_meta
from gpudebug.store.schema import Schema
from gpudebug.store.tables.context import LIBRARY_LINES, SOURCES
from gpudebug.store.tables.endings import DEATHS, LAST_STACK
from gpudebug.store.tables.memory import LANES, POOLS, RESERVED, STACKS
from gpudebug.store.tables.process import PROCESS_SAMPLES
from gpudebug.store.tables.tensors import TENSORS
from gpudebug.store.tables.training import STEPS
from gpudebug.store.tables.transfers import TRANSFERS
from gpudebug.store.trace import Trace, map_file

T = TypeVar("T")

LAYOUT = 1

# Journals that reading turns into the proper tables. Pool ids here are the process's own.
POOL_UPDATES = Schema("pool_updates", pool_id="int64", **POOLS.columns)
FILES = Schema("files", path="str", filename="str", user="bool")

_CELLS = "cells.json"
_UNKNOWN_POOL = dict.fromkeys(("device", "allocator", "memory", "pool"), "unknown")


def blob_path(folder: Path, name: str) -> Path:
    path = folder / "blobs" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_meta(folder: Path, meta: dict[str, Any]) -> None:
    with atomic_write(folder / META, durable=False) as file:
        file.write(json.dumps({**meta, "layout": LAYOUT}).encode())


def write_cells(
    folder: Path, cells: dict[str, tuple[str, str]], fits: Callable[[int], bool]
) -> None:
    """Compiled file name -> (label, source), kept only until the recording finishes."""
    if cells and fits(len(text := json.dumps(cells))):
        (folder / _CELLS).write_text(text)


def finish(folder: Path, meta: dict[str, Any]) -> None:
    write_meta(folder, meta)
    (folder / _CELLS).unlink(missing_ok=True)
    (folder / last_stack.FILE).unlink(missing_ok=True)


def read(entry: Entry, meta: dict[str, Any] | None = None) -> Trace:
    """Reads the folder. `meta` is that of a running session; without it, the stored one is used."""
    trace, late = read_apart(entry, meta)
    if late.tables:
        trace = merge_traces([trace, late], [0, 0])
    if "worker_updates" in trace.tables:
        from gpudebug.store import cluster

        trace = cluster.merge(trace)
    return trace


def read_apart(entry: Entry, meta: dict[str, Any] | None) -> tuple[Trace, Trace]:
    """What the recorder wrote, and what was imported. Each grows at its end, until it is folded."""
    with _damage_reported(entry.path):
        # Whatever a record refers to was written before it, so read in the opposite order.
        has_imports = (entry.path / imported.EVENTS_FILE).exists()
        imports = EventFile(entry, imported.EVENTS_FILE) if has_imports else None
        return imported.split(_read(entry, meta, EventFile(entry, "events.bin")), imports)


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except OSError as error:
        raise FormatError(f"The recording in {path} cannot be read: {error}.") from error
    except (
        *(ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError),
        pa.ArrowException,
    ) as error:
        raise FormatError(f"The recording in {path} is damaged ({error}).") from error


def _read(entry: Entry, meta: dict[str, Any] | None, log: EventFile) -> Trace:
    path, events = entry.path, log.events()
    transfers = transfer_rows.read(path)
    reserved = _columns(path / "reserved.bin", recorder_files.RESERVED)
    lanes = _columns(path / "lanes.bin", recorder_files.LANE)
    frames = recorder_files.read_records(path / "stacks.bin", recorder_files.STACK)
    codes = recorder_files.read_codes(path / "codes.bin")
    sampled = process_samples.read(path)
    listed, stepped = tensor_rows.count(path), step_rows.count(path)
    sizes = {file: file.stat().st_size for file in path.glob(f"*{journal.SUFFIX}")}

    def take_rows(schema: Schema) -> list[dict[str, Any]]:
        file = path / f"{schema.name}{journal.SUFFIX}"
        with _damage_reported(file):
            return journal.read_rows(file, sizes.pop(file)) if file in sizes else []

    pools: dict[int, dict[str, Any]] = {}
    for update in take_rows(POOL_UPDATES):
        pools.setdefault(update["pool_id"], dict(_UNKNOWN_POOL)).update(update)
    for pool_id in {*lanes["pool_id"].tolist(), *reserved["pool_id"].tolist()}:
        pools.setdefault(pool_id, _UNKNOWN_POOL)
    row_of_pool = {pool_id: row for row, pool_id in enumerate(pools)}

    files = {
        row["path"]: {"filename": row["filename"], "user": row["user"]} for row in take_rows(FILES)
    }
    sources = take_rows(SOURCES)
    endings = {}
    if meta is None:
        meta = _stored_meta(entry)
        deaths, last = last_stack.read(path) if meta.get("status") == "unfinished" else ([], [])
        times = [int(events.read("time_ns", -1).sum()), *(death["alive_ns"] for death in deaths)]
        meta.setdefault("duration_ns", max(times))
        used = {filename for filename, _ in codes} | {frame.path for frame in last}
        used = used.union(*(series.user_files() for series in sampled))
        _name_unsaved_cells(path, used, files, sources)
        _read_unsaved_files(used - set(files), meta.get("started_ns", 0), sources)
        if deaths:
            rows = [{**frame._asdict(), **_named(frame.path, files)} for frame in last]
            endings = {DEATHS.name: DEATHS.build(deaths), LAST_STACK.name: LAST_STACK.build(rows)}

    places = {name: take_rows(schema) for name, schema in tensor_rows.FILES.items()}
    series = take_rows(step_rows.SERIES)
    tables: dict[str, Any] = {
        file.stem: _later(entry, file, _read_journal, log, file, size)
        for file, size in sizes.items()
    }
    if listed or TENSORS.name in tables:
        journalled = tables.get(TENSORS.name)
        tables[TENSORS.name] = _later(
            entry, path, tensor_rows.read, path, listed, places, journalled
        )
    if stepped:
        tables[STEPS.name] = _later(entry, path, step_rows.read, path, stepped, series)
    if transfers is not None:
        tables[TRANSFERS.name] = transfers
    if sampled:
        tables[PROCESS_SAMPLES.name] = _later(
            entry,
            path,
            process_samples.table,
            sampled,
            lambda file: _named(file, files)["filename"],
        )
    tables |= endings
    tables[POOLS.name] = POOLS.build(list(pools.values()))
    for columns in (lanes, reserved):
        known, which = np.unique(columns["pool_id"], return_inverse=True)
        columns["pool_id"] = np.array([row_of_pool[each] for each in known], np.int64)[which]
    tables[LANES.name] = LANES.of_columns(lanes)
    tables[RESERVED.name] = log.renumbered(RESERVED.of_columns(reserved))
    tables |= log.folded_tables(lanes["pool_id"], row_of_pool.__getitem__)
    stacks = tables[STACKS.name] = _stacks(frames, codes, files)
    started_ns = meta.get("started_ns", 0)
    tables[LIBRARY_LINES.name] = _later(entry, path, library_lines.read, stacks, started_ns)
    tables[SOURCES.name] = SOURCES.build(sources)
    blobs = {
        str(file.relative_to(path / "blobs")): _later(entry, file, map_file, file)
        for file in (path / "blobs").rglob("*")
        if file.is_file()
    }
    return Trace(meta, events, tables, blobs)


def _columns(file: Path, record: np.dtype[Any]) -> dict[str, Any]:
    records = recorder_files.read_records(file, record)
    return {name: records[name].copy() for name in record.names or ()}


def _later(entry: Entry, path: Path, read: Callable[..., T], *arguments: Any) -> Callable[[], T]:
    """Reads `path` when it is called. Until then it keeps `entry` from being evicted."""

    def call(keeps_folder: Entry = entry) -> T:
        with _damage_reported(path):
            return read(*arguments)

    return call


def _read_journal(log: EventFile, file: Path, size: int) -> pa.Table:
    table = journal.read_table(file, size)
    return table if file.stem in imported.STAGING else log.renumbered(table)


def _stored_meta(entry: Entry) -> dict[str, Any]:
    meta = checked_meta(json.loads((entry.path / META).read_bytes()))
    if meta.pop("layout", None) != LAYOUT:
        raise ValueError("a newer gpudebug wrote it; upgrade to open it")
    if meta.get("status") == "running" and not entry.is_running():
        meta["status"] = "unfinished"
    elif entry.was_cut_off():
        meta["cut_off"] = True
    return meta


def _name_unsaved_cells(
    folder: Path, used: set[str], files: dict[str, Any], sources: list[dict[str, Any]]
) -> None:
    if (folder / _CELLS).exists():
        for path, (label, text) in json.loads((folder / _CELLS).read_bytes()).items():
            if path in used and path not in files:
                files[path] = {"filename": label, "user": True}
                sources.append({"filename": label, "text": text})


def _read_unsaved_files(paths: set[str], started_ns: int, sources: list[dict[str, Any]]) -> None:
    """Adds the source of the user's files that have not changed since the recording began."""
    for path in sorted(paths):
        with suppress(OSError, SyntaxError, ValueError):
            if is_user_file(path) and library_lines.source_status(path, started_ns):
                sources.append({"filename": path, "text": decode_source(Path(path).read_bytes())})


def _named(path: str, files: dict[str, Any]) -> dict[str, Any]:
    return files.get(path) or {"filename": path, "user": is_user_file(path)}


def _stacks(frames: Any, codes: list[tuple[str, str]], files: dict[str, Any]) -> pa.Table:
    by_code = STACKS.build([_named(path, files) | {"function": name} for path, name in codes])
    stacks = by_code.take(frames["code_id"].astype(np.int64))
    for name, values in (("caller_id", frames["caller_id"]), ("lineno", frames["lineno"].clip(0))):
        at = stacks.column_names.index(name)
        stacks = stacks.set_column(at, name, pa.array(values.astype(np.int64)))
    return stacks
