"""Turns an operator that is not plainly healthy into calls of the tensor log."""

import cmath
import functools
import itertools
import sys
import traceback
from dataclasses import dataclass, field
from typing import Any

import torch

from gpudebug.analysis.tensors.nonfinite.calls import HostValues, MeasuredCall, Reading, Role
from gpudebug.analysis.tensors.nonfinite.origins import Cause, Origin
from gpudebug.analysis.tensors.statistics import Statistics
from gpudebug.capture.calls import _taps
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.borrowed_values import MAX_HOST_COPY_BYTES
from gpudebug.capture.tensors.codes import TAINTED
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.capture.tensors.pending import around
from gpudebug.libraries.torch import batches, recipes, zeros
from gpudebug.libraries.torch.forwards import Forwards, places_of
from gpudebug.libraries.torch.loss_scaling import UNSCALE, LossScaling
from gpudebug.libraries.torch.operator_runs import Run
from gpudebug.libraries.torch.operator_sites import OperatorSite, OperatorSites
from gpudebug.libraries.torch.operator_words import OperatorWords
from gpudebug.libraries.torch.operators import MASKING_NODES
from gpudebug.libraries.torch.storages import Storages, place_in_memory, tensors_in
from gpudebug.libraries.torch.tensor_names import TensorNames
from gpudebug.units import format_line


@dataclass(slots=True)
class _Context:
    """What explains a call. On a GPU it outlasts the operator, so it holds none of its tensors."""

    site: OperatorSite
    invocation: recipes.Invocation | None
    is_scaled: bool
    why_zero: list[Any]  # of each input, and then of the result
    results: list[Any] = field(default_factory=list)  # see `recipes.write`
    is_in_formula: bool = False  # and its node is still running


@dataclass(slots=True)
class Piece:
    """An operator's call or, of a foreach or fused operator, the part for one parameter."""

    call: MeasuredCall
    context: _Context
    written: list[tuple[Any, recipes.Slot]]
    index: int | None


