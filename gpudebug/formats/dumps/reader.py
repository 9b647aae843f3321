"""Reads a tensor dump, or a folder tree of them, without touching the values."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpudebug.errors import FormatError
from gpudebug.formats import large_file
from gpudebug.formats.dumps import files, names
from gpudebug.formats.dumps.found import Found
from gpudebug.formats.dumps.ordering import Execution, executions
from gpudebug.log import get_logger
from gpudebug.progress import Progress
from gpudebug.store.tables.context import NOTES
from gpudebug.store.tables.tensors import OVERFLOWS, TENSORS, UnmeasuredTensors
from gpudebug.store.trace import Bytes, Trace

DESCRIPTION = "tensor dumps (Ascend, MindSpore, statistic.csv, .npy, .npz)"
MAX_PROBLEMS_NAMED = 20
MAX_STATISTICS_BYTES = 512 << 20  # of all the CSV files that are loaded together


def claims(path: Path, head: bytes) -> bool:
    if path.is_dir():
        return any(files.dump_files(path, lambda *_: None))
    return bool(head and (files.by_name(path.name) or files.by_content(head)))


def read(path: Path) -> Trace:
    from gpudebug.formats.dumps.measuring import Measurer

    source = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    found = _list_folder(source) if source.is_dir() else _list_file(source)
    root = source if source.is_dir() else source.parent
    problems = [f"{_relative(where, root)}: {why}" for where, why in found.problems]
    more = f" (and {len(problems) - 1:,} more)" if len(problems) > 1 else ""
    if not (found.tensors or found.overflows) and problems:
        inside = f"any dump in {path}. " if source.is_dir() else ""
        raise FormatError(f"Cannot read {inside}{problems[0]}{more}.")
    if problems:
        get_logger("DUMPS").warning("Skipped %s%s.", problems[0], more)

    runs = executions(found.tensors)
    stamps = [tensor.operator.stamp_us for tensor in found.tensors if tensor.operator.stamp_us]
    first_us, last_us = min(stamps, default=0), max(stamps, default=0)
    rows, blobs = _tensor_rows(runs, source, root, first_us)
    listing = TENSORS.frame(TENSORS.build(rows))
    measure = Measurer(listing, blobs)
    meta = {"origin": "dumps", "title": _text(source.name), "status": "ok", "timed": bool(stamps)}
    if stamps:
        meta |= {"started_ns": first_us * 1000, "duration_ns": (last_us - first_us) * 1000}
    tables = {
        TENSORS.name: UnmeasuredTensors(listing, measure),
        OVERFLOWS.name: OVERFLOWS.build(_overflow_rows(found, runs, root)),
        NOTES.name: NOTES.build(_note_rows(problems, found.remarks)),
    }
    return Trace(meta, tables=tables, blobs=blobs, inputs=found.files)


def _list_file(path: Path) -> Found:
    with path.open("rb") as file:
        kind = files.by_content(file.read(1 << 20)) or files.by_name(path.name)
    found = Found()
    dump = files.DumpFile(path, path.name, kind or files.FileKind.CONTAINER)
    _check_statistics(path, [dump])
    _list(dump, found)
    return found


def _list_folder(root: Path) -> Found:
    found = Found()

    def skip(path: Path, error: OSError) -> None:
        found.problems.append((path, error.strerror or str(error)))

    dumps = list(files.dump_files(root, skip))
    _check_statistics(root, dumps)
    for file in Progress(dumps, "Listing", unit=" files"):
        try:
            _list(file, found)
        except OSError as error:
            skip(file.path, error)
    found.files += [folder / files.MAPPING for folder in {file.path.parent for file in dumps}]
    return found


def _check_statistics(source: Path, dumps: list[files.DumpFile]) -> None:
    sizes = [file.path.stat().st_size for file in dumps if file.kind is files.FileKind.STATISTICS]
    advice = "It is a limit on statistics in CSV files. Load those of fewer steps or ranks."
    large_file.check_size(source, MAX_STATISTICS_BYTES, advice, sum(sizes))


def _list(file: files.DumpFile, found: Found) -> None:
    found.files.append(file.path)
    try:
        _lister(file.kind)(file.path, _text(file.name), found)
    except ValueError as error:
        found.problems.append((file.path, str(error)))


def _lister(kind: files.FileKind) -> Callable[[Path, str, Found], None]:
    """The function that lists such a file. It raises ValueError to say what is wrong with one."""
    match kind:
        case files.FileKind.NPY:
            from gpudebug.formats.dumps.npy import list_npy

            return list_npy
        case files.FileKind.NPZ:
            from gpudebug.formats.dumps.npy import list_npz

            return list_npz
        case files.FileKind.CONTAINER:
            from gpudebug.formats.dumps.ascend import list_container

            return list_container
        case files.FileKind.STATISTICS:
            from gpudebug.formats.dumps.statistic_csv import list_statistics

            return list_statistics


def _tensor_rows(
    runs: list[Execution], source: Path, root: Path, first_us: int
) -> tuple[list[dict[str, Any]], dict[str, Callable[[], Bytes]]]:
    rows = []
    blob_names: dict[Callable[[], Bytes], str] = {}
    for call_id, run in enumerate(runs):
        rank, step = names.rank_and_step(run.folder)
        call = {"op": run.operator.op, "call_id": call_id, "rank": rank, "step": step}
        for (io, slot), tensor in sorted(run.tensors.items()):
            file = _relative(tensor.path, root)
            row = call | {"io": io, "slot": slot, "file": file}
            row["module"] = run.full_name or run.operator.name
            if not row["module"] and tensor.path != source:
                # Plain arrays of one name are told apart by where they lie.
                row["module"] = file if tensor.path.suffix == ".npz" else file.rpartition("/")[0]
            row["time_ns"] = max(tensor.operator.stamp_us - first_us, 0) * 1000
            if tensor.data:
                row["blob"] = blob_names.setdefault(tensor.data, f"dump-{len(blob_names)}")
            rows.append(row | tensor.columns)
    return rows, {name: data for data, name in blob_names.items()}


def _overflow_rows(found: Found, runs: list[Execution], root: Path) -> list[dict[str, Any]]:
    by_task = {(run.folder, run.operator.stream, run.operator.task): run for run in runs}
    rows = []
    for path, row in found.overflows:
        rank, step = names.rank_and_step(path.parent)
        module = ""
        if run := by_task.get((path.parent, row["stream_id"], row["task_id"])):
            module = next(iter(run.tensors.values())).columns.get("module", run.operator.name)
        place = {"file": _relative(path, root), "rank": rank, "step": step, "module": module}
        rows.append(row | place)
    return sorted(rows, key=lambda row: row["step"])


def _note_rows(problems: list[str], remarks: list[str]) -> list[dict[str, str]]:
    dropped = [f"Skipped {problem}." for problem in problems[:MAX_PROBLEMS_NAMED]]
    if len(problems) > MAX_PROBLEMS_NAMED:
        dropped.append(f"Skipped {len(problems) - MAX_PROBLEMS_NAMED:,} more files or rows.")
    notes = [{"kind": "dropped", "text": text} for text in dropped]
    return notes + [{"kind": "info", "text": text} for text in dict.fromkeys(remarks)]


def _relative(path: Path, root: Path) -> str:
    return _text(str(path).removeprefix(str(root)).lstrip("/") or root.name)


def _text(file_name: str) -> str:
    """A file's name need not be valid UTF-8, but a stored string must."""
    return file_name.encode(errors="replace").decode()
