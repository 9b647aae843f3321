"""Follows a training loop through its module calls, backward passes and updates."""

import sys
import threading
import traceback
import weakref
from typing import Any, NamedTuple

import torch

from gpudebug.capture.session_writer import SessionWriter
from gpudebug.cuda_errors import sticky_raised
from gpudebug.libraries.torch.objects import unwrapped
from gpudebug.libraries.torch.training.copying import tensors_in
from gpudebug.libraries.torch.training.gradless import GradlessTape
from gpudebug.libraries.torch.training.hooks import Hooks
from gpudebug.libraries.torch.training.lines import Line, route, user_stack
from gpudebug.libraries.torch.training.log import StepLog
from gpudebug.libraries.torch.training.measuring import Scalars, Sizes, scalars_of
from gpudebug.libraries.torch.training.models import Models
from gpudebug.libraries.torch.training.passes import Pass
from gpudebug.libraries.torch.training.refusals import refused_tensors
from gpudebug.libraries.torch.training.steps import Steps
from gpudebug.libraries.torch.training.surroundings import random_state
from gpudebug.libraries.torch.training.tape import (
    MAX_VIEWS,
    Call,
    Link,
    Tape,
    Window,
    key_of,
    leading_to,
    let_go,
    results_of,
)
from gpudebug.libraries.torch.training.turn import Turn
from gpudebug.libraries.torch.training.updates import Update
from gpudebug.libraries.torch.training.verdict import Verdict

MAX_PASSES = 1024  # with no update
_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
_COMPILED = (
    "Inside torch.compile, the outputs of layers are not watched. The loss, the gradients and the "
    "weights are."
)
_IN_BACKWARD = (
    "An optimizer steps inside `backward()`. So gradients are not watched, a bad step is not run "
    "again, and --stop-on-nan comes after the update."
)


class _Outermost(NamedTuple):
    call: Call | None  # None if it is no part of training
    series: int | None


class _Gradless(NamedTuple):
    call: Call | None  # None if it is taken for an evaluation
    opens_window: bool