class OperatorCalls:
    """Builds the calls, and adds what only PyTorch knows to the origins among them."""

    def __init__(
        self,
        session: SessionWriter,
        log: TensorLog,
        storages: Storages,
        sites: OperatorSites,
        forwards: Forwards,
    ) -> None:
        self._sources, self._log = session.sources, log
        self._storages, self._forwards = storages, forwards
        self._names = TensorNames(storages, sites, session.namespace)
        self._scaling = LossScaling(session, log)
        self._batches = batches.Batches(log, storages)
        log.parts_of = self._names.parts

    def on_marker(self, function: Any, site: OperatorSite) -> None:
        """Optimizers and loaders mark their work for the profiler, which is how they are found."""
        name = getattr(function, "_opname", "")
        if not name.startswith("_record_function"):
            return
        for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(1)), 10):
            if frame.f_code is batches.NEXT:
                if name.endswith("exit") and "data" in (variables := frame.f_locals):
                    self._batches.hand_over(variables["self"], variables["data"], site)
            elif frame.f_code.co_qualname.startswith("Optimizer.profile_hook_step"):
                self._names.add_optimizer(frame.f_locals["self"])

    def begin(self, run: Run) -> list[Piece]:
        """Called before the operator or, if its inputs were plainly healthy, after it."""
        name, site, arguments = run.operator.name, run.place.site, run.arguments
        if name == "set_" and batches.is_fetching():
            return []
        if name == "ones_like" and self._log.counts[TAINTED] and _begins_backward():
            self._log.flush()
            loss = self._storages.tensor(run.args[0])
            where = f"on {format_line(site.filename, site.lineno)}" if site.filename else ""
            self._log.reach_if_held([loss] if loss and loss.buffer.taints else [], where, "loss")
        formers = run.check.formers() if run.check else {}
        if not (lists := run.operator.lists):
            return [self._begin(run, arguments, None, formers, True)]
        pieces, room = [], MAX_HOST_COPY_BYTES
        for index in range(max(len(arguments.get(name) or ()) for name in lists - {"scalars"})):
            part = {
                name: value[index : index + 1] if name in lists and value is not None else value
                for name, value in arguments.items()
            }
            pieces.append(self._begin(run, part, index, formers, room > 0))
            room -= sum(tensor.nbytes for tensor in pieces[-1].call.inputs if tensor.written)
        return pieces

    def end(self, run: Run, pieces: list[Piece], result: Any) -> None:
        """Raises NonFiniteError if the user asked to stop here."""
        for tensor, _ in (each for piece in pieces for each in piece.written):
            self._storages.note_write(tensor)
        for piece in pieces:
            call, context = piece.call, piece.context
            is_part = piece.index is not None and isinstance(result, list | tuple)
            self._add_outputs(piece, result[piece.index :][:1] if is_part else result)
            if call.outputs and not run.operator.is_view:
                place_in_memory(call.outputs[0])[0].why_zero = context.why_zero[-1]
            context.is_in_formula = run.is_formula
            try:
                self._log.after(call)
            finally:
                context.is_in_formula = False
            if run.is_formula and self._forwards.current:
                self._forwards.formula.append((call.op, places_of(call).copy))

    def _begin(
        self,
        run: Run,
        arguments: dict[str, Any],
        index: int | None,
        formers: dict[int, Any],
        may_copy: bool,
    ) -> Piece:
        operator, site, op = run.operator, run.place.site, run.place.op
        values = list(arguments.values())
        named = dict(list(arguments.items())[len(run.args) :])
        called, tensors = recipes.invocation(run.place.function, values[: len(run.args)], named)
        call = self._log.new_call(op, operator.role, site.filename, site.lineno)
        uses = {name: (is_read, is_written) for _, name, is_read, is_written in operator.tensors}
        written = []
        for tensor, slot in zip(tensors, called.slots, strict=True):
            is_read, is_written = uses.get(slot.argument, (True, False))
            written += [(tensor, slot)] * is_written
            if is_read:
                self._add_input(call, tensor, is_written, formers.get(id(tensor)), may_copy)
        call.time_ns, call.step, call.run = run.time_ns, run.step, run.number
        call.module, call.indexing = site.module, operator.indexing
        call.scopes = ("torch", "", site.code.co_qualname if site.code else "")
        call.private_from, call.constants = operator.private_from, _constants(arguments)
        words = OperatorWords(self._sources, site, op, len(call.inputs), run.is_formula, index or 0)
        call.wording = words
        if operator.role is Role.LOAD and (outer := _taps.enclosing()):
            call.around = around(*outer[2:])
        if operator.role is Role.LOAD or not all(map(cmath.isfinite, call.constants)):
            call.spelled = words.spells_nonfinite
        if MASKING_NODES.fullmatch(op.rpartition(".")[0]):
            node = torch._C._current_autograd_node()
            call.formula = (torch._C._current_graph_task_id(), node._sequence_nr())
        why_zero = [place_in_memory(tensor)[0].why_zero for tensor in call.inputs]
        is_loaded = operator.role is Role.LOAD and not call.inputs
        is_scaled = run.is_scaled or site.scales_loss or self._scaling.may_be_reducing(run)
        context = _Context(site, None if is_loaded else called, is_scaled, why_zero)
        call.explain = functools.partial(self._explain, context)
        is_update = any(type(tensor) is torch.nn.Parameter for tensor, _ in written)
        if operator.name == UNSCALE:
            call.review = self._scaling.review_check
        elif site.scales_loss and op == "mul":
            call.review = self._scaling.review_product
        elif self._scaling.has_excused and (is_update or (site.module and "." not in op)):
            call.review = self._scaling.review_use
        self._log.before(call)
        why_zero.append(zeros.reason_of(run, call))
        return Piece(call, context, written, index)

    def _add_input(
        self, call: MeasuredCall, tensor: Any, is_written: bool, former: Any, may_copy: bool
    ) -> None:
        if not (found := self._storages.tensor(tensor, is_written)):
            return
        if former:
            statistics, copy = former
            found.reading = Reading(Statistics(*statistics))
            found.values = None if copy is None else HostValues(copy, is_copy=True)
        elif is_written and found.device == "host" and not (may_copy or self._log.may_select):
            self._log.meter.read_host([found])
            found.values = None
        found.position = len(call.inputs)
        call.inputs.append(found)

    def _add_outputs(self, piece: Piece, result: Any) -> None:
        results = result if isinstance(result, list | tuple) else [result]
        outputs: dict[int, tuple[Any, Any]] = {
            id(tensor): (tensor, position)
            for position, item in enumerate(results)
            for tensor in tensors_in(item)
        }
        outputs |= {id(tensor): (tensor, slot) for tensor, slot in piece.written}
        for tensor, where in outputs.values():
            if found := self._storages.tensor(tensor, type(where) is not int, is_output=True):
                piece.call.outputs.append(found)
                piece.context.results.append(where)

    def _explain(self, context: _Context, call: MeasuredCall, origins: list[Origin]) -> None:
        for origin in origins if context.is_scaled else ():
            self._scaling.excuse(origin, call)
        names: list[str] = []
        if news := [o for o in origins if o.cause is not Cause.ASKED or o.io == "input"]:
            names = self._names.explain(call, news, context.site)
        for origin in origins:
            zeros.explain(origin, call, context.why_zero)
        derivative = self._forwards.derivative(call) if context.is_in_formula else None
        recipes.write(call, context.invocation, context.results, names, derivative)


def _constants(arguments: dict[str, Any]) -> list[Any]:
    return [
        item
        for name, value in arguments.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if isinstance(item, float | complex) or (type(item) is int and name == "other")
    ]


def _begins_backward() -> bool:
    """Whether autograd is making the first gradient, that of the loss."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 14)
    return any(frame.f_code.co_name == "_make_grads" for frame, _ in frames)
