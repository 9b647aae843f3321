"""Watches eager PyTorch operators, forward and backward.

An operator whose tensors are finite and on the host is only measured and listed, in C. Any other
becomes a call of the tensor log, if need be after it has run. This file runs for every operator, so
it makes few calls.
"""

from collections import defaultdict
from typing import Any

import torch

from gpudebug.capture.interrupts import uninterrupted
from gpudebug.capture.muting import muted
from gpudebug.capture.session_writer import SessionWriter, active
from gpudebug.capture.tensors.codes import BEGUN
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.errors import NonFiniteError
from gpudebug.libraries.torch._operators import Check
from gpudebug.libraries.torch.eager_mode import EagerMode
from gpudebug.libraries.torch.forwards import Forwards
from gpudebug.libraries.torch.operator_calls import OperatorCalls
from gpudebug.libraries.torch.operator_rows import OperatorRows
from gpudebug.libraries.torch.operator_runs import Place, Run
from gpudebug.libraries.torch.operator_sites import OperatorSite, OperatorSites
from gpudebug.libraries.torch.operators import describe
from gpudebug.libraries.torch.patches import never_compiled
from gpudebug.libraries.torch.storages import Storages
from gpudebug.libraries.torch.zeros import lost_number
from gpudebug.store.tables.tensors import OPERATORS_SEEN

_current_node = torch._C._current_autograd_node
_is_grad_enabled = torch.is_grad_enabled
_CustomNode = torch.autograd.function.BackwardCFunction


class TensorMode(EagerMode):
    """A dispatch mode that checks each operator's inputs and outputs."""

    def __init__(self, session: SessionWriter, log: TensorLog) -> None:
        super().__init__()
        self.seen = False  # any operator
        self._session = session
        self._log: TensorLog | None = log
        self._sites = OperatorSites(session.sources)
        storages = Storages(session, log)
        self._watch = storages.watch
        self._forwards = Forwards(storages)
        self._rows = OperatorRows(session, log, self._watch)
        self._calls = OperatorCalls(session, log, storages, self._sites, self._forwards)
        self._counts: defaultdict[object, list[int]] = defaultdict(lambda: [0])
        self._is_scaled = False  # the running backward pass began at a GradScaler's product

    def retire(self) -> None:
        self._log = None
        self._watch.close()
        self._forwards.clear()

    @never_compiled(nor_its_calls=True)
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if self._log is None or self._session not in active:
            return func(*args, **kwargs)
        try:
            begun = self._before(self._log, func, args, kwargs)
            result = func(*args, **kwargs)
            if begun and not (type(begun) is Check and begun.end(args, kwargs, result)):
                self._after(begun, args, kwargs, result)
        except NonFiniteError as error:
            raise error.with_traceback(None) from None
        return result

    @uninterrupted
    def _before(self, log: TensorLog, func: Any, args: Any, kwargs: Any) -> Check | Run | None:
        """A bare `Check` is for an operator that needs nothing else if its outputs are healthy."""
        try:
            made: Any = None
            if (node := _current_node()) is None:
                site, made = self._sites.forward()
                self._is_scaled = is_formula = False
            else:
                site, is_formula = self._sites.backward(number := node._sequence_nr())
                if number != self._forwards.node:
                    self._forwards.enter(number)
                    self._is_scaled |= site.scales_loss
                if _is_grad_enabled():  # a checkpoint runs its forward pass again
                    made = self._sites.note_node(site)
                    made = made if isinstance(node, _CustomNode) else None
            key = (id(func), type(node))  # hashing an operator would run Python code
            place = site.places.get(key) or self._place(site, key, func, node)
            if (operator := place.operator) is None:
                with muted():
                    self._calls.on_marker(func, site)
                return None
            rows, steps, runs = self._rows, place.steps, place.runs
            if log.counts[BEGUN] >= rows.until:
                rows.begin_stretch()
            state = (place, steps[0], runs[0], is_formula, self._is_scaled)
            steps[0] += 1
            runs[0] += 1
            check = None
            if not (operator.is_special or site.scales_loss or rows.may_select):
                if place.row is None and rows.is_listed:
                    rows.add(place)
                row = place.row if rows.is_listed else None
                if not (place.adds_numbers and lost_number(args, kwargs)):
                    check = self._watch.begin(
                        operator.tensors, operator.indexing, args, kwargs, row, state
                    )
            if check and is_formula and self._forwards.current:
                self._forwards.formula.append((place.op, check.places))
            has_node = made is not None and not operator.is_view
            if check and not has_node:
                return check
            with muted():
                run = Run(*state, operator, args, kwargs, self._session.now_ns(), check)
                if has_node:
                    run.forward = self._forwards.remember(made, run)
                run.pieces = None if check else self._calls.begin(run)
            return run
        except NonFiniteError:
            raise
        except Exception:
            self._give_up()
            return None

    @uninterrupted
    def _after(self, begun: Check | Run, args: Any, kwargs: Any, result: Any) -> None:
        try:
            with muted():
                is_open = type(begun) is Run  # its check has not been ended
                if isinstance(begun, Check):
                    state, time_ns = begun.state, begun.time_ns
                    begun = Run(*state, state[0].operator, args, kwargs, time_ns, begun)
                elif begun.forward:
                    self._forwards.add_results(begun.forward, result)
                if not (is_open and begun.check and begun.check.end(args, kwargs, result)):
                    pieces = self._calls.begin(begun) if begun.pieces is None else begun.pieces
                    self._calls.end(begun, pieces, result)
        except NonFiniteError:
            raise
        except Exception:
            self._give_up()

    def _give_up(self) -> None:
        """Turns the error that is being handled into a note."""
        self.retire()
        with self._session.guard("Looking at PyTorch's tensors"):
            raise

    def _place(self, site: OperatorSite, key: object, func: Any, node: Any) -> Place:
        if operator := describe(func):
            self.seen = self._session.meta[OPERATORS_SEEN] = True
        node_name = node.name().rpartition("::")[2] if node else ""
        op = ".".join(filter(None, [node_name, operator and operator.name]))
        steps = self._counts[site.filename, site.lineno, site.module, op]
        site.places[key] = place = Place(func, operator, site, op, steps, self._counts[site, op])
        return place
