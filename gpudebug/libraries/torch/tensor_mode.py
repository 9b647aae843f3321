"""Watches eager PyTorch operators, forward and backward.

An operator whose tensors are finite and on the host is only measured and listed. Any other becomes
a call of the tensor log, if need be after it has run.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpudebug.capture.interrupts import uninterrupted
from gpudebug.capture.muting import muted
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.borrowed_values import MAX_HOST_COPY_BYTES
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.errors import NonFiniteError
from gpudebug.libraries.torch import zeros
from gpudebug.libraries.torch.forwards import Forwards
from gpudebug.libraries.torch.operator_calls import OperatorCalls
from gpudebug.libraries.torch.operator_rows import OperatorRows
from gpudebug.libraries.torch.operator_runs import Place, Run
from gpudebug.libraries.torch.operator_sites import OperatorSite, OperatorSites
from gpudebug.libraries.torch.operators import describe
from gpudebug.libraries.torch.storages import Storages, is_plain, nbytes_of, tensors_in
from gpudebug.store.tables.tensors import OPERATORS_SEEN

_current_node = torch._C._current_autograd_node


class TensorMode(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that checks each operator's inputs and outputs."""

    supports_higher_order_operators = True

    def __init__(self, session: SessionWriter, log: TensorLog) -> None:
        super().__init__()
        self.seen = 0
        self._session = session
        self._log: TensorLog | None = log
        self._sites = OperatorSites(session.sources)
        self._storages = Storages(session, log.meter)
        self._forwards = Forwards(self._storages)
        self._rows = OperatorRows(session, log)
        self._calls = OperatorCalls(session, log, self._storages, self._sites, self._forwards)
        self._steps: defaultdict[object, list[int]] = defaultdict(lambda: [0])
        self._is_scaled = False  # the running backward pass began at a GradScaler's product

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would fall back to eager mode."""
        return True

    def retire(self) -> None:
        self._log = None
        self._rows.close()
        self._forwards.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        log = self._log if self._session.running else None
        try:
            run = log and self._guarded(self._before, log, func, args, kwargs)
            result = func(*args, **kwargs)
            if run:
                self._guarded(self._after, run, result)
        except NonFiniteError as error:
            raise error.with_traceback(None) from None
        return result

    @uninterrupted
    def _guarded(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with muted():
                return step(*arguments)
        except NonFiniteError:
            raise
        except Exception:
            self.retire()
            with self._session.guard("Looking at PyTorch's tensors"):
                raise

    def _before(self, log: TensorLog, func: Any, args: Any, kwargs: dict[str, Any]) -> Run | None:
        made = None
        if (node := _current_node()) is None:
            site, made = self._sites.forward()
            self._is_scaled = is_formula = False
        else:
            site, is_formula = self._sites.backward(number := node._sequence_nr())
            self._forwards.enter(number)
            self._is_scaled |= site.scales_loss
        # By id, since hashing an operator runs Python code.
        key = (id(func), type(node))
        place = site.places.get(key) or self._place(site, key, func, node)
        if (operator := place.operator) is None:
            self._calls.on_marker(func, site)
            return None
        if not self.seen:
            self._session.meta[OPERATORS_SEEN] = True
        self.seen += 1
        run = Run(place, args, kwargs, self._session.now_ns(), is_formula, self._is_scaled)
        if made is not None and not operator.is_view:
            run.forward = self._forwards.remember(made, run)
        if operator.is_special or log.may_select or not self._look_at_inputs(run):
            run.pieces = self._calls.begin(run)
        return run

    def _place(self, site: OperatorSite, key: object, func: Any, node: Any) -> Place:
        operator = describe(func)
        node_name = node.name().rpartition("::")[2] if node else ""
        op = ".".join(filter(None, [node_name, operator and operator.name]))
        steps = self._steps[site.filename, site.lineno, site.module, op]
        site.places[key] = place = Place(func, operator, site, op, steps, self._steps[site, op])
        return place

    def _look_at_inputs(self, run: Run) -> bool:
        """Returns whether all are plainly healthy. Those about to be overwritten are copied."""
        args, operator, look = run.args, run.operator, self._storages.look
        room = MAX_HOST_COPY_BYTES
        for position, name, is_read, is_written in operator.tensors:
            value: Any = args[position] if position < len(args) else run.kwargs.get(name)
            for tensor in (value,) if type(value) is torch.Tensor else tensors_in(value):
                if is_written:
                    run.written.append(tensor)
                if not is_read:
                    if not tensor.is_cpu:
                        return False
                    continue
                if (seen := look(tensor, False, operator.indexing)) is None:
                    return False
                run.inputs.append(seen)
                if is_written:
                    room -= nbytes_of(seen[1])
                    view = seen[0].host_view(seen[1]) if room >= 0 else None
                    run.formers[id(tensor)] = seen[2], None if view is None else view.copy("K")
        return not (run.place.adds_numbers and zeros.lost_number(run))

    def _after(self, run: Run, result: Any) -> None:
        if run.forward:
            self._forwards.add_results(run.forward, result)
        if run.pieces is None and self._is_healthy(run, result):
            self._rows.add(run)
            if run.is_formula:
                self._forwards.add_to_formula(run.place.op, run.inputs, run.outputs)
            return
        self._calls.end(run, self._calls.begin(run) if run.pieces is None else run.pieces, result)

    def _is_healthy(self, run: Run, result: Any) -> bool:
        storages = self._storages
        tensors = [result] if type(result) is torch.Tensor else list(tensors_in(result))
        if run.written:
            tensors = list({id(each): each for each in (*tensors, *run.written)}.values())
            for tensor in filter(is_plain, run.written):
                storages.of(tensor).note_write()
        for tensor in tensors:
            if (seen := storages.look(tensor, True)) is None:
                return False
            run.outputs.append(seen)
        return True
