"""Folds the recordings that Dask workers sent back into the client's."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gpudebug.store import archive
from gpudebug.store.events import Events
from gpudebug.store.merge import merge_traces
from gpudebug.store.schema import Schema
from gpudebug.store.tables.cluster import WORKERS
from gpudebug.store.tables.context import NOTES
from gpudebug.store.tables.memory import LANES
from gpudebug.store.tables.vitals import VITALS
from gpudebug.store.trace import Trace

# Journals of a running recording, which never reach a saved one.
# On the client: a worker's last row counts, and `blob` names its recording once that has arrived.
WORKER_UPDATES = Schema("worker_updates", blob="str", **WORKERS.columns)
# On the client: what the workers report as they run. It stands in until their recordings arrive.
WORKER_VITALS = Schema("worker_vitals", **VITALS.columns)
# On a worker, which traces no API calls: its events' `call_id` holds one of these tags instead.
TASK_TAGS = Schema("task_tags", tag="int64", task="str")

BLOB_FOLDER = "workers/"


def merge(trace: Trace) -> Trace:
    workers = trace.table(WORKER_UPDATES).drop_duplicates("worker", keep="last")
    workers = workers.sort_values("worker", key=lambda names: names.str.len(), kind="stable")
    arrived = workers[workers["blob"] != ""]
    names = arrived["worker"].tolist()
    parts = [
        _with_named_notes(archive.unpack(trace.blob(blob), f"The recording of worker {name}"), name)
        for blob, name in zip(arrived["blob"], names, strict=True)
    ]
    staging = (WORKER_UPDATES.name, WORKER_VITALS.name)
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

    def read(name: str, start: int, stop: int) -> np.ndarray:  # type: ignore[type-arg]
        if name == "call_id":
            return np.full(stop - start, -1, np.int32)
        return (
            lane_id[start:stop].copy()
            if name == "lane_id"
            else trace.events.read(name, start, stop)
        )

    tables = {name: table for name, table in trace.tables.items() if name != TASK_TAGS.name}
    tables[LANES.name] = LANES.build(lanes)
    return replace(trace, events=Events(len(lane_id), read), tables=tables)


def _with_named_notes(part: Trace, worker: str) -> Trace:
    """What was not traced is the same on every worker; a fault or a loss is one worker's."""
    notes = part.table(NOTES).to_dict("records")
    if reason := part.meta.get("write_error"):
        notes.append({"kind": "dropped", "text": f"Its recording stopped early: {reason}."})
    for note in notes:
        if note["kind"] in ("fault", "dropped"):
            note["text"] = f"Worker {worker}: {note['text']}"
    return replace(part, tables={**part.tables, NOTES.name: NOTES.build(notes)})  # type: ignore[arg-type]
