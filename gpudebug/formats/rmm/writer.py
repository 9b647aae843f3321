"""Events as an RMM log: RMM's six columns, then the memory space."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.memory.folded import what_was_folded
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.formats.rmm import _rows, names
from gpudebug.formats.rmm.layout import RMM_COLUMNS, SPACE_COLUMNS
from gpudebug.formats.rmm.values import DAY_NS, SECOND_NS
from gpudebug.log import get_logger
from gpudebug.store.events import Action
from gpudebug.store.files import atomic_write
from gpudebug.store.tables.memory import LANES, POOLS
from gpudebug.store.trace import Trace

BATCH_EVENTS = 1 << 16


def write(trace: Trace, path: Path) -> list[Path]:
    """Writes `path` itself for one device, or a file for each device, named as RMM names them."""
    book, pools = ledger(trace), trace.table(POOLS)
    used = np.unique(book.pool_of_lane[np.bincount(book.lane_id, minlength=1).nonzero()[0]])
    devices = sorted(set(pools["device"].iloc[used]))
    paths = {device: names.for_device(path, device) for device in devices}
    if len(devices) <= 1:
        paths = dict.fromkeys(devices or [""], path)
    with_worker = bool((pools["worker"] != "").any())
    with ExitStack() as stack:
        files = {
            target: stack.enter_context(atomic_write(target)) for target in set(paths.values())
        }
        for file in files.values():
            file.write(header(with_worker))
        for device, text in rows(trace, 0, book.delta_bytes):
            files[paths[device]].write(text)
    if folded := what_was_folded(trace):
        get_logger("FORMATS").warning("%s The RMM log has only the other blocks.", folded)
    return sorted(files)


def header(with_worker: bool = False) -> bytes:
    columns = RMM_COLUMNS + SPACE_COLUMNS[: 3 + with_worker]
    return ",".join(map(str.title, columns)).encode() + b"\n"


def row_ending(pool: Mapping[Any, Any], with_worker: bool = False) -> bytes:
    """What follows RMM's own columns in each of this pool's rows."""
    cells = [_cell(pool[column]) for column in SPACE_COLUMNS[: 3 + with_worker]]
    return f",{','.join(cells)}\n".encode()


def rows(
    trace: Trace, start: int = 0, delta_bytes: NDArray[np.int64] | None = None
) -> Iterator[tuple[str, bytes]]:
    """The events from `start` on, as stretches of rows, each with its device.

    With the ledger's `delta_bytes`, a free has its allocation's size whatever the event says.
    """
    lanes = trace.table(LANES).join(trace.table(POOLS), on="pool_id")
    with_worker = bool((trace.table(POOLS)["worker"] != "").any())
    ends = [
        (b"%d," % lane["thread"], _stream(lane["stream"]) + row_ending(lane, with_worker))
        for lane in lanes.to_dict("records")
    ]
    device_of_lane, devices = lanes["device"].factorize()
    clock_ns = _clock_start_ns(trace.meta)
    for first in range(start, len(trace.events), BATCH_EVENTS):
        time_ns, action, address, nbytes, lane_id = (
            trace.events.read(name, first, first + BATCH_EVENTS)
            for name in ("time_ns", "action", "address", "nbytes", "lane_id")
        )
        if delta_bytes is not None:
            settled = np.abs(delta_bytes[first : first + BATCH_EVENTS])
            nbytes = np.where(action == Action.FAILURE, nbytes, settled)
        # Without a clock, each event gets a microsecond, so that files can be merged again.
        if not trace.meta.get("timed", True):
            time_ns *= 1000
        clock_us = (clock_ns + time_ns) % DAY_NS // 1000
        events = np.stack(
            [clock_us, action, address, nbytes, lane_id], axis=1, dtype=np.uint64, casting="unsafe"
        )
        device_id = device_of_lane[lane_id]
        for index in np.bincount(device_id).nonzero()[0].tolist():
            yield str(devices[index]), _rows.format(events[device_id == index], ends)


def _clock_start_ns(meta: Mapping[str, Any]) -> int:
    """The local time of day at time 0."""
    if "started_ns" not in meta:
        return int(meta.get("clock_start_ns", 0))
    started_ns = int(meta["started_ns"])
    return (started_ns + time.localtime(started_ns // SECOND_NS).tm_gmtoff * SECOND_NS) % DAY_NS


def _stream(stream: int) -> bytes:
    return b",%#x" % stream if stream else b",0"


def _cell(text: str) -> str:
    """Text that stays in its cell and its line, and that a spreadsheet will not run."""
    text = re.sub(r"\s", " ", text).strip()
    text = "'" + text if text.startswith(tuple("=+-@'")) else text
    return '"' + text.replace('"', '""') + '"' if re.search('[",;]', text) else text
