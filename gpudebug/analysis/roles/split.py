"""Adds up PyTorch's blocks by role and module."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.usage import usage
from gpudebug.analysis.roles.blocks import ALLOCATOR, torch_blocks
from gpudebug.analysis.roles.parts import ROLE_OF_PART, ROLES
from gpudebug.store.schema import Schema
from gpudebug.store.tables.memory import SPACE
from gpudebug.store.trace import Trace

BY_ROLE = Schema(
    "by_role",
    **dict.fromkeys([*SPACE, "role", "module"], "str"),
    peak_bytes="int64",
    end_bytes="int64",
)


def by_role(trace: Trace) -> pd.DataFrame:
    rows: list[dict[Any, Any]] = []
    for space in torch_spaces(trace):
        blocks = blocks_in(trace, space)
        moments = {"peak_bytes": space.peak_seq, "end_bytes": len(trace.events) - 1}
        table = pd.DataFrame(
            {k: totals(trace, blocks[live(blocks, at)]) for k, at in moments.items()}
        )
        table = table.fillna(0).astype("int64").reset_index()
        table = table.sort_values(["role", *moments], ascending=[True, False, False])
        table = table[table[list(moments)].any(axis=1)]
        key = {name: getattr(space, name) for name in SPACE}
        rows += [key | row | {"role": ROLES[row["role"]]} for row in table.to_dict("records")]
    return BY_ROLE.frame(BY_ROLE.build(rows))


def torch_spaces(trace: Trace) -> list[Any]:
    """Rows of the summary, with the group id as `Index`."""
    spaces = usage(trace).groups
    return list(spaces[spaces["allocator"] == ALLOCATOR].itertuples())


def blocks_in(trace: Trace, space: Any) -> pd.DataFrame:
    """A space's rows of `torch_blocks`, and one for the older bytes that no block accounts for."""
    table = torch_blocks(trace).table
    table = table[usage(trace).group_of_pool[table["pool_id"]] == space.Index]
    rest = space.start_bytes - int(table["nbytes"][table["alloc_seq"] < 0].sum())
    return with_block(trace, table, rest) if rest else table


def with_block(trace: Trace, blocks: pd.DataFrame, nbytes: int, **columns: int) -> pd.DataFrame:
    """Adds a block that is always live."""
    row = dict.fromkeys(map(str, blocks), 0) | {"nbytes": nbytes, "stack_id": -1, "alloc_seq": -1}
    row |= {"free_seq": len(ledger(trace).action), **columns}
    return pd.concat([blocks, pd.DataFrame([row]).astype(blocks.dtypes)], ignore_index=True)


def live(blocks: pd.DataFrame, seq: int) -> NDArray[np.bool_]:
    """Which are alive just after event `seq`."""
    return ((blocks["alloc_seq"] <= seq) & (blocks["free_seq"] > seq)).to_numpy()


def totals(trace: Trace, blocks: pd.DataFrame) -> "pd.Series[int]":
    """Bytes by role, as an index into ROLES, and by the module's name."""
    names = np.array(torch_blocks(trace).modules, object)
    keyed = blocks.assign(role=ROLE_OF_PART[blocks["part"]], module=names[blocks["module"]])
    return keyed.groupby(["role", "module"])["nbytes"].sum()
