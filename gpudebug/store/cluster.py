"""Folds the recordings that Dask workers sent back into the client's."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from gpudebug.store import archive
from gpudebug.store.events import Events
from gpudebug.store.merge import merge_traces
from gpudebug.store.schema import Schema
from gpudebug.store.tables.cluster import WORKERS
from gpudebug.store.tables.context import NOTES
from gpudebug.store.tables.logs import LOGS
from gpudebug.store.tables.memory import LANES, STACKS
from gpudebug.store.tables.vitals import VITALS
from gpudebug.store.trace import Trace

# Journals of a running recording, which never reach a saved one.
# On the client: a worker's last row counts, and `blob` names its recording once that has arrived.
WORKER_UPDATES = Schema("worker_updates", blob="str", **WORKERS.columns)
# On the client: what the workers report as they run. It stands in until their recordings arrive.
WORKER_VITALS = Schema("worker_vitals", **VITALS.columns)
# On the client: each line of each function that it has pickled, with the file that it is in.
SHIPPED_LINES = Schema(
    "shipped_lines", path="str", function="str", lineno="int64", filename="str", user="bool"
)
# A worker traces no calls, so the `call_id` of its events holds one of these tags instead.
TASK_TAGS = Schema("task_tags", tag="int64", task="str")

BLOB_FOLDER = "workers/"
NO_FILE = "<dynamic-code>"  # what cloudpickle puts for a file name


def merge(trace: Trace) -> Trace:
    workers = trace.table(WORKER_UPDATES).drop_duplicates("worker", keep="last")
    workers = workers.sort_values("worker", key=lambda names: names.str.len(), kind="stable")
    arrived = workers[workers["blob"] != ""]
    names = arrived["worker"].tolist()
    parts, origins = [], _origins(trace.table(SHIPPED_LINES))
    for blob, name in zip(arrived["blob"], names, strict=True):
        part = archive.unpack(trace.blob(blob), f"The recording of worker {name}")
        revised = {NOTES.name: _named_notes(part, name)} | {
            schema.name: _placed(part, schema, origins) for schema in (STACKS, LOGS)
        }
        parts.append(replace(part, tables={**part.tables, **revised}))
    staging = (WORKER_UPDATES.name, WORKER_VITALS.name, SHIPPED_LINES.name)
    tables = {name: table for name, table in trace.tables.items() if name not in staging}
    tables[WORKERS.name] = WORKERS.build(workers)
    if WORKER_VITALS.name in trace.tables and len(arrived) < len(workers):
        reported = trace.table(WORKER_VITALS)
        rows = [trace.table(VITALS), reported[~reported["worker"].isin(names)]]
        tables[VITALS.name] = VITALS.build(pd.concat(rows))
    blobs = {name: blob for name, blob in trace.blobs.items() if not name.startswith(BLOB_FOLDER)}
    own = replace(trace, tables=tables, blobs=blobs)
    return merge_traces([own, *parts], [0, *arrived["offset_ns"]], ["", *names]) if parts else own


def with_tasks(trace: Trace) -> Trace:
    """A worker's own trace, its tags turned into lanes with a `task`. Old lanes keep their ids."""
    tags, lanes = trace.table(TASK_TAGS), trace.table(LANES)
    lane_id, tag = trace.events.read("lane_id"), trace.events.read("call_id")
    tagged = tag >= 0
    codes, pairs = pd.factorize(lane_id[tagged].astype(np.int64) << 32 | tag[tagged])
    lane_id[tagged] = len(lanes) + codes
    task_of_tag = dict(zip(tags["tag"], tags["task"], strict=True))
    tasks = [task_of_tag.get(known, "") for known in (pairs & 0xFFFFFFFF).tolist()]
    lanes = pd.concat([lanes, lanes.iloc[pairs >> 32].assign(task=tasks)]) if tasks else lanes

    def read(name: str, start: int, stop: int) -> NDArray[Any]:
        if name == "lane_id":
            return lane_id[start:stop].copy()
        return trace.events.read(name, start, stop)

    tables = {name: table for name, table in trace.tables.items() if name != TASK_TAGS.name}
    tables[LANES.name] = LANES.build(lanes)
    return replace(trace, events=Events(len(lane_id), read).without_calls(), tables=tables)


Origins = dict[tuple[str, str, int], tuple[str, bool]]


def _origins(shipped: pd.DataFrame) -> Origins:
    """Maps a worker's file, function and line to the client's file, and whether it is the user's.

    If two files have a function of that name on that line, neither is chosen.
    """
    origins: Origins = {}
    for path, qualified, lineno, filename, user in shipped.to_numpy().tolist():
        for name in (path, path.rpartition("/")[2], NO_FILE):
            for function in (qualified, qualified.rpartition(".")[2]):
                key = (name, function, lineno)
                if origins.setdefault(key, (filename, user))[0] != filename:
                    origins[key] = (name, True)
    return origins


def _placed(part: Trace, schema: Schema, origins: Origins) -> pa.Table:
    table = part.stored_table(schema.name) or schema.build([])
    if not origins or not len(table):
        return table
    rows = part.table(schema)
    places = zip(*(rows[name].tolist() for name in ("filename", "function", "lineno")), strict=True)
    users = rows["user"].tolist() if "user" in rows else [True] * len(rows)
    found = [
        origins.get(place, (place[0], user)) for place, user in zip(places, users, strict=True)
    ]
    filenames, users = map(list, zip(*found, strict=True))
    return schema.build(rows.assign(filename=filenames, user=users))


def _named_notes(part: Trace, worker: str) -> pa.Table:
    """Adds the worker's name to notes of faults and losses.

    Notes on what was not traced are the same for all workers.
    """
    stored = part.stored_table(NOTES.name)
    notes = [] if stored is None else stored.to_pylist()
    if reason := part.meta.get("write_error"):
        notes.append({"kind": "dropped", "text": f"Its recording stopped early: {reason}."})
    for note in notes:
        if note["kind"] in ("fault", "dropped"):
            note["text"] = f"Worker {worker}: {note['text']}"
    return NOTES.build(notes)
