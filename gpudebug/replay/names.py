"""Which variable holds each object, and for how long."""

import builtins
import functools
import re
from collections import Counter

from gpudebug.errors import FormatError
from gpudebug.replay import prelude
from gpudebug.replay.steps import defined_by
from gpudebug.replay.text import is_name
from gpudebug.store.calls import ArrayView, Bind, Build, CallLog, Load, Object, Release

# A variable of the user's with one of these names gets it only at the very end of the replay.
RESERVED = frozenset(
    {*dir(builtins), *prelude.global_names(), "np", "cp", "numpy", "cupy", "_", "__file__"}
    | {"__builtins__", "get_ipython"}
)
_NEVER = 1 << 62


class Names:
    """Chooses a variable for each object.

    An object keeps one name for life: the user's if it is free, or else a numbered one. A name that
    the cell left bound is reserved for the object that ends up with it, so binding the final names
    never displaces an object that is still alive.
    """

    def __init__(self, log: CallLog) -> None:
        self._objects = log.objects
        self._wanted: dict[int, str] = {}
        self._born: dict[int, int] = {}  # object -> the number of steps that act before its own
        self._last_step: dict[int, int] = {}  # the same count, for the last step that it outlives
        self.alive: dict[int, str] = {}  # object -> its name
        self._holders: dict[str, int] = {}
        self._counts: Counter[str] = Counter()
        self._survey(log)
        self._final_holder = dict.fromkeys(log.containers, -1)
        self._final_holder.update((f.name, f.object) for f in log.finals if is_name(f.name))
        for name, holder in self._final_holder.items():
            if self._final_holder.get(self._wanted.get(holder, "")) != holder:
                self._wanted[holder] = name
        for final in log.finals:
            if final.object not in self._wanted and (name := _name_from_path(final.name)):
                self._wanted[final.object] = name
        self.of_user = {*self._wanted.values(), *self._final_holder}

    def __getitem__(self, object_id: int) -> str:
        try:
            return self.alive[object_id]
        except KeyError:
            raise FormatError(
                f"The recording is damaged: object {object_id} is used while it does not exist."
            ) from None

    def __contains__(self, object_id: int) -> bool:
        return object_id in self.alive

    def define(self, object_id: int, *, may_replace: bool = True) -> str:
        """`may_replace`: the statement may take the name of an object that dies right after it."""
        name = self._wanted.get(object_id)
        if name is None:
            name = self.fresh(_noun(self._objects[object_id]))
        elif not self._is_free(name, object_id, may_replace):
            name = self.fresh(name, first=1)
        self.alive[object_id], self._holders[name] = name, object_id
        return name

    def release(self, object_id: int) -> str | None:
        """The name to delete, unless another object has taken it over."""
        name = self.alive.pop(object_id, None)
        if name is None or self._holders.get(name) != object_id:
            return None
        del self._holders[name]
        return name

    def fresh(self, stem: str, first: int = 0) -> str:
        while True:
            name = f"{stem}_{self._counts[stem] + first}"
            self._counts[stem] += 1
            if name not in self.of_user and name not in self._holders:
                return name

    def _is_free(self, name: str, object_id: int, may_replace: bool) -> bool:
        if name in RESERVED:
            return False
        holder = self._holders.get(name)
        if holder is not None:
            dying = self._last_step.get(holder, _NEVER) <= self._born[object_id]
            if not (may_replace and dying and self._born[holder] < self._born[object_id]):
                return False
        heir = self._final_holder.get(name, object_id)
        if heir == object_id:
            return True
        heir_is_born = self._born.get(heir, 0) if self._wanted.get(heir) == name else _NEVER - 1
        return self._last_step.get(object_id, _NEVER) <= heir_is_born

    def _survey(self, log: CallLog) -> None:
        position = 0
        local_names: dict[int, str] = {}
        for step in log.steps:
            if type(step) is Release:
                self._last_step[step.object] = position
            elif type(step) is Bind:
                if step.name != "_" and is_name(step.name):
                    names = self._wanted if step.is_global else local_names
                    names.setdefault(step.object, step.name)
            else:
                position += 1
                for object_id in defined_by(step, log):
                    self._born[object_id] = position
                if isinstance(step, Load | ArrayView | Build) and (
                    name := _name_from_path(step.name)
                ):
                    self._wanted[step.object] = name
        self._wanted = local_names | self._wanted


def _name_from_path(path: str) -> str:
    """`self.weights[0]` gives `self_weights_0`."""
    name = path if is_name(path) else re.sub(r"\W+", "_", path[:60]).strip("_")
    return name if is_name(name) else ""


def _noun(item: Object) -> str:
    if item.layout is not None:
        return "scalar" if item.scalar is not None else "array"
    return _snake_case(item.type.name)


@functools.lru_cache(maxsize=256)
def _snake_case(type_name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type_name.rpartition(".")[2]).lower().strip("_")
    return words if words.isascii() and words.isidentifier() else "object"
