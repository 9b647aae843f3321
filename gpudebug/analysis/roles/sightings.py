"""Finds the blocks in which parameters, gradients and optimizer state were seen."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis.roles.parts import Part
from gpudebug.errors import FormatError
from gpudebug.store.tables.roles import ROLE_LISTS, ROLE_SIGHTINGS, unpack_addresses
from gpudebug.store.trace import Trace

# PyTorch's history of a GPU has a clock of its own, which may be off from ours by this much.
CLOCK_ERROR_NS = 2_000_000


def sighted_tensors(trace: Trace) -> pd.DataFrame:
    """A row per tensor and sighting, by time: worker, time_ns, address, nbytes, part, module."""
    return trace.derived(_read)


def blocks_sighted(
    sighted: pd.DataFrame, blocks: pd.DataFrame, same_clock: bool
) -> NDArray[np.int64]:
    """For each sighted tensor the position of its block, or -1.

    `blocks` has the columns address, nbytes, from_ns and until_ns.
    """
    blocks = blocks.assign(position=np.arange(len(blocks)))
    blocks = blocks[blocks["address"].isin(sighted["address"].unique())]
    best = np.full(len(sighted), -1, np.int64)
    if blocks.empty:
        return best
    blocks = blocks.sort_values("from_ns", kind="stable").reset_index(drop=True)
    time_ns, error_ns = sighted["time_ns"].to_numpy(), 0 if same_clock else CLOCK_ERROR_NS
    least_doubt = np.full(len(sighted), np.inf)
    for shift_ns in dict.fromkeys([0, -error_ns // 20, error_ns // 20, -error_ns, error_ns]):
        asked = pd.DataFrame({"from_ns": time_ns + shift_ns, "address": sighted["address"]})
        rows = blocks[["from_ns", "address"]].assign(row=blocks.index)
        row = pd.merge_asof(asked, rows, on="from_ns", by="address")["row"].fillna(-1)
        found = {name: blocks[name].to_numpy()[row.to_numpy(np.int64)] for name in blocks}
        apart = np.maximum(found["from_ns"] - time_ns, time_ns - found["until_ns"]).clip(0)
        doubt = apart + (error_ns + 1) * (found["nbytes"] != sighted["nbytes"].to_numpy())
        better = (row.to_numpy() >= 0) & (apart <= error_ns) & (doubt < least_doubt)
        best[better], least_doubt[better] = found["position"][better], doubt[better]
    return best


def _read(trace: Trace) -> pd.DataFrame:
    try:
        return _rows(trace.table(ROLE_LISTS), trace.table(ROLE_SIGHTINGS))
    except (KeyError, OverflowError, ValueError) as error:
        raise FormatError(f"The recording is damaged: in its table of roles, {error}.") from None


def _rows(lists: pd.DataFrame, sightings: pd.DataFrame) -> pd.DataFrame:
    listed: list[tuple[str, int, int, str]] = []
    positions: dict[tuple[str, int], NDArray[Any]] = {}
    row: Any
    for row in lists.itertuples():
        texts = (text.split("\n")[:-1] for text in (row.sizes, row.parts, row.modules))
        own = [(row.worker, int(n), Part[p.upper()], m) for n, p, m in zip(*texts, strict=True)]
        positions[row.worker, row.list_id] = np.arange(len(listed), len(listed) + len(own))
        listed += own
    tensors = pd.DataFrame(listed, columns=["worker", "nbytes", "part", "module"]).astype(
        {"worker": "category", "nbytes": "int64", "part": "int8", "module": "category"}
    )
    taken, addresses, times = [np.empty(0, np.int64)], [np.empty(0, np.uint64)], [0]
    for row in sightings.sort_values("time_ns", kind="stable").itertuples():
        if (row.worker, row.list_id) in positions:  # its list may not have fitted on the disk
            taken.append(positions[row.worker, row.list_id])
            addresses.append(unpack_addresses(row.addresses))
            times.append(row.time_ns)
            if len(taken[-1]) != len(addresses[-1]):
                raise ValueError("a list has more or fewer addresses than tensors")
    rows: pd.DataFrame = tensors.iloc[np.concatenate(taken)].reset_index(drop=True)
    time_ns = np.repeat(np.array(times, np.int64), list(map(len, taken)))
    return rows.assign(address=np.concatenate(addresses), time_ns=time_ns)
