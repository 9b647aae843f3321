"""A recording as a Chrome JSON trace, which ui.perfetto.dev opens."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis import vitals
from gpudebug.analysis.memory import blocks, folded
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import lines
from gpudebug.analysis.memory.usage import reserved_levels, usage
from gpudebug.analysis.overview import space_name
from gpudebug.store.calls import has_calls
from gpudebug.store.events import Action
from gpudebug.store.files import atomic_write
from gpudebug.store.tables.logs import LOGS
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_line

# Perfetto runs in a browser tab, which holds a few million events.
MAX_COUNTER_POINTS = 200_000  # for each counter
MAX_SLICES = 200_000  # of each kind: blocks, failures and calls

Event = dict[str, Any]


def write(trace: Trace, path: Path) -> list[Path]:
    events = _Exporter(trace).events()
    with atomic_write(path) as file:
        about = json.dumps({"title": trace.meta.get("title", "")})
        file.write(f'{{"displayTimeUnit":"ns","otherData":{about},"traceEvents":[\n'.encode())
        separator = ""
        while batch := list(itertools.islice(events, 10_000)):
            text = json.dumps(batch, separators=(",", ":"), allow_nan=False)
            file.write((separator + text[1:-1]).encode())
            separator = ",\n"
        file.write(b"\n]}\n")
    return [path]


class _Exporter:
    """Makes the trace events.

    Perfetto shows each memory space as a process, and likewise the calls, and each worker's vitals
    and log.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace, self._book, self._usage = trace, ledger(trace), usage(trace)
        self._group_of_lane = self._usage.group_of_pool[self._book.pool_of_lane]
        self._ns_per_us = 1000 if trace.meta.get("timed", True) else 1
        last_ns = int(self._book.time_ns[-1:].sum())
        self._end_ns = max(trace.meta.get("duration_ns", 0), last_ns)
        self._pids: dict[str, int] = {}
        self._space_names = [space_name(space) for space in self._usage.groups.itertuples()]

    def events(self) -> Iterator[Event]:
        if text := folded.what_was_folded(self._trace):
            yield self._event("i", text, "Left out", 0, s="g")
        yield from self._counters()
        yield from self._blocks()
        yield from self._failures()
        yield from self._calls()
        yield from self._vitals()
        yield from self._logs()
        for name, pid in self._pids.items():
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}

    def _event(self, phase: str, name: str, process: str, time_ns: int, **more: Any) -> Event:
        pid = self._pids.setdefault(process, len(self._pids) + 1)
        time_us = time_ns / self._ns_per_us
        return {"ph": phase, "name": name, "pid": pid, "tid": 0, "ts": time_us, **more}

    def _counter(
        self, name: str, unit: str, process: str, time_ns: NDArray[Any], levels: NDArray[Any]
    ) -> Iterator[Event]:
        kept = _extremes(levels)
        for moment, level in zip(time_ns[kept].tolist(), levels[kept].tolist(), strict=True):
            yield self._event("C", name, process, moment, args={unit: level})

    def _counters(self) -> Iterator[Event]:
        group_id = self._group_of_lane[self._book.lane_id]
        reserved = reserved_levels(self._trace, self._usage.group_of_pool)
        for group, name in enumerate(self._space_names):
            own = group_id == group
            time_ns = np.concatenate([[0], self._book.time_ns[own], [self._end_ns]])
            start_bytes = self._usage.groups["start_bytes"].to_numpy()[[group]]
            live = np.concatenate([start_bytes, self._book.delta_bytes[own], [0]]).cumsum()
            if levels := folded.true_levels(self._trace, self._usage.group_of_pool == group):
                # The stretches' highs stand in for the events, up to the state that they left.
                last = np.searchsorted(time_ns[1:], levels.until_ns, "right")
                starts = np.append(np.maximum(levels.start_ns, 0), levels.until_ns)
                time_ns = np.append(starts, time_ns[last + 1 :])
                live = np.append(start_bytes + levels.high_bytes, live[last:])
            yield from self._counter("live", "bytes", name, time_ns, live)
            steps = reserved[reserved["group_id"] == group]
            columns = steps["time_ns"].to_numpy(), steps["reserved_bytes"].to_numpy()
            yield from self._counter("reserved", "bytes", name, *columns)

    def _largest(self, sizes: NDArray[Any], what: str) -> tuple[NDArray[np.intp], list[Event]]:
        """The positions to export, and a marker that says so if some are left out."""
        if len(sizes) <= MAX_SLICES:
            return np.arange(len(sizes)), []
        text = f"Only the {MAX_SLICES:,} {what} are shown, of {len(sizes):,}"
        kept = np.sort(np.argpartition(sizes, -MAX_SLICES)[-MAX_SLICES:])
        return kept, [self._event("i", text, "Left out", 0, s="g")]

    def _blocks(self) -> Iterator[Event]:
        book, allocated = self._book, blocks.allocation_seqs(self._trace)
        sizes = np.concatenate(
            [book.delta_bytes[allocated], book.older["nbytes"].to_numpy(np.int64)]
        )
        ids, markers = self._largest(sizes, "largest blocks")
        yield from markers
        table = blocks.blocks_table(self._trace, ids)
        begins, ends = table["alloc_time_ns"].fillna(0), table["free_time_ns"].fillna(self._end_ns)
        block: Any
        for block, begin, end in zip(
            table.itertuples(), begins.tolist(), ends.tolist(), strict=True
        ):
            older = pd.isna(block.alloc_seq) and not block.filename
            name = "(before the recording)" if older else format_line(block.filename, block.lineno)
            details = {
                "bytes": block.nbytes,
                "address": f"{block.address:#x}",  # JSON's numbers would round these
                "stream": f"{block.stream:#x}",
                "thread": block.thread,
                "source": block.source,
                "live at the end": block.live,
            }
            identity = {"cat": "block", "id2": {"local": f"{block.block_id:#x}"}}
            yield self._event("b", name, space_name(block), begin, **identity, args=details)
            yield self._event("e", name, space_name(block), end, **identity)

    def _failures(self) -> Iterator[Event]:
        book, labels = self._book, lines(self._trace).table["label"].tolist()
        seqs = np.flatnonzero(book.action == Action.FAILURE)
        sizes = self._trace.events.take("nbytes", seqs)
        kept, markers = self._largest(sizes, "largest failures")
        yield from markers
        for seq, nbytes in zip(seqs[kept].tolist(), sizes[kept].tolist(), strict=True):
            name = f"Failed to allocate {format_bytes(nbytes)}"
            space = self._space_names[self._group_of_lane[book.lane_id[seq]]]
            details = {"bytes": nbytes, "line": labels[book.line_id[seq]]}
            moment = int(book.time_ns[seq])
            yield self._event("i", name, space, moment, cat="failure", s="p", args=details)

    def _calls(self) -> Iterator[Event]:
        if not has_calls(self._trace):
            return
        from gpudebug.analysis.calls import calls_table

        calls = calls_table(self._trace)
        # A call that never returned, as when the process died in it, lasts to the end.
        to_end_ns = (self._end_ns - calls["time_ns"]).clip(lower=0)
        calls = calls.assign(duration_ns=calls["duration_ns"].fillna(to_end_ns).astype(np.int64))
        kept, markers = self._largest(calls["duration_ns"].to_numpy(), "longest calls")
        yield from markers
        call: Any  # pandas cannot type the fields of a row
        for call in calls.iloc[kept].itertuples():
            details = {
                "call_id": call.call_id,
                "line": format_line(call.filename, call.lineno),
                "source": call.source,
            }
            span = {"tid": call.thread % 2**31, "dur": call.duration_ns / 1000, "args": details}
            yield self._event("X", call.op, "API calls", call.time_ns, cat="call", **span)

    def _vitals(self) -> Iterator[Event]:
        for key, rows in vitals.history(self._trace).groupby(vitals.KEY, sort=False):
            worker, name, attr = key
            process, numeric = f"{worker} Vitals".strip(), np.isfinite(rows["number"])
            columns = (rows[column][numeric].to_numpy() for column in ("time_ns", "number"))
            yield from self._counter(f"{name}.{attr}", "value", process, *columns)
            for moment, value in rows.loc[~numeric, ["time_ns", "value"]].itertuples(index=False):
                text = f"{name}.{attr} = {value}"
                yield self._event("i", text, process, moment, cat="vital", s="p")

    def _logs(self) -> Iterator[Event]:
        record: Any
        for record in self._trace.table(LOGS).itertuples():
            first_line = record.message.partition("\n")[0][:100]
            name = f"{record.level} {record.submodule}: {first_line}"
            details = {
                "message": record.message,
                "line": format_line(record.filename, record.lineno),
            }
            process = f"{record.worker} Log".strip()
            yield self._event("i", name, process, record.time_ns, cat="log", s="p", args=details)


def _extremes(levels: NDArray[Any]) -> NDArray[np.intp]:
    """All positions, or each stretch's lowest, highest and last, so that no spike is lost."""
    if len(levels) <= MAX_COUNTER_POINTS:
        return np.arange(len(levels))
    width = -(-3 * len(levels) // (MAX_COUNTER_POINTS - 4))
    stretches = np.pad(levels, (0, -len(levels) % width), "edge").reshape(-1, width)
    starts = np.arange(len(stretches)) * width
    picked = [starts + within for within in (stretches.argmin(1), stretches.argmax(1), width - 1)]
    return np.unique(np.minimum(np.concatenate([starts[:1], *picked]), len(levels) - 1))
