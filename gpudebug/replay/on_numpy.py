"""Rewrites a scenario's CuPy calls as NumPy and SciPy calls, for a machine with no GPU."""

from dataclasses import replace

from gpudebug.errors import UsageError
from gpudebug.replay.counterparts import DEVICE_KEYWORDS, counterpart
from gpudebug.replay.scenario import Scenario
from gpudebug.replay.sources import Sources
from gpudebug.replay.steps import defined_by, involves_cupy, is_cupy, on_device, written_by
from gpudebug.replay.verify import describe_call
from gpudebug.store.calls import (
    Bind,
    Build,
    Call,
    CallLog,
    Form,
    Load,
    Made,
    Named,
    Object,
    Overwrite,
    Ref,
    Release,
    Step,
    Target,
    Value,
    refs,
)


class _NoCounterpart(Exception):
    """NumPy and SciPy have nothing that does what this CuPy call does."""


def on_numpy(scenario: Scenario, sources: Sources) -> Scenario:
    log = scenario.log
    calls_cupy = any(type(step) is Call and involves_cupy(step, log) for step in log.steps)
    if not (calls_cupy or any(map(on_device, log.objects.values()))):
        return scenario
    converter = _Converter(log, sources)
    failure = None
    for step in log.steps:
        converted = converter.convert(step, is_failure=step is scenario.failure)
        if step is scenario.failure:
            failure = converted
    finals = [final for final in log.finals if final.object not in converter.dropped]
    containers = {n: v for n, v in log.containers.items() if converter.dropped.isdisjoint(refs(v))}
    log = replace(
        log, steps=converter.steps, objects=converter.objects, finals=finals, containers=containers
    )
    result = replace(scenario, log=log, failure=failure, exact=False)
    result = result.noting("CuPy's calls run on NumPy, so the last digits may differ.")
    if scenario.failure and not failure:
        result = result.noting("The call that failed needs a GPU, and is left out.")
    return result


