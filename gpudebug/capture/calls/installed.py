"""Decides which calls into installed libraries, such as scikit-learn, a replay repeats.

Such a call is *admitted* to the log if a replay can rebuild all its arguments. Otherwise it runs as
untraced code, and the user's callbacks beneath it are traced. An admitted call is *guarded* while
it runs: if it reaches outside the process, snapshots take its place.

Generators, such as that of `KFold.split`, are not replayed, and the arrays that they yield are
snapshots. So is the result of a property that is called at once, as in `transform.inverse(points)`.
A call that draws from Python's `random` is not repeated. Neither is one with another library's
device array, or an object that hides much memory, since looking inside would copy that memory.
"""

import itertools
import random
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from gpudebug.capture.calls import _taps, effects, outside
from gpudebug.capture.calls.codes import Admission, Kind
from gpudebug.capture.calls.holders import Holders
from gpudebug.capture.calls.names import LIBRARIES, package_of
from gpudebug.capture.calls.objects import Objects
from gpudebug.capture.calls.writer import Writer
from gpudebug.heap.inert import members_of
from gpudebug.store.calls import READS_A_FILE, Form, Site, Target

MOST_IDLE_CALLS = 20  # in a row on one line; after that, its calls are not worth logging
MOST_LOOKED_AT_ITEMS = 1000


@dataclass(slots=True)
class Guard:
    """What is known about an admitted call while it runs."""

    call_id: int
    place: tuple[Site, Target]
    has_numbers: bool  # among its arguments
    texts: list[str]
    figures: list[object] = field(default_factory=outside.figures)
    random_state: object = field(default_factory=random.getstate)
    thread: int = field(default_factory=threading.get_ident)
    effect: str = ""  # why it must not be repeated


class Installed:
    """Admits and guards the calls that involve installed libraries."""

    def __init__(self, writer: Writer, objects: Objects, holders: Holders) -> None:
        self._writer = writer
        self._objects = objects
        self._holders = holders
        self._guards: dict[int, Guard] = {}
        self._idle_calls: Counter[tuple[Site, Target]] = Counter()
        self._packages: set[str] = set()

    def admit(self, site: Site, target: Target, values: list[Any]) -> Admission:
        is_wanted = self._idle_calls[site, target] < MOST_IDLE_CALLS or any(map(_taps.find, values))
        if is_wanted and self._holders.has_time():
            with self._holders.timed():
                if self._may_compute(target, values) and self._objects.can_rebuild(values):
                    return Admission.GUARDED
        return Admission.PLAINLY if self._is_numpys(target, values) else Admission.NOT

    def _may_compute(self, target: Target, values: list[Any]) -> bool:
        """An attribute or an item of an older object, such as a setting, rarely does."""
        if target.form in (Form.FUNCTION, Form.METHOD) or any(map(_taps.find, values)):
            return True
        return self._holders.holdings(values).has_numbers

    def _is_numpys(self, target: Target, values: list[Any]) -> bool:
        """Whether the call would be traced whatever its other arguments are."""
        if target.form is Form.FUNCTION:
            return target.module.partition(".")[0] in LIBRARIES
        is_symmetric = target.form is Form.OPERATOR and target.name not in effects.WRITING_OPERATORS
        kinds = map(self._holders.kind, values if is_symmetric else values[:1])
        return any(kind in (Kind.SCALAR, Kind.LIBRARY) for kind in kinds)

    def guard(self, call_id: int, site: Site, target: Target, values: list[Any]) -> Guard:
        self._packages |= {target.module.partition(".")[0], *map(package_of, map(type, values))}
        given = itertools.islice(effects.leaves(values, whole=True), MOST_LOOKED_AT_ITEMS)
        texts = [value for value in given if type(value) is str]
        has_list = any(type(value) is list and value for value in values)  # in place of an array
        has_numbers = has_list or self._holders.holdings(values).has_numbers
        guard = Guard(call_id, (site, target), has_numbers, texts)
        self._guards[call_id] = guard
        return guard

    def audited(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An event in another thread counts too, since the call may have started that thread."""
        effect = outside.effect_of(event, arguments)
        for guard in list(self._guards.values()) if effect else ():
            is_news = guard.effect in ("", READS_A_FILE) and guard.effect != effect
            if is_news and not outside.is_incidental(guard.thread == threading.get_ident()):
                guard.effect = effect
                self._writer.amend(guard.call_id, "skipped", effect)  # the process may die in it

    def release(self, guard: Guard) -> str:
        """Returns why the call must not be repeated, or "" if it may be."""
        self._guards.pop(guard.call_id, None)
        if outside.figures() != guard.figures:
            return outside.PLOTS
        if guard.effect:
            return guard.effect
        if outside.names_a_file(guard.texts):
            return "uses a file"
        return (
            "draws from Python's random module" if random.getstate() != guard.random_state else ""
        )

    def note_use(self, guard: Guard, result: Any, changed: bool) -> None:
        """Marks a call that gave no array and changed nothing. A score counts as an array."""
        target = guard.place[1]
        scores = (float, int, bool) if target.form in (Form.FUNCTION, Form.METHOD) else (float,)
        is_score = guard.has_numbers and any(type(x) in scores for x in effects.leaves(result))
        is_setting = target.form is Form.FUNCTION and target.name.startswith(("set_", "seed"))
        held = self._holders.holdings(result)
        if changed or is_score or is_setting or (held.has_numbers and not held.obstacle):
            del self._idle_calls[guard.place]
        else:
            self._writer.amend(guard.call_id, "is_idle", True)
            self._idle_calls[guard.place] += self._holders.kind(result) is not Kind.INSTALLED

    def versions(self) -> dict[str, str]:
        others = sorted(self._packages - sys.stdlib_module_names)
        found = {name: members_of(name).get("__version__") for name in others}
        return {name: version for name, version in found.items() if type(version) is str}
