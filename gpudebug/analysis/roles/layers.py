"""Groups modules into a model's repeated layers, and picks those that are worth checkpointing."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pandas as pd

from gpudebug.analysis.diagnosis.holders import in_words

MAX_NAMED = 4
# Fewer and larger layers are easier to wrap, so they win unless they save much less.
GOOD_ENOUGH = 0.8
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class Checkpoints(NamedTuple):
    """Modules whose activations could be computed again in the backward pass."""

    layers: list[str]
    held_bytes: int
    saved_bytes: int


def pattern(name: str) -> str:
    """`h.*.mlp` for `h.3.mlp`."""
    return _INDEX.sub("*", name)


def layers_in_words(names: Iterable[str]) -> str:
    """Such as "`h.0` to `h.11`"."""
    names = sorted(names, key=lambda name: _INDEX.sub(lambda n: n[0].zfill(9), name))
    if len(names) > 2 and len(set(map(pattern, names))) == 1:
        parents, _, indices = zip(*(name.rpartition(".") for name in names), strict=True)
        if len(set(parents)) > 1 or not all(map(str.isdecimal, indices)):
            return f"each of the {len(names):,} `{pattern(names[0])}`"
        if int(indices[-1]) - int(indices[0]) == len(names) - 1:
            return f"`{names[0]}` to `{names[-1]}`"
    quoted = [f"`{name}`" for name in names]
    more = len(names) - MAX_NAMED
    return in_words(quoted if more < 2 else [*quoted[:MAX_NAMED], f"{more:,} more beside them"])


def best_checkpoints(activations: pd.DataFrame) -> Checkpoints | None:
    """`activations` has the columns name (with the model's), nbytes and stack_id, in order of time.

    A checkpointed layer keeps only its input, and one layer at a time is computed again.
    """
    sizes: dict[str, list[int]] = defaultdict(list)
    stacks: dict[str, Counter[int]] = defaultdict(Counter)
    composite = set()
    for name, nbytes, stack_id in activations[["name", "nbytes", "stack_id"]].to_numpy().tolist():
        for layer in _enclosing(name):
            sizes[layer].append(nbytes)
            stacks[layer][stack_id] += 1
            composite |= {layer} - {name}
    groups: dict[str, list[str]] = defaultdict(list)
    for layer in sizes:
        parent, _, own = layer.rpartition(".")
        # A list of layers is never called, so it cannot be wrapped. Its members can.
        is_list = any(f"{layer}.{index}" in sizes for index in (0, 1)) and not own.isdecimal()
        if not is_list and (layer in composite or len(stacks[layer]) > 3):
            groups[f"{pattern(parent)}.{'*' * own.isdecimal()}"].append(layer)
    found = []
    for _, layers in sorted(groups.items(), key=lambda item: item[0].count(".")):
        held = [sum(sizes[layer]) for layer in layers]
        # One for each call. The last three blocks may include a norm's two statistics.
        outputs = sum(max(sizes[layer][-3:]) * min(stacks[layer].values()) for layer in layers)
        found.append(Checkpoints(layers, sum(held), sum(held) - max(held) - outputs))
    most = max((each.saved_bytes for each in found), default=0)
    return next((each for each in found if 0 < GOOD_ENOUGH * most <= each.saved_bytes), None)


def _enclosing(name: str) -> Iterator[str]:
    """The module and those around it, without the model."""
    while "." in name:
        yield name
        name = name.rpartition(".")[0]
