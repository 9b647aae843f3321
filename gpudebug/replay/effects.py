"""Which objects share state, and which calls change it."""

from gpudebug.replay.steps import defined_by, is_cupy, is_method, used_by, written_by
from gpudebug.store.calls import ArrayView, Build, Call, CallLog, Form, Object, Ref, Step

_UNINITIALISED = {"empty", "empty_like", "ndarray", "empty_pinned", "empty_like_pinned"}
_UNINITIALISED |= {"masked_all", "masked_all_like", "recarray", "chararray"}


def is_generator(item: Object) -> bool:
    return item.layout is None and item.type.module.startswith(("numpy.random", "cupy.random"))


def may_hold_arrays(item: Object) -> bool:
    """True of iterators, flags and sparse matrices; false of generators, kernels and streams."""
    if item.layout is not None:
        return item.type.name == "MaskedArray" or item.layout.dtype_name == "object"
    module = item.type.module
    return not is_generator(item) and (not is_cupy(module) or module.startswith("cupyx"))


class Effects:
    """Works out which states each step reads and changes.

    A *state* is a group of objects that can change together: a buffer with all its views, and any
    object that holds one of them or is held by one.
    """

    def __init__(self, log: CallLog) -> None:
        self._log = log
        self._parents: dict[int, int] = {}
        self._owners: dict[int, int] = {}  # storage -> the array that covers all of it, or -1
        for step in log.steps:
            new = defined_by(step, log)
            for i in new:
                self._owners.setdefault(log.objects[i].storage, i if _covers(step) else -1)
            if type(step) is ArrayView:
                self._join([step.object, step.of])
            elif type(step) is Call or type(step) is Build:
                self._join_holders([log.objects[i] for i in (*used_by(step), *new)])

    def state(self, object_id: int) -> int:
        storage = self._log.objects[object_id].storage
        key = storage if storage >= 0 else ~object_id
        while (parent := self._parents.get(key, key)) != key:
            self._parents[key] = self._parents.get(parent, parent)
            key = parent
        return key

    def changed(self, step: Step) -> set[int]:
        """The states that the step may change.

        A call may change any object that it uses, other than an array or a plain kernel.
        """
        if type(step) is Call and step.is_idle:
            return set()
        objects, states = self._log.objects, {self.state(i) for i in written_by(step)}
        for i in used_by(step):
            item = objects[i]
            if may_hold_arrays(item) or is_generator(item) or changes_form(step):
                states.add(self.state(i))
        return states

    def read(self, step: Step) -> set[int]:
        """The states whose contents matter to the step."""
        states = {self.state(i) for i in used_by(step)}
        if (replaced := self.replaced(step)) is not None:
            return states - {replaced}
        return states

    def replaced(self, step: Step) -> int | None:
        """The state whose every byte the step sets anew, without reading it."""
        if type(step) is not Call or step.raised or len(step.writes) != 1:
            return None
        target = step.writes[0]
        state = self.state(target)
        if self._owners.get(state) != target or state in self._parents:
            return None
        alone = sum(self.state(i) == state for i in used_by(step)) == 1
        return state if alone and _sets_everything(step, Ref(target)) else None

    def uninitialised(self) -> dict[int, Call]:
        """Object -> the call of `empty` whose unwritten memory may have reached its contents."""
        origins: dict[int, Call] = {}
        for step in self._log.steps:
            if type(step) is not Call:
                continue
            if _leaves_unset(step) or _may_leave_unset(step):
                origins.update((self.state(i), step) for i in defined_by(step, self._log))
            elif origins:
                source = next((origins[s] for s in self.read(step) if s in origins), None)
                if source is not None:
                    made = {self.state(i) for i in defined_by(step, self._log)}
                    origins.update(dict.fromkeys(made | self.changed(step), source))
        states = ((i, self.state(i)) for i in self._log.objects) if origins else ()
        return {i: origins[state] for i, state in states if state in origins}

    def _join_holders(self, items: list[Object]) -> None:
        if any(map(may_hold_arrays, items)):
            self._join([item.id for item in items if item.scalar is None])
        else:
            self._join([item.id for item in items if is_generator(item)])

    def _join(self, object_ids: list[int]) -> None:
        states = {self.state(i) for i in object_ids}
        if len(states) > 1:
            self._parents.update(dict.fromkeys(states, min(states)))


def never_written(log: CallLog) -> set[int]:
    """The final arrays that still hold whatever was in the memory that `empty` gave them."""
    objects = log.objects
    storages: set[int] = set()
    for step in log.steps:
        if type(step) is Call and _leaves_unset(step):
            storages.update(objects[i].storage for i in defined_by(step, log))
        elif storages:
            lent = any(objects[i].layout is None for i in defined_by(step, log))  # as by `flat`
            touched = used_by(step) if lent else written_by(step)
            storages.difference_update(objects[i].storage for i in touched)
    return {final.object for final in log.finals if objects[final.object].storage in storages}


def _leaves_unset(call: Call) -> bool:
    if call.target.name not in _UNINITIALISED or call.target.form is not Form.FUNCTION:
        return False
    return call.target.name != "ndarray" or not used_by(call)  # it may wrap a buffer


def _may_leave_unset(call: Call) -> bool:
    """`nditer` can allocate its outputs, and so does a ufunc that is told to skip some items."""
    keywords = dict(call.kwargs)
    masked = "where" in keywords and keywords.get("out") is None and len(call.args) <= 2
    return call.target.name == "nditer" or (masked and call.target.form is Form.FUNCTION)


def _covers(step: Step) -> bool:
    """Whether the array that the step makes is known to be the whole of its buffer."""
    makers = ("empty", "zeros", "ones", "full", "copy", "array", "arange")
    return type(step) is Call and step.target.name.removesuffix("_like") in makers


def changes_form(step: Step) -> bool:
    """Whether the step changes an array's shape or flags.

    That matters even to a later call that overwrites the contents.
    """
    sets = type(step) is Call and step.target.form is Form.SETATTR
    return sets or is_method(step, "resize", "setflags")


def _sets_everything(call: Call, target: Ref) -> bool:
    if call.target.form is Form.SETITEM:
        return bool(call.args[1] is Ellipsis or call.args[1] == slice(None))
    if is_method(call, "fill", "set"):
        return True
    if call.target.form is not Form.FUNCTION or call.target.module not in ("numpy", "cupy"):
        return False
    keywords = dict(call.kwargs)
    if call.target.name == "copyto":
        return len(call.args) == 2 and "where" not in keywords
    return bool(keywords.get("out") == target) and "where" not in keywords
