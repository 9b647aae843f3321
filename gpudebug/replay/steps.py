"""What a step of a call log makes, reads and writes."""

from collections.abc import Sequence

from gpudebug.replay.text import one_line
from gpudebug.store.calls import (
    CUPY_PACKAGES,
    ArrayView,
    Build,
    Call,
    CallLog,
    Fill,
    Form,
    Load,
    Made,
    Named,
    Object,
    Overwrite,
    Ref,
    Step,
    refs,
)


def defined_by(step: Step, log: CallLog) -> Sequence[int]:
    """The objects that exist in a replay from this step on."""
    if type(step) is Call:
        if step.result is None or step.skipped:
            return ()
        found = (step.result.id,) if type(step.result) is Ref else dict.fromkeys(refs(step.result))
        new = [i for i in found if log.objects[i].made_by == step.id]
        return new if step.id >= 0 else [i for i in new if i not in used_by(step)]
    return (step.object,) if isinstance(step, Load | ArrayView | Build) else ()


def used_by(step: Step) -> Sequence[int]:
    if type(step) is Call:
        return () if step.skipped else list(refs((step.args, step.kwargs)))
    if isinstance(step, ArrayView | Fill):
        return (step.of,)
    if type(step) is Build:
        return list(refs(step.value))
    return (step.object,) if type(step) is Overwrite else ()


def written_by(step: Step) -> Sequence[int]:
    if type(step) is Call:
        return () if step.skipped else step.writes
    return used_by(step) if isinstance(step, Fill | Overwrite) else ()


def is_method(step: Step, *names: str) -> bool:
    return type(step) is Call and step.target.name in names and step.target.form is Form.METHOD


def is_cupy(module: str) -> bool:
    return module.partition(".")[0] in CUPY_PACKAGES


def on_device(item: Object) -> bool:
    return is_cupy(item.type.module) or (item.layout is not None and item.layout.device != "host")


def involves_cupy(call: Call, log: CallLog) -> bool:
    receiver = call.args[0] if call.args else None
    named = receiver.function if type(receiver) is Made else receiver
    if is_cupy(call.target.module) or (type(named) is Named and is_cupy(named.module)):
        return True
    return any(on_device(log.objects[i]) for i in refs((call.args, call.kwargs, call.result)))


def may_launch(call: Call, log: CallLog) -> bool:
    """Whether it may give the GPU work to do."""
    items = (log.objects[i] for i in refs((call.args, call.kwargs, call.result)))
    if any(item.layout is not None and on_device(item) for item in items):
        return True
    return is_method(call, "__call__", "launch") and involves_cupy(call, log)


def callee(call: Call, log: CallLog) -> str:
    """What was called, in a word: `numpy.sin`, `sum` or `RawKernel`."""
    if is_method(call, "__call__") and type(call.args[0]) is Ref:
        return one_line(log.objects[call.args[0].id].type.name, 60)
    return one_line(str(call.target), 60)


def blocks(steps: Sequence[Step]) -> dict[int, int]:
    """The position of each `__enter__` that can be a `with`, and of its `__exit__` or the end."""
    found: dict[int, int] = {}
    entered: list[tuple[int, object]] = []
    for position, step in enumerate(steps):
        if type(step) is not Call or step.skipped or step.target.form is not Form.METHOD:
            continue
        if step.target.name == "__enter__" and not step.raised and step.finished:
            entered.append((position, step.args[0]))
        elif step.target.name == "__exit__":
            managers = [manager for _, manager in entered]
            if step.args[0] in managers:
                # Generators and threads can leave out of order, which no `with` can express.
                innermost = managers[-1] == step.args[0]
                start, _ = entered.pop(len(managers) - 1 - managers[::-1].index(step.args[0]))
                if innermost and not step.raised:
                    found[start] = position
    return found | {start: len(steps) for start, _ in entered}