class Watcher:
    """The listener of the hooks. It makes passes, and hands each update's `Turn` to `Steps`."""

    def __init__(self, session: SessionWriter) -> None:
        self._session = session
        self._log = StepLog(session)
        self._models = models = Models(self._log)
        self._hooks = Hooks(session, self)
        self._verdict = Verdict(self._log, models, self._hooks)
        self._steps = Steps(self._log, models, self._verdict)
        self._gradless = GradlessTape(session.options.tensor_budget, models.parameter)
        self._tape = Tape(session.options.tensor_budget, models.parameter, self._gradless.link_to)
        self._turn = Turn(self._tape, models, self._steps)
        self._is_inside_gradless = self._is_open_for_gradless = False
        self._window = Window(self._hooks.tell)
        self._thread: threading.Thread | None = None
        self._ident = 0  # of that thread
        self._outputs: Sizes | None = None  # of the model that is running
        self._is_inside = self._is_in_backward = False
        self._views, self._views_limit = 0, MAX_VIEWS  # calls of models since a backward pass
        self._asked: Link | None = None  # the loss of the latest `autograd.grad`
        self._optimized: dict[object, bool] = {}  # whether an optimizer follows, by `backward()`
        self._sites: set[object] = set()  # of the backward passes since an optimizer's update
        self._sentinel: tuple[Any, int] = (lambda: None, 0)  # a parameter and its version
        self._scale: list[Any] = []
        self._initial_scale = 1.0
        self._unscaled: dict[object, list[Any]] = {}
        self._update: tuple[Update, int] | None = None  # with the id of its optimizer
        self._is_prepared = False
        self._done: list[Call] = []

    def start(self) -> None:
        self._hooks.install()

    def flush(self) -> None:
        if self._thread is threading.current_thread() and not self._is_busy():
            self._hooks.tell("catch_up")

    def stop(self, error: BaseException | None) -> None:
        self._verdict.may_stop = False
        try:
            self._window.close()
            if not (self._session.cuda_has_failed or (error and sticky_raised(error))):
                self._hooks.tell("catch_up")
                self._hooks.tell("judge_the_rest", error)
            self._steps.sum_up()
            self._log.flush()
        finally:
            self._hooks.remove()
            self._log.close()
            vars(self).clear()  # so that the copies go now, and not with a later collection

    # Forward.

    def enter(self, module: Any, args: Any, kwargs: Any) -> Any:
        if self._is_inside:
            is_ours = self._outputs is not None and self._ident == threading.get_ident()
            return self._models.layer(module) if is_ours and not self._is_in_backward else None
        # An open window would take an evaluation off the fast path of transformer layers.
        was_open = self._window.close()
        if torch.is_grad_enabled() and not self._is_busy():
            if self._models.meet(module):
                if self._claim_thread():
                    return self._enter_model(module, args, kwargs)
            elif was_open and any(map(key_of, tensors_in((args, kwargs)))):  # such as a loss
                self._is_inside = True
                call = self._tape.begin(lambda: module, user_stack(sys._getframe()), (args, kwargs))
                return _Outermost(call, None)
        elif not (torch.is_grad_enabled() or self._is_inside_gradless):
            return self._enter_gradless(module, args, kwargs, was_open)
        return _Outermost(None, None) if was_open else None

    def _enter_gradless(self, module: Any, args: Any, kwargs: Any, was_open: bool) -> Any:
        is_wanted = (
            self._gradless.feeds(args, kwargs) or next(module.parameters(), None) is not None
        )
        is_ours = self._thread in (None, threading.current_thread())
        if not (is_wanted and is_ours) or self._is_busy():
            return _Outermost(None, None) if was_open else None
        self._is_inside_gradless = True
        if not self._gradless.admits(stack := user_stack(sys._getframe())):
            self._window.sees_gradless = False
            return _Gradless(None, was_open and not self._is_open_for_gradless)
        call = self._gradless.begin(weakref.ref(module), stack, (args, kwargs))
        call.random_state = random_state(self._models.gpus, with_pythons=False)
        self._window.sees_gradless = True
        self._is_open_for_gradless |= not was_open
        return _Gradless(call, True)

    def _enter_model(self, module: Any, args: Any, kwargs: Any) -> _Outermost:
        models = self._models
        self._steps.finish_by_hand()
        self._is_open_for_gradless = False
        self._views += 1
        if self._views > self._views_limit:  # the loop may have come to skip every turn
            self._views_limit *= 2
            self._turn.skip_bad_turns()
        call = self._tape.begin(weakref.ref(module), user_stack(sys._getframe()), (args, kwargs))
        call.training, call.outputs = module.training, Sizes()
        call.random_state = random_state(models.gpus, with_pythons=not call.needs)
        if not call.needs:
            call.buffers = models.copy_buffers() if models.has_buffers else {}
            call.numbers = models.copy_numbers()
        if "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl"):
            self._session.note("unseen", _COMPILED)
        self._is_inside, self._outputs = True, call.outputs
        return _Outermost(call, models.layer(unwrapped(module)))

    def leave(self, entered: "int | _Outermost | _Gradless", result: Any) -> None:
        if isinstance(entered, _Gradless):
            self._is_inside_gradless = False
            if entered.call:
                self._gradless.end(entered.call, tensors_in(result))
            if entered.opens_window:
                self._window.open()
            return
        series = entered if isinstance(entered, int) else entered.series
        if series is not None and self._outputs is not None:
            self._outputs.add_output(series, result)
        if not isinstance(entered, int):
            if entered.call:
                self._is_inside, self._outputs = False, None
                self._tape.end(entered.call, tensors_in(result))
            self._window.open()

    def begin_function(self, function: Any, args: Any, kwargs: Any, result: Any) -> Call | None:
        """`result` is None before the call, as for one that changes its first argument."""
        if result is None:
            is_wanted = any(each.requires_grad for each in tensors_in((args, kwargs)))
        else:
            is_wanted = any(map(self._tape.is_new, tensors_in(result)))
        tape = self._tape if is_wanted and torch.is_grad_enabled() else None
        if not tape and self._window.sees_gradless and (result is None or tensors_in(result)):
            tape = self._gradless if self._gradless.feeds(args, kwargs) else None
        if not tape or self._is_in_backward or torch._C._are_functorch_transforms_active():
            return None
        return tape.begin(lambda: function, user_stack(sys._getframe()), (args, kwargs))

    def begin_custom_function(self, kind: Any, args: Any, kwargs: Any) -> Call | None:
        is_compiled = kind.__module__.startswith("torch._functorch")
        if self._is_inside or is_compiled or not (torch.is_grad_enabled() and self._window.is_on()):
            return None
        return self.begin_function(kind.apply, args, kwargs, None)

    def end_function(self, call: Call, function: Any, args: Any, result: Any) -> None:
        tape = self._gradless if call.is_gradless else self._tape
        tape.end(call, results_of(function, args, result))
        if call.is_gradless:
            self._gradless.measure_choice(call, function, args)

    def scaled(self, scaler: Any, loss: Any, result: Any) -> None:
        if isinstance(result, torch.Tensor) and len(self._unscaled) < MAX_PASSES:
            self._unscaled[key_of(result)] = scalars_of([loss])
        self._scale = scalars_of([scaler._scale])
        self._initial_scale = scaler._init_scale

    # Backward.

    def begin_backward(self, roots: Any, gradients: Any, accumulates: bool) -> Any:
        if self._is_in_backward:
            return None
        if self._is_inside or not accumulates or self._is_busy() or not self._claim_thread():
            if not (accumulates or self._is_inside) and isinstance(roots[0], torch.Tensor):
                link = self._tape.link_to(roots[0]) if len(roots) == 1 else None
                self._asked = link if link and link.call.scalar is not None else None
            self._is_in_backward = True
            return False
        stack = user_stack(sys._getframe())
        site = route(stack)
        if site not in self._optimized or not self._models.parameters():
            self._optimized[site] = self._models.meet_graph(roots)
        self._sites.add(site)
        self._steps.finish_by_hand()
        begun = self._new_pass(list(roots), list(gradients), stack)
        if self._steps.may_have_stale_gradients:
            begun.measure_stale(self._models.parameters())
        self._gradless.note_backward()
        self._views, self._views_limit = 0, max(self._views_limit, 4 * self._views)
        self._count_dropped_steps(begun)
        self._is_in_backward = True
        return begun

    def end_backward(self, begun: "Pass | bool", succeeded: bool) -> None:
        self._is_in_backward = False
        if not isinstance(begun, Pass):
            return
        self._turn.add(begun)
        if not succeeded:
            return
        parameters = self._models.parameters()
        begun.measure_gradients(parameters, max(self._initial_scale, self._steps.scale))
        begun.buffers.add_all(self._models.statistics())
        sentinel = next((tensor for _, tensor in parameters if tensor.grad is not None), None)
        if sentinel is not None:
            self._sentinel = weakref.ref(sentinel), sentinel._version
        if not self._optimized[route(begun.stack)] or len(self._turn.passes) >= MAX_PASSES:
            self._conclude(self._turn.take(), None, begun.stack)
            self._open_for_bare_tensors()

    def _new_pass(self, roots: list[Any], gradients: list[Any], stack: tuple[Line, ...]) -> Pass:
        tensors = [each for each in roots if isinstance(each, torch.Tensor)]
        links = list(map(self._tape.link_to, tensors))
        unscaled = self._unscaled.get(key_of(tensors[0])) if len(tensors) == 1 else None
        self._unscaled = {}
        is_whole = len(tensors) == len(roots) and None not in links
        return Pass(
            self._tape.use([link.call for link in links if link], is_whole),
            stack,
            self._tape.with_gradients(links, gradients) if is_whole else [],
            Scalars(unscaled or scalars_of(tensors)),
            self._turn.next_number(),
            Scalars(self._scale),
            is_loss_scaled=bool(self._scale and not unscaled),
        )

    def _count_dropped_steps(self, begun: Pass) -> None:
        """Counts the turns of the user's loop that ended early, as with `continue` after a NaN."""
        sentinel, version = self._sentinel[0](), self._sentinel[1]
        if (
            self._turn.is_repeated_by(begun)
            and sentinel is not None
            and (sentinel.grad is None or sentinel._version != version)
        ):
            skipped = sentinel._version == version
            self._conclude(self._turn.take(), None, begun.stack, spare=begun, skipped=skipped)
        self._turn.skip_turns_before(begun)

    # Update.

    def begin_scaled_update(self, optimizer: Any) -> None:
        self._update = None
        self._begin(optimizer, is_scaled=True)

    def begin_update(self, optimizer: Any) -> None:
        if self._is_in_backward:
            self._optimized |= dict.fromkeys(self._sites, False)
            self._verdict.blame.updates_in_backward = True
            self._session.note("unseen", _IN_BACKWARD)
        if self._update is None:
            self._begin(optimizer, is_scaled=False)
        if self._update and self._update[1] == id(optimizer) and not self._is_prepared:
            self._is_prepared = True
            self._steps.prepare(self._update[0], optimizer)

    def _begin(self, optimizer: Any, is_scaled: bool) -> None:
        if not (self._is_inside or self._is_busy()) and self._claim_thread():
            self._window.close()
            self._optimized |= dict.fromkeys(self._sites, True)
            self._sites.clear()
            asked, self._asked = self._asked, None
            if asked and not self._turn.passes and asked.call in self._tape.calls:
                losses = Scalars(scalars_of([asked.call.scalar]))
                made = Pass(self._tape.use([asked.call]), asked.call.stack, [(asked, None)], losses)
                made.measure_gradients(self._models.parameters())
                self._turn.add(made, shows_the_loop=False)
            passes, is_empty = self._turn.take_for_update()
            stack = user_stack(sys._getframe())
            update = self._conclude(passes, optimizer, stack, skipped=is_empty, is_scaled=is_scaled)
            self._update, self._is_prepared = (update, id(optimizer)), False

    def end_update(self, optimizer: Any) -> None:
        if self._update and self._update[1] == id(optimizer):
            (update, _), self._update = self._update, None
            self._steps.finish(update, optimizer)
            self._open_for_bare_tensors()

    def _open_for_bare_tensors(self) -> None:
        """With no module, nothing else marks the start of the next forward pass."""
        if not self._models.has_layers:
            self._window.open()

    def _conclude(
        self,
        passes: list[Pass],
        optimizer: Any,
        stack: tuple[Line, ...],
        spare: Pass | None = None,
        **how: bool,
    ) -> Update:
        earlier: list[Call] = []
        if passes:
            passes[-1].choices = self._gradless.take_choices(c for p in passes for c in p.calls)
            earlier, self._done = self._done, self._tape.end_turn(spare.calls if spare else [])
            self._done += self._gradless.end_turn([])
            self._window.sees_gradless = self._is_open_for_gradless = False
        if optimizer is not None:
            self._scale = []
        try:
            return self._steps.conclude(passes, optimizer, stack, **how)
        finally:
            let_go(earlier)

    # Between steps, and at the end.

    def catch_up(self) -> None:
        self._steps.settle([])
        self._steps.sum_up()
        self._log.flush()

    def judge_the_rest(self, error: BaseException | None) -> None:
        """The code may have ended because it saw the NaN, before the step's update."""
        if (passes := self._turn.unfinished()) and not self._verdict.is_given:
            last = passes[-1]
            if not last.gradients and (refused := refused_tensors(error)):
                last.refused_by = f"the call that raised {type(error).__name__}"
                if link := next(filter(None, map(self._tape.link_to, refused)), None):
                    last.calls, last.roots = leading_to([link.call]), [(link, None)]
            self._steps.judge_unfinished(passes)
        self._steps.judge_last_weights()
        self._steps.judge_buffers()

    def _is_busy(self) -> bool:
        """Whether this is inside a backward pass or an update, or is not really being run."""
        if self._update and not any(f.f_code is _STEP for f, _ in traceback.walk_stack(None)):
            self._update = None  # it raised
        return bool(
            self._is_in_backward
            or self._update
            or torch.compiler.is_compiling()
            or torch._C._are_functorch_transforms_active()
            or torch._C._get_tracing_state()
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )

    def _claim_thread(self) -> bool:
        if self._thread is None or not self._thread.is_alive():
            self._thread, self._ident = threading.current_thread(), threading.get_ident()
        return self._thread is threading.current_thread()
