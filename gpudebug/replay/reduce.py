"""Keeps only the steps that a call, a variable or a failure depends on.

That is every write to a buffer that the goal reads, through any view, back to the last call that
filled all of it. It also takes in earlier draws from the same generator, the settings in force, the
waits between streams and, for an out-of-memory error, the arrays that were alive.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from gpudebug.replay.effects import Effects, changes_form, is_generator, may_hold_arrays
from gpudebug.replay.scenario import keeping
from gpudebug.replay.steps import blocks, defined_by, is_cupy, is_method, used_by
from gpudebug.store.calls import ArrayView, Bind, Call, CallLog, Fill, Object, Release, Step

GLOBAL_RANDOM = -1 << 62  # stands for the state of the libraries' global generators

_SETTINGS = ("seterr", "setbufsize", "use", "setDevice")
_ORDERING = ("synchronize", "deviceSynchronize", "record", "wait_event", "streamSynchronize")
_GRAPHS = ("begin_capture", "end_capture", "launch", "upload")


@dataclass(frozen=True)
class Goal:
    """What a reduced replay must reproduce by the end of the log."""

    calls: Collection[int] = ()
    contents: Collection[int] = ()  # objects, with the right values
    present: Collection[int] = ()  # objects that need only take up their memory


@dataclass
class Slice:
    """The steps that a goal needs, and the objects that must be restored at position `cut`."""

    cut: int
    kept: set[int] = field(default_factory=set)  # positions of steps
    saved: set[int] = field(default_factory=set)  # objects, or GLOBAL_RANDOM, to restore at `cut`
    saved_states: set[int] = field(default_factory=set)


class Slicer:
    """Walks back through a call log from a goal, to find the steps that the goal depends on."""

    def __init__(self, log: CallLog) -> None:
        self._log, self._effects = log, Effects(log)
        self._exits = blocks(log.steps)
        self._entries = {end: start for start, end in self._exits.items()}
        types = {item.type.name for item in log.objects.values() if is_cupy(item.type.module)}
        self._has_streams = any(name.endswith("Stream") for name in types)

    def slice(self, goal: Goal, cut: int = 0) -> Slice:
        """Objects made before position `cut` are left to be restored, where they can be."""
        state, objects, steps = self._effects.state, self._log.objects, self._log.steps
        stuck = {state(i) for i, item in objects.items() if not _restorable(item)} if cut else set()
        if any(
            type(x) is Call and x.uses_global_random and is_cupy(x.target.module) for x in steps
        ):
            stuck.add(GLOBAL_RANDOM)  # CuPy's generator has no state to save
        # These reach into a buffer beyond the arrays that are alive at the cut.
        stuck |= {state(x.of) for x in steps[cut:] if cut and isinstance(x, ArrayView | Fill)}
        while True:
            found = self._walk_back(goal, cut, stuck)
            # What the steps before the cut still make must not be restored as well.
            early = [steps[position] for position in found.kept if position < cut]
            remade = {state(i) for step in early for i in defined_by(step, self._log)}
            if any(type(step) is Call and step.uses_global_random for step in early):
                remade.add(GLOBAL_RANDOM)
            clashes = remade & {i if i == GLOBAL_RANDOM else state(i) for i in found.saved}
            if not clashes:
                return found
            stuck |= clashes

    def reduced(self, found: Slice, restored: Sequence[Step] = ()) -> CallLog:
        """A log of the kept steps, with their objects' names and releases.

        The `restored` steps are inserted at the cut.
        """
        log, effects, alive = self._log, self._effects, set(found.saved)
        kept: list[Step] = []
        stale: set[int] = set()  # states that miss a write
        for position, step in enumerate(log.steps):
            if position == found.cut:
                kept += restored
                stale -= found.saved_states
            if position in found.kept:
                alive.update(defined_by(step, log))
                kept.append(step)
                stale.discard(effects.replaced(step))
            elif isinstance(step, Bind | Release):
                if step.object in alive:
                    kept.append(step)
            else:
                stale |= effects.changed(step)
        wrong = {final.object for final in log.finals if effects.state(final.object) in stale}
        return keeping(log, kept, wrong)

    def _walk_back(self, goal: Goal, cut: int, stuck: set[int]) -> Slice:
        log, effects, found = self._log, self._effects, Slice(cut)
        needed = {*goal.contents, *goal.present}
        states = {effects.state(i) for i in goal.contents}
        open_blocks = {start: 0 for start, end in self._exits.items() if end == len(log.steps)}
        last_wait = None
        for position in range(len(log.steps) - 1, -1, -1):
            if position == cut - 1:
                found.saved = {i for i in needed if effects.state(i) not in stuck}
                found.saved_states = {effects.state(i) for i in found.saved}
                found.saved |= ({GLOBAL_RANDOM} & states) - stuck
                needed -= found.saved
                states &= stuck
            step = log.steps[position]
            if isinstance(step, Bind | Release):
                continue
            if position in self._entries:
                open_blocks[self._entries[position]] = len(found.kept)
                continue
            new = defined_by(step, log)
            keep = (type(step) is Call and step.id in goal.calls) or not needed.isdisjoint(new)
            if position in open_blocks:
                keep |= len(found.kept) > open_blocks.pop(position)
                if keep:
                    found.kept.add(self._exits[position])
            elif _waits(step):
                keep |= self._has_streams and _signature(step) != last_wait
            elif not keep:
                keep = self._bears(step, states) or (
                    changes_form(step) and not needed.isdisjoint(used_by(step))
                )
            if keep:
                found.kept.add(position)
                last_wait = _signature(step) if _waits(step) else None
                states.discard(effects.replaced(step))
                states |= effects.read(step)
                if type(step) is Call and step.uses_global_random:
                    states.add(GLOBAL_RANDOM)
                needed.difference_update(new)
                needed.update(used_by(step))
        found.kept.discard(len(log.steps))
        return found

    def _bears(self, step: Step, states: set[int]) -> bool:
        """Whether the step changes one of these states, or a setting that affects later calls."""
        if type(step) is Call and not step.skipped:
            if step.uses_global_random and GLOBAL_RANDOM in states:
                return True
            name = step.target.name
            if name in _SETTINGS or is_method(step, "__enter__", "__exit__", *_GRAPHS):
                return True
            if name.startswith("set_") and not step.uses_global_random and not step.writes:
                return True
        return not states.isdisjoint(self._effects.changed(step))


def _waits(step: Step) -> bool:
    return type(step) is Call and step.target.name in _ORDERING and not step.skipped


def _signature(step: Step) -> object:
    return (step.target, step.args) if type(step) is Call else None


def _restorable(item: Object) -> bool:
    if item.layout is None:
        return is_generator(item) and not is_cupy(item.type.module)
    return not may_hold_arrays(item)
