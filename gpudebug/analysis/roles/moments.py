"""PyTorch's memory at one moment, a peak or a failure, and how a report words it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis.diagnosis.holders import in_words
from gpudebug.analysis.roles.blocks import torch_blocks
from gpudebug.analysis.roles.frames import Phase, contexts
from gpudebug.analysis.roles.parts import PART_OF_PHASE, ROLE_OF_PART, ROLES, Part
from gpudebug.analysis.roles.split import blocks_in, live, with_block
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes

TITLES = {role: role for role in ROLES} | {"optimizer": "optimizer state"}
MIN_SHARE = 0.1  # for a part to be worth a word
_TEMPORARIES = {
    Part.BACKWARD: "Of the activations, {} are the backward pass's own, such as their gradients.",
    Part.SUMMAND: "Of the other tensors, {} are about to be added to gradients.",
    Part.STEP: "Of the other tensors, {} are temporaries of the optimizer's step.",
}
_DURING: dict[int, str] = {
    Phase.FORWARD: "a forward pass",
    Phase.BACKWARD: "a backward pass",
    Phase.SEED: "a backward pass",
    Phase.STEP: "the optimizer's step",
    Phase.NEW_STATE: "the optimizer's step",
}


@dataclass
class Moment:
    """A space of PyTorch's just after event `seq`. A failed request counts as one more block."""

    trace: Trace
    space: Any  # a row of the summary
    seq: int
    failed_bytes: int | None = None

    @cached_property
    def stack_id(self) -> int:
        return int(self.trace.events.take("stack_id", [self.seq])[0]) if self.seq >= 0 else -1

    @cached_property
    def context(self) -> "pd.Series[Any]":
        return contexts(self.trace).iloc[self.stack_id]

    @cached_property
    def blocks(self) -> pd.DataFrame:
        """All of the space's, whenever they lived. The failed request is the last."""
        blocks = blocks_in(self.trace, self.space)
        if self.failed_bytes is None:
            return blocks
        names, module = torch_blocks(self.trace).full_names, self.context["module"]
        part = PART_OF_PHASE[self.context["phase"]]
        weights = blocks["nbytes"][blocks["part"] == Part.PARAMETER]
        if part == Part.BACKWARD and (weights == self.failed_bytes).any():
            part = Part.GRADIENT
        return with_block(
            self.trace,
            blocks,
            self.failed_bytes,
            part=part,
            module=names.index(module),
            stack_id=self.stack_id,
            alloc_seq=self.seq,
        )

    @cached_property
    def is_live(self) -> NDArray[np.bool_]:
        return live(self.blocks, self.seq)

    @cached_property
    def held(self) -> pd.DataFrame:
        """The blocks that were live, without the failed request."""
        rows: pd.DataFrame = self.blocks[self.is_live]
        return rows if self.failed_bytes is None else rows.iloc[:-1]

    @cached_property
    def total_bytes(self) -> int:
        return int(self.held["nbytes"].sum())

    def bytes_of(self, *parts: Part) -> int:
        return int(self.held["nbytes"][self.held["part"].isin(parts)].sum())

    @property
    def is_about_a_model(self) -> bool:
        """Code that only computes with tensors has no roles to speak of."""
        told = self.total_bytes - self.bytes_of(Part.OTHER)
        return told > 0 and told >= MIN_SHARE * self.total_bytes

    @property
    def during(self) -> str:
        """Such as "in a forward pass, in `h.3`", or ""."""
        if not (what := _DURING.get(self.context["phase"])):
            return ""
        module = torch_blocks(self.trace).spoken(self.context["module"])
        return f"in the forward pass of `{module}`" if module else f"in {what}"

    def split(self) -> str:
        """Such as "3.0 GiB of activations and 1.0 GiB of parameters", the largest first."""
        roles = ROLE_OF_PART[self.held["part"]]
        sizes = self.held["nbytes"].groupby(roles).sum().sort_values(ascending=False, kind="stable")
        words = [
            f"{format_bytes(nbytes)} of {TITLES[role]}{' tensors' * (role == 'other')}"
            for role, nbytes in zip(np.take(ROLES, sizes.index), sizes, strict=True)
            if nbytes >= max(self.total_bytes / 1000, 1)
        ]
        return in_words(words)

    def temporaries(self) -> list[str]:
        """A sentence for each kind that is large."""
        return [
            sentence.format(format_bytes(nbytes))
            for part, sentence in _TEMPORARIES.items()
            if (nbytes := self.bytes_of(part)) >= max(MIN_SHARE * self.total_bytes, 1)
        ]
