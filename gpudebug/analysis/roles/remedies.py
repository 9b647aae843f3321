"""Chooses the change to the code that would take most off a peak, or make a request fit.

Each remedy says which blocks it would shrink. A peak is then worked out again without those bytes,
since shrinking it helps only until another moment becomes the highest.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis.diagnosis import syntax
from gpudebug.analysis.diagnosis.holders import place
from gpudebug.analysis.memory.folded import folded_until_ns
from gpudebug.analysis.memory.lines import lines, source_texts, stack
from gpudebug.analysis.roles.blocks import torch_blocks
from gpudebug.analysis.roles.frames import Phase, contexts
from gpudebug.analysis.roles.layers import best_checkpoints, layers_in_words
from gpudebug.analysis.roles.moments import MIN_SHARE, Moment
from gpudebug.analysis.roles.parts import WEIGHTS, Part
from gpudebug.analysis.roles.sightings import sighted_tensors
from gpudebug.store.tables.roles import NO_GRAD, ROLE_LISTS, TRAIN
from gpudebug.units import format_bytes

# A remedy that changes less about the training wins if it gains this much of the best one's gain.
GOOD_ENOUGH = 0.5
LINES_TO_BACKWARD = 12
_CAN_FUSE = ("adam", "adamw", "adagrad", "sgd")
_TWO_MOMENTS = ("Adam", "AdamW", "Adamax", "Adadelta", "NAdam", "RAdam", "SparseAdam")

Mask = NDArray[np.bool_]


class Remedy(NamedTuple):
    """A next step, and how much lower it would make the moment."""

    text: str
    gain_bytes: int


class Remedies:
    """What could be done about one moment, to gain at least `short_bytes`."""

    def __init__(self, moment: Moment, short_bytes: int = 0) -> None:
        self._least_gain = max(short_bytes, int(MIN_SHARE * moment.total_bytes), 1)
        self._moment, self._trace, blocks = moment, moment.trace, moment.blocks
        self._blocks, self._live = blocks, moment.is_live
        self._nbytes, self._part = blocks["nbytes"].to_numpy(), blocks["part"].to_numpy()
        self._stack_id, self._contexts = blocks["stack_id"].to_numpy(), contexts(self._trace)
        lists = self._trace.table(ROLE_LISTS)
        self._lists = lists[lists["worker"] == moment.space.worker]
        self._call = self._of_stacks("call")
        self._is_activation = self._part == Part.ACTIVATION
        self._in_graph = self._is_activation & self._may_be_saved()
        self._untrained = self._in_graph & np.isin(self._call, self._calls_without_backward())

    def best(self, room_bytes: int | None = None) -> str:
        """The next step, or "". Training must fit in `room_bytes`."""
        if room_bytes is not None and (text := self._if_no_batch_fits(room_bytes)):
            return text
        for each in (*self._no_grad(), *self._step_in_place()):  # these change no result
            if each.gain_bytes >= self._least_gain:
                return each.text
        found = [each for each in self._trade_offs() if each.gain_bytes >= self._least_gain]
        most = max((each.gain_bytes for each in found), default=0)
        return next((each.text for each in found if each.gain_bytes >= GOOD_ENOUGH * most), "")

    def _trade_offs(self) -> Iterator[Remedy]:
        """From the one that changes least."""
        yield from self._smaller_batch()
        state, gradients = self._has(Part.STATE, Part.STEP), self._has(Part.GRADIENT, Part.SUMMAND)
        trains = state | gradients | self._has(Part.BACKWARD) | (self._in_graph & ~self._untrained)
        if not (trains & (self._blocks["alloc_seq"] >= 0)).any():
            yield Remedy(_FREE_LEFTOVERS, self._gain(state | gradients))
        else:
            if self._moment.bytes_of(Part.STATE):
                yield Remedy(self._leaner_optimizer(), self._gain(state))
            if self._moment.bytes_of(Part.GRADIENT):
                yield Remedy(_TRAIN_FEWER, self._gain(0.75 * (state | gradients)))
        yield Remedy(self._smaller_weights(), self._gain(0.5 * self._has(*WEIGHTS)))

    def _gain(self, shares: NDArray[Any]) -> int:
        """If each block were smaller by its share."""
        moment = self._moment
        if not (at_moment := int((shares * self._nbytes)[self._live].sum())):
            return 0
        if moment.failed_bytes is not None:  # what would have come later is unknown
            return at_moment
        left, count = (1 - shares) * self._nbytes, len(self._trace.events) + 2
        changes = np.bincount(self._blocks["alloc_seq"] + 1, left, count)
        changes -= np.bincount(self._blocks["free_seq"] + 1, left, count)
        return moment.total_bytes - int(np.cumsum(changes).max())

    # Activations.

    def _may_be_saved(self) -> Mask:
        """A frozen model builds no graph, unless its input has one."""
        frozen = self._models_with(Part.FROZEN) - self._models_with(Part.PARAMETER)
        is_frozen = np.array([_model(x) in frozen for x in torch_blocks(self._trace).full_names])
        has_graph = ~is_frozen[self._blocks["module"]] | self._blocks["ends_in_backward"].to_numpy()
        with_grad: Mask = (self._contexts["mode"] != NO_GRAD).to_numpy()[self._stack_id]
        return np.asarray(with_grad & has_graph, bool)

    def _no_grad(self) -> Iterator[Remedy]:
        if not (here := self._untrained & self._live).any():
            return
        # A layer's input and output are needed in any case.
        needed = int(np.sort(self._nbytes[here])[-2:].sum())
        gain = min(self._gain(self._untrained), int(self._nbytes[here].sum()) - needed)
        call: Any = pd.Series(self._nbytes[here]).groupby(self._call[here]).sum().idxmax()
        line: Any = lines(self._trace).table.iloc[lines(self._trace).of_stack[int(call)]]
        where = place(line["filename"], line["lineno"], self._trace.meta.get("filename", ""))
        text = f"run {where if line['filename'] else 'the model'} under `torch.no_grad()`"
        if (self._blocks["free_seq"].to_numpy()[here] < len(self._trace.events)).all() and (
            self._moment.failed_bytes is None
        ):
            yield Remedy(f"{text}: it keeps activations for a backward pass that never comes", gain)
        else:
            yield Remedy(f"{text} if no backward pass is to follow; else use a smaller batch", gain)

    def _calls_without_backward(self) -> list[int]:
        """The forward passes whose graphs were live at the moment, and were not needed."""
        met = self._blocks["meets_backward"].to_numpy()
        trained, found = set(np.unique(self._call[self._in_graph & met])), []
        for call in np.unique(self._call[self._in_graph & self._live]):
            own = self._in_graph & self._live & (self._call == call)
            if call < 0 or call in trained or self._backward_follows(call):
                continue
            is_training = (self._contexts["mode"].to_numpy()[self._stack_id[own]] == TRAIN).all()
            # The backward pass may be yet to come, or may have been folded away.
            is_open = self._moment.failed_bytes is not None and not met.any()
            is_open |= folded_until_ns(self._trace) >= 0
            if not (is_open and is_training and (self._lists["optimizer"] != "").any()):
                found.append(call)
        return found

    def _backward_follows(self, call: int) -> bool:
        """Whether the code that a failure cut short has a `backward()` soon after this call."""
        if self._moment.failed_bytes is None:
            return False
        frames, texts = stack(self._trace, call), self._trace.derived(source_texts)
        for frame in frames[frames["user"]].iloc[::-1].to_dict("records"):
            filename, lineno = frame["filename"], frame["lineno"]
            loop = syntax.innermost_loop(self._trace, filename, lineno)
            end = loop.stop - 1 if loop else lineno + LINES_TO_BACKWARD
            if any("backward(" in text for text in texts.get(filename, [])[lineno - 1 : end]):
                return True
            if loop:
                break
        return False

    def _smaller_batch(self) -> Iterator[Remedy]:
        of_batch = self._of_one_batch()
        text, is_failure = "use a smaller batch", self._moment.failed_bytes is not None
        saved = of_batch & self._in_graph & ~self._untrained & self._live
        if saved.any():
            text += " (accumulate gradients over several to train the same)"
        # A batch that failed can be cut by more than half.
        gain = self._gain((0.99 if is_failure else 0.5) * of_batch)
        most = self._gain(of_batch & self._is_activation)
        checkpoints, gained = self._checkpoints(saved & ~self._of_stacks("checkpointed"))
        if min(gained, most) >= max(self._least_gain, gain / 3):
            text += f", or {checkpoints}"
        yield Remedy(text, gain)

    def _of_one_batch(self) -> Mask:
        """The blocks that a smaller batch makes smaller. Results that a loop collects are not."""
        blocks, stacks = self._blocks, self._stack_id + 1
        alive = np.bincount(stacks[self._live], minlength=len(self._contexts))
        is_pending = self._in_graph & ~self._untrained & ~blocks["meets_backward"].to_numpy()
        is_saved = blocks["ends_in_backward"].to_numpy() | is_pending
        activations = self._is_activation & (is_saved | (alive[stacks] <= 2))
        # Autocast's copy of a weight is saved too, and has half the weight's size.
        weights = blocks[self._has(*WEIGHTS) & self._live]
        keys = blocks["module"].to_numpy(np.int64) << 48 | self._nbytes
        halves = weights["module"].to_numpy(np.int64) << 48 | weights["nbytes"].to_numpy() // 2
        is_copy = np.isin(keys, halves) & self._live
        is_copy[is_copy] = ~pd.Series(keys[is_copy]).duplicated().to_numpy()
        return np.asarray((activations & ~is_copy) | self._has(Part.BACKWARD), bool)

    def _checkpoints(self, saved: Mask) -> tuple[str, int]:
        found = torch_blocks(self._trace)
        rows = self._blocks[saved].sort_values("alloc_seq", kind="stable")
        rows = rows.assign(name=np.array(found.full_names, object)[rows["module"]])
        if self._lists.empty:  # a snapshot has lines, and no modules
            return "checkpoint the layers with `torch.utils.checkpoint`", int(
                rows["nbytes"].sum() / 2
            )
        if best := best_checkpoints(rows):
            layers = layers_in_words(map(found.spoken, best.layers))
            text = f"checkpoint {layers} with `torch.utils.checkpoint`"
            return f"{text}: they hold {format_bytes(best.held_bytes)}", best.saved_bytes
        # A plain row of layers, each of which keeps only its output.
        parents, _, own = (
            rows["name"].str.rpartition(".").reindex(columns=range(3))[n] for n in range(3)
        )
        in_row = rows[own.astype(str).str.isdecimal()].groupby(parents)
        counts = in_row["name"].nunique()
        if not len(sizes := in_row["nbytes"].sum()[counts >= 6]):
            return "", 0
        name = str(sizes.idxmax())
        segments = round(counts[name] ** 0.5)
        text = f"run `{found.spoken(name)}` through `checkpoint_sequential` in {segments} segments"
        return text, int(sizes.max() * (1 - 2 / segments))

    # The optimizer and the weights.

    def _step_in_place(self) -> Iterator[Remedy]:
        passing = self._has(Part.STEP)
        files = set(self._contexts["optimizer"].to_numpy()[self._stack_id[passing & self._live]])
        if files and files <= set(_CAN_FUSE):
            text = "give the optimizer `fused=True`, so that its step needs no temporary tensors"
            is_cause = self._moment.failed_bytes and passing[-1]  # then it is sure to help
            yield Remedy(text, self._least_gain if is_cause else self._gain(passing))

    def _leaner_optimizer(self) -> str:
        name = self._optimizer()
        if name == "SGD":
            return "give SGD `momentum=0`, so that it keeps no state"
        leaner = "SGD without momentum" + ", or Adafactor" * (name != "Adafactor")
        return f"use an optimizer that keeps less state than {name or 'this one'}, such as {leaner}"

    def _optimizer(self) -> str:
        """The class of the one with the most state."""
        rows = self._lists[self._lists["optimizer"] != ""]
        return str(rows["optimizer"][_listed_bytes(rows).idxmax()]) if len(rows) else ""

    def _smaller_weights(self) -> str:
        rows = self._lists[self._lists["parts"].str.startswith(("parameter", "frozen"))]
        if len(rows) and rows["dtype"][_listed_bytes(rows).idxmax()] not in ("float32", "float64"):
            return "quantise the model, or keep only a part of it on this device"
        return "keep the parameters in a smaller dtype, such as `torch.bfloat16`"

    def _if_no_batch_fits(self, room_bytes: int) -> str:
        """A first step that fails has yet to make its gradients and the optimizer's state."""
        moment, names = self._moment, torch_blocks(self._trace).full_names
        is_trained = ((self._in_graph & ~self._untrained) | self._has(Part.GRADIENT)) & self._live
        models = {_model(names[at]) for at in self._blocks["module"][is_trained].unique()} - {""}
        if not models or moment.context["phase"] == Phase.NONE:
            return ""
        own = moment.held["module"].isin([at for at, x in enumerate(names) if _model(x) in models])
        gradients = int(moment.held["nbytes"][own & (moment.held["part"] == Part.PARAMETER)].sum())
        state = max(
            moment.bytes_of(Part.STATE), 2 * gradients * (self._optimizer() in _TWO_MOMENTS)
        )
        bare = moment.bytes_of(*WEIGHTS) + gradients
        if bare + state <= room_bytes:
            return ""
        if bare <= room_bytes:
            need = f"parameters, gradients and optimizer state need {format_bytes(bare + state)}"
            return f"{self._leaner_optimizer()}. No batch is small enough: {need}"
        need = f"parameters and gradients need {format_bytes(bare)}"
        return f"{_TRAIN_FEWER}. No batch is small enough: {need}"

    def _has(self, *parts: Part) -> Mask:
        return np.isin(self._part, parts)

    def _of_stacks(self, column: str) -> NDArray[Any]:
        values: NDArray[Any] = self._contexts[column].to_numpy()[self._stack_id]
        return values

    def _models_with(self, part: Part) -> set[str]:
        sighted = sighted_tensors(self._trace)
        return set(map(_model, sighted["module"][sighted["part"] == part].unique()))


_TRAIN_FEWER = "train fewer parameters: freeze layers with `requires_grad_(False)`, or use LoRA"
_FREE_LEFTOVERS = "if training is over, call `zero_grad()` on the model and delete the optimizer"


def _model(name: str) -> str:
    return name.partition(".")[0]


def _listed_bytes(lists: pd.DataFrame) -> "pd.Series[int]":
    return lists["sizes"].map(lambda sizes: sum(map(int, sizes.split())))
