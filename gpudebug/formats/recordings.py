"""Reads a saved recording, together with those of its job's other ranks."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpudebug.analysis.report import lead_rank
from gpudebug.errors import FormatError
from gpudebug.store import archive, cache, ranks, recovery
from gpudebug.store.tables.context import NOTES
from gpudebug.store.trace import Trace

DESCRIPTION = "its own recordings"


def claims(path: Path, head: bytes) -> bool:
    if path.is_dir():
        return any(ranks.files_beside(file) for file in _named_in(path))
    return archive.claims(path, head) or (not path.exists() and bool(ranks.files_beside(path)))


def read(path: Path) -> Trace:
    if path.is_dir():
        path, *others = (file for file in _named_in(path) if ranks.files_beside(file))
        if others:
            names = ", ".join(file.name for file in (path, *others))
            raise FormatError(f"{path.parent} holds several jobs. Name one of: {names}.")
    own = archive.read(path) if path.exists() else None
    if own and (own.ranks or "rank" not in own.meta):
        whole = _merged(own.ranks.values()) if own.ranks else own
        return replace(whole, inputs=[path], is_archive=True)
    files = ranks.files_beside(path)
    found, problems = [own] if own else [], []
    for file in files:
        try:
            found.append(archive.read(file))
        except FormatError as error:
            problems.append(error)
    found = [trace for trace in found if "rank" in trace.meta]
    if not found:
        raise problems[0] if problems else FormatError(f"There is no rank's recording at {path}.")
    job = (own or max(found, key=lambda trace: trace.meta.get("started_ns", 0))).meta.get("job")
    parts = [_followed(trace) for trace in found if trace.meta.get("job") == job]
    parts[0] = _with_problems(parts[0], problems)
    inputs = [path, *files, *(file for part in parts for file in part.inputs)]
    return replace(_merged(parts), inputs=inputs, is_archive=bool(own) and len(inputs) == 1)


def _named_in(folder: Path) -> list[Path]:
    """The paths that the recordings in a folder were asked to be saved at."""
    files = folder.glob(f"*.rank[0-9]*{archive.SUFFIX}")
    return sorted(
        {file.with_name(file.name.rpartition(".rank")[0] + file.suffix) for file in files}
    )


def _merged(parts: Iterable[Trace]) -> Trace:
    by_rank = {part.meta.get("rank", 0): part for part in parts}
    if len(by_rank) == 1:
        return next(iter(by_rank.values()))
    return ranks.merge(by_rank, lead_rank(by_rank))


def _followed(trace: Trace) -> Trace:
    """The recording in the cache that the file of a killed or running rank stands for."""
    if "unsaved_in" in trace.meta:
        with suppress(FormatError, OSError, ValueError):
            if cache.is_entry(folder := Path(trace.meta["unsaved_in"])):
                left = recovery.read(folder)
                if all(left.meta.get(key) == trace.meta.get(key) for key in ("started_ns", "rank")):
                    return left
    return trace


def _with_problems(trace: Trace, problems: list[FormatError]) -> Trace:
    if not problems:
        return trace
    stored = trace.stored_table(NOTES.name)
    notes = [] if stored is None else stored.to_pylist()
    notes += [{"kind": "dropped", "text": f"Left out: {problem}"} for problem in problems]
    return replace(trace, tables={**trace.tables, NOTES.name: NOTES.build(notes)})
