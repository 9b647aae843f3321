"""The files of `torch.cuda.memory._dump_snapshot`, pickled or as JSON.

A bare list of segments loads too. Each device is called `cuda:N`, whatever the accelerator. Memory
from before the history counts in `start_bytes`, and what the final segments hold beyond the history
is `unattributed_bytes`. An `oom` entry is a failed allocation. Without timestamps, events are
numbered, and the devices follow one another.
"""

import json
import re
from operator import index
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpudebug.errors import FormatError
from gpudebug.formats import large_file, plain_pickle
from gpudebug.formats.torch_history.history import History, segments_by_device
from gpudebug.formats.torch_history.state import State
from gpudebug.progress import Progress
from gpudebug.store.imported import events_of
from gpudebug.store.tables.context import NOTES
from gpudebug.store.trace import Trace

DESCRIPTION = "PyTorch memory snapshots"
MAX_BYTES = 4 << 30
MAX_DEVICES = 1024

_PICKLE = re.compile(rb"\x80[\x02-\x05][^\0]")
_JSON = re.compile(
    rb'\s*(\{\s*"(segments|device_traces|allocator_settings)"|\[\s*\{[^}]*"total_size")'
)
# A snapshot may come from another machine, so the user's files can be told only by their paths.
_LIBRARY = re.compile(
    r"/(site-packages|dist-packages|lib(64)?/python\d[.\d]*t?|torchinductor_\w+)/"
    r"|/torch/(_\w+|amp|autograd|cuda|distributed|functional|fx|nn|optim|utils)(/|\.py)"
    r"|^<(frozen|eval_with_key|string)"
)


def claims(path: Path, head: bytes) -> bool:
    head = large_file.unzipped_head(head)
    return bool(_PICKLE.match(head) or _JSON.match(head))


def read(path: Path) -> Trace:
    data = b"".join(large_file.pieces(path, MAX_BYTES))
    # An entry takes far more than 4 bytes, unless the file repeats it by reference.
    max_items = max(len(data) // 4, 100_000)
    snapshot = plain_pickle.loads(data, path) if _PICKLE.match(data) else _from_json(data, path)
    del data
    if isinstance(snapshot, list) and all(isinstance(item, dict) for item in snapshot):
        snapshot = {"segments": snapshot}
    if not (isinstance(snapshot, dict) and snapshot.keys() & {"segments", "device_traces"}):
        raise FormatError(f"{path} is not a PyTorch memory snapshot: it has no segments.")
    try:
        segments, traces = snapshot.get("segments") or [], snapshot.get("device_traces") or []
        _check_size(segments, traces, max_items)
        return _trace(segments, traces, path.name)
    except KeyError as error:
        cause = f"an entry has no {error}"
    except (
        AttributeError,
        IndexError,
        OverflowError,
        TypeError,
        ValueError,
        pa.ArrowException,
    ) as error:
        cause = str(error)
    raise FormatError(f"{path} cannot be read as a PyTorch memory snapshot: {cause[:200]}.")


def _from_json(data: bytes, path: Path) -> Any:
    try:
        return json.loads(data)
    except RecursionError:
        raise FormatError(f"{path} nests too deeply to be a PyTorch memory snapshot.") from None
    except ValueError as error:
        raise FormatError(f"{path} is damaged JSON: {error}.") from None


def _check_size(segments: Any, traces: Any, max_items: int) -> None:
    if len(traces) > MAX_DEVICES:
        raise ValueError(f"it has more than the limit of {MAX_DEVICES:,} devices")
    items = sum(map(len, traces)) + sum(1 + len(segment["blocks"]) for segment in segments)
    if items > max_items:
        raise ValueError(f"it repeats its entries by reference, to {items:,} in all")


def _describe_file(path: str) -> tuple[str, bool]:
    path = path.replace("\\", "/")
    return path, not _LIBRARY.search(path)


def _trace(segments: Any, traces: Any, title: str) -> Trace:
    entries, by_device = dict(enumerate(traces)), segments_by_device(segments)
    count = sum(map(len, traces))
    timed = all("time_us" in entry for own in traces for entry in own)
    first_us = min((index(own[0]["time_us"]) for own in traces if own and timed), default=None)
    origin_ns = None if first_us is None else first_us * 1000
    history = History(_describe_file, origin_ns)
    for device in sorted(by_device.keys() | entries.keys()):
        own, counts = by_device.get(device, []), {}
        if own:
            counts["counted_end_bytes"] = sum(b.nbytes for b in State.after(own).blocks.values())
        history.begin(device, State.before(own, entries.get(device, [])), **counts)
    in_order = history.in_order(entries)
    for device, entry in Progress(in_order, desc=f"Reading {title}", total=count):
        history.add(device, entry)
    records, rows = history.take()

    notes = []
    if not count:
        notes.append(
            "This snapshot has no history, only the state at its end. For events and lines, call "
            "torch.cuda.memory._record_memory_history() before the work."
        )
    elif not timed and sum(map(bool, traces)) > 1:
        notes.append("This snapshot has no timestamps, so its devices are shown one after another.")
    rows[NOTES] = [{"kind": "info", "text": text} for text in notes]
    meta: dict[str, Any] = {"origin": "torch", "title": title, "timed": origin_ns is not None}
    meta["duration_ns"] = int(records["time_ns"][-1:].sum())
    if origin_ns is not None:
        meta["started_ns"] = origin_ns
    tables = {table.name: table.build(added) for table, added in rows.items() if added}
    return Trace(meta, events_of(records), tables)