class _Converter:
    """Rewrites the steps one by one. A call that NumPy lacks is replaced by its saved outputs."""

    def __init__(self, log: CallLog, sources: Sources) -> None:
        self._log, self._sources = log, sources
        self.objects = {i: _host_object(item) for i, item in log.objects.items()}
        self.dropped = {i for i, item in self.objects.items() if is_cupy(item.type.module)}
        self.steps: list[Step] = []
        self._written = {log.objects[i].storage for step in log.steps for i in written_by(step)}
        self._next_id = max(log.objects, default=0) + 1

    def convert(self, step: Step, is_failure: bool) -> Call | None:
        """Returns what a call became, if it is still a call."""
        if isinstance(step, Call):
            return self._call(step, is_failure)
        if isinstance(step, Bind | Release | Build) and step.object in self.dropped:
            return None
        if isinstance(step, Build) and on_device(self._log.objects[step.object]):
            name = self._log.objects[step.object].type
            raise UsageError(f"A {name} from before the cell cannot be rebuilt without CuPy.")
        self.steps.append(step)
        return None

    def _call(self, call: Call, is_failure: bool) -> Call | None:
        if call.skipped or not involves_cupy(call, self._log):
            self.steps.append(call)
            return call
        if call.raised and not is_failure:
            return None
        try:
            translated = self._translate(call)
        except _NoCounterpart:
            self._stand_in(call)
            return None
        self._append_keeping_views(translated)
        return translated

    def _translate(self, call: Call) -> Call:
        kwargs = {name: value for name, value in call.kwargs if name not in DEVICE_KEYWORDS}
        target, args = call.target, call.args
        name = str(target)
        if call.outputs is not None or name.startswith("cupy.random."):
            raise _NoCounterpart
        if not self.dropped.isdisjoint(refs(call.result)):
            raise _NoCounterpart
        on_gpu = bool(args) and type(args[0]) is Ref and on_device(self._log.objects[args[0].id])
        is_array = on_gpu and self._log.objects[args[0].id].layout is not None
        # A transfer is a copy: on one machine, the two sides must not come to share memory.
        if name == "cupy.asnumpy" or (target == Target(Form.METHOD, "get") and is_array):
            out = kwargs.pop("out", None)
            if out is not None:
                return replace(
                    call,
                    target=Target(Form.SETITEM, "setitem"),
                    args=(out, ..., args[0]),
                    kwargs=(),
                )
            target = _numpy("array" if on_gpu else "asarray")
            args, kwargs = (
                args[:1],
                {"order": args[2] if len(args) > 2 else kwargs.get("order", "C")},
            )
        elif target == Target(Form.METHOD, "set") and is_array:
            target, args = (
                Target(Form.SETITEM, "setitem"),
                (args[0], ..., kwargs.pop("arr", args[-1])),
            )
        elif name in ("cupy.asarray", "cupy.asanyarray") and not on_gpu:
            target = _numpy("array")
            kwargs.pop("copy", None)
        elif target.form is Form.FUNCTION:
            function = self._value(Named(target.module, target.name))
            target = Target(Form.FUNCTION, function.name, function.module)
        elif is_array and target.form in (Form.METHOD, Form.GETATTR):
            self._value(Named("cupy", f"ndarray.{target.name}"))
        return replace(
            call, target=target, args=self._value(args), kwargs=self._value(tuple(kwargs.items()))
        )

    def _value(self, value: Value) -> Value:
        match value:
            case Ref() if value.id in self.dropped:
                raise _NoCounterpart
            case Named():
                if is_cupy((theirs := counterpart(value)).module):
                    raise _NoCounterpart
                return theirs
            case Made():
                return Made(*self._value((value.function, value.args, value.kwargs)))
            case tuple() | list():
                return type(value)(map(self._value, value))
        return value

    def _append_keeping_views(self, call: Call) -> None:
        """CuPy gives a 0-d array where NumPy gives a scalar, which matters once it is written."""
        item = self._log.objects[call.result.id] if type(call.result) is Ref else None
        is_new = item is not None and item.made_by == call.id and on_device(item)
        is_0d = item is not None and item.layout is not None and not item.layout.shape
        if not (item and is_new and is_0d and item.storage in self._written):
            self.steps.append(call)
        elif call.target.form is Form.GETITEM:
            key = call.args[1] if type(call.args[1]) is tuple else (call.args[1],)
            key = key if any(part is Ellipsis for part in key) else (*key, ...)
            self.steps.append(replace(call, args=(call.args[0], key)))
        else:
            scalar, self._next_id = self._next_id, self._next_id + 1
            self.objects[scalar] = replace(self.objects[item.id], id=scalar)
            self.objects[item.id] = replace(self.objects[item.id], made_by=-1)
            wrap = Call(-1, _numpy("asarray"), (Ref(scalar),), result=call.result, site=call.site)
            self.steps += [replace(call, result=Ref(scalar)), wrap, Release(scalar)]

    def _stand_in(self, call: Call) -> None:
        """Leaves the call out, and loads whatever arrays it made or changed."""
        new = defined_by(call, self._log)
        self.dropped.update(i for i in new if self.objects[i].layout is None)
        arrays = [i for i in dict.fromkeys((*new, *call.writes)) if self.objects[i].layout]
        if not arrays or call.raised or not call.finished:
            return
        outputs = dict(call.outputs or ())
        if not outputs.keys() >= set(arrays):
            described = describe_call(call, self._log, self._sources)
            raise UsageError(
                f"NumPy has no counterpart of {described}, and its "
                "results were not saved. Export for CuPy, or reduce to a part without that call."
            )
        self.steps.append(replace(call, skipped="needs a GPU"))
        reason = "computed on the GPU"
        for i in arrays:
            item, data = self.objects[i], outputs[i]
            assert item.layout is not None
            if i in new:
                self.objects[i] = replace(item, layout=replace(item.layout, strides=()))
                self.steps.append(Load(i, data, data.nbytes, snapshot=reason))
            else:
                self.steps.append(Overwrite(i, data, item.layout.dtype, item.layout.shape, reason))


def _numpy(name: str) -> Target:
    return Target(Form.FUNCTION, name, "numpy")


def _host_object(item: Object) -> Object:
    if item.layout is not None and item.layout.device != "host":
        layout = replace(item.layout, device="host")
        return replace(item, type=Named("numpy", "ndarray"), layout=layout)
    if item.type.module.startswith("cupyx.scipy"):
        public = ".".join(part for part in item.type.module.split(".") if part[0] != "_")
        return replace(item, type=counterpart(Named(public, item.type.name)))
    return item
