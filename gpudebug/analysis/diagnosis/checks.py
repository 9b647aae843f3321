"""Reads back the checks of pools, devices and holders that were made while recording."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpudebug.analysis.diagnosis import balance
from gpudebug.analysis.diagnosis.holders import records
from gpudebug.store.schema import Schema
from gpudebug.store.tables.diagnosis import CHECKS, DEVICE_STATES, HOLDERS, POOL_STATES
from gpudebug.store.trace import Trace


@dataclass(frozen=True)
class Check:
    """The state of memory at one moment: at a failed allocation, or at the end of the code."""

    row: Any  # of CHECKS
    sheets: dict[str, balance.Sheet]  # by device, the host included
    pools: pd.DataFrame
    holders: pd.DataFrame


def final_check(trace: Trace, worker: str = "") -> Check | None:
    rows = _rows(trace, worker, "end")
    return _load(trace, rows[-1]) if rows else None


def check_between(trace: Trace, worker: str, after_seq: int, until_seq: int) -> Check | None:
    """The check made for the failure at `after_seq`. `until_seq` is the worker's next failure."""
    rows = [row for row in _rows(trace, worker, "failure") if after_seq < row.seq <= until_seq]
    return _load(trace, rows[0]) if rows else None


def _rows(trace: Trace, worker: str, moment: str) -> list[Any]:
    if CHECKS.name not in trace.tables:
        return []
    checks = trace.table(CHECKS)
    return records(checks[(checks["worker"] == worker) & (checks["moment"] == moment)])


def _load(trace: Trace, row: Any) -> Check:
    def own(schema: Schema) -> pd.DataFrame:
        table = trace.table(schema)
        return table.loc[table["worker"].eq(row.worker) & table["check_id"].eq(row.check_id)]

    pools = own(POOL_STATES)
    sheets = {sheet.device: sheet for sheet in balance.sheets(own(DEVICE_STATES), pools)}
    return Check(row, sheets, pools, own(HOLDERS))
