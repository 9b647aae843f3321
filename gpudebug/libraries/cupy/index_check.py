"""Finds the indices that CuPy silently wraps around, and assignments through repeated ones."""

import math
import re
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpudebug.analysis.findings import Kind, Severity
from gpudebug.capture.calls.effects import short_name
from gpudebug.capture.calls.memory import is_device_array
from gpudebug.capture.checks.calls import WRAPPERS, CallCheck, CheckedCall, LibraryCall, When
from gpudebug.capture.checks.log import Where
from gpudebug.capture.checks.words import element
from gpudebug.capture.probes.checks import ChecksProbe
from gpudebug.capture.tensors.places import Place
from gpudebug.libraries.cupy.index_kernels import IndexKernels, Verdict
from gpudebug.libraries.cupy.index_uses import RULES, SPARSE, Assignment, Index, Use, use_of
from gpudebug.store.calls import Form, Target

_CUPY = ("cupy", "cupyx")
_PACKAGES = (*_CUPY, "numpy", "operator")
_AUGMENTING = re.compile(r"\s*[-+*/%&|^<>@]+=")


@dataclass(frozen=True, slots=True)
class _Seen:
    """What a finding says of a call. It keeps no array alive."""

    where: Where
    time_ns: int
    array: str
    indices: tuple[str, ...]
    writes: bool


class IndexCheck(CallCheck):
    """The first call at a place is judged at once, and later ones in batches."""

    def __init__(self, checks: ChecksProbe) -> None:
        self.kernels = IndexKernels(checks)
        self._checks = checks
        self._log = checks.log
        self._tally = checks.log.tally("the indices of {}", "CuPy call")
        self._names: dict[tuple[Place, int], list[str]] = {}
        self._reported: set[tuple[str, int]] = set()  # lines

    def wants(self, place: Place, function: Any) -> When:
        target = place.target
        if target.form in (Form.GETITEM, Form.SETITEM):
            return When.ALWAYS if place.scopes[0].startswith(SPARSE) else When.GIVEN_ARRAY_KEY
        if type(function) in WRAPPERS:  # the arrays may be inside it
            return When.ALWAYS
        return When.GIVEN_DEVICE_ARRAYS if _has_rule(target) else When.NEVER

    def before(self, call: CheckedCall) -> tuple[Use, _Seen, bool] | None:
        inner = call.unwrapped()
        if not (inner and (call.is_traced or _has_rule(inner.target))):
            return None
        if not self._checks.scratch.is_usable():
            return None
        with self._checks.scratch.allocating():
            use = use_of(short_name(inner.target), _arguments(inner), inner.kwargs)
        if use is None:
            return None
        key = call.place, len(use.indices)
        if is_first := key not in self._names:
            named = (use.array, *(index.given for index in use.indices))
            self._names[key] = list(map(call.name_of, named))
        array, *names = self._names[key]
        seen = _Seen(call.where, self._checks.session.now_ns(), array, tuple(names), use.writes)
        is_due = not (use.may_wrap or _is_augmented(call.place))
        self._tally.count += is_due
        for number, index in enumerate(use.indices if is_due else ()):
            least = -index.size * index.from_end
            facts = index._replace(given=None, values=None), index.values.shape
            tell = partial(self._out_of_range, seen, number, *facts)
            if is_device_array(index.values):
                self.kernels.in_range(index.values, least, index.size, tell)
            elif (
                bad := np.flatnonzero((index.values < least) | (index.values >= index.size))
            ).size:
                tell(Verdict(bad.size, int(bad[0]), int(index.values.flat[bad[0]])))
        if is_first:
            self.kernels.fetch()
        is_reported = (seen.where.filename, seen.where.lineno) in self._reported
        return (use, seen, is_first) if not is_reported and _may_lose_values(use) else None

    def after(self, call: CheckedCall, state: tuple[Use, _Seen, bool], result: Any) -> None:
        """If an element now differs from a value that was assigned to it, another value won."""
        use, seen, is_first = state
        assert use.assignment
        cupy, first_axis = sys.modules["cupy"], use.assignment.first_axis
        with self._checks.scratch.allocating():
            held = use.assignment.read_back()
            given = _as_assigned(use.assignment, held)
            rank = max(index.values.ndim for index in use.indices)
            indices = cupy.asarray(use.indices[0].values)
            indices = indices[(..., *[None] * (held.ndim - first_axis - rank))]
        shapes = [index.values.shape for index in use.indices]
        tell = partial(self._repeated, seen, held.shape, first_axis + rank, shapes)
        self.kernels.none_lost(indices, given, held, tell)
        if is_first:
            self.kernels.fetch()

    def _out_of_range(
        self, seen: _Seen, number: int, index: Index, shape: tuple[int, ...], verdict: Verdict
    ) -> None:
        where, name, size = seen.where, seen.indices[number], index.size
        self._reported.add((where.filename, where.lineno))
        if self._log.repeats(Kind.INDEX, where, topic := (seen.array, index.axis)):
            return
        position = [int(each) for each in np.unravel_index(verdict.position, shape)]
        array = f"`{seen.array}`" if seen.array else "the array"
        extent = array if index.axis is None else f"axis {index.axis} of {array}"
        found = f" at {element(name, position, 'the indices')}" if name or position else ""
        is_literal = not position and name == str(verdict.index)
        headline = (
            f"Index {verdict.index}{'' if is_literal else found} is out of range at {where}: "
            f"{extent} has size {size}."
        )
        details = ["NumPy would raise IndexError."]
        if size:
            did = "wrote to" if seen.writes else "used"
            details[0] += f" CuPy wrapped it around, and {did} index {verdict.index % size}."
        if verdict.count > 1:
            details.append(f"{verdict.count:,} of {math.prod(shape):,} indices are out of range.")
        severity, advice = Severity.ERROR, "correct the indices, or take them modulo the size"
        advice += " if they are meant to wrap"
        if where.scopes[1].partition(".")[0] in _CUPY:
            severity, advice = Severity.REMARK, ""
            details.append("This is CuPy's own code, which may count on that.")
        self._log.report(
            *(severity, Kind.INDEX, where, headline, details, advice),
            arrays=(seen.array, name),
            topic=topic,
            evidence={"index": verdict.index, "at": position, "axis": index.axis, "size": size},
            time_ns=seen.time_ns,
        )

    def _repeated(
        self,
        seen: _Seen,
        shape: tuple[int, ...],
        end_axis: int,
        index_shapes: list[tuple[int, ...]],
        verdict: Verdict,
    ) -> None:
        where = seen.where
        if (line := (where.filename, where.lineno)) in self._reported:
            return
        self._reported.add(line)
        position, elements = np.unravel_index(verdict.position, shape)[:end_axis], []
        for name, own in zip(seen.indices, index_shapes, strict=True):
            steps = zip(position[end_axis - len(own) :], own, strict=True)
            elements.append(element(name, [int(at) % n for at, n in steps], "the indices"))
        which = f"index {verdict.index} at" if len(elements) == 1 else "the element chosen by"
        array = f"`{seen.array}`" if seen.array else "an array"
        self._log.report(
            *(Severity.REMARK, Kind.INDEX, where),
            f"Different values were assigned to one element of {array} at {where}: "
            f"{which} {' and '.join(elements)} is repeated.",
            ["NumPy keeps the last of them. On a GPU it is undefined which one stays."],
            "make the indices unique, or use `cupy.add.at` to add the values up",
            arrays=(seen.array, *seen.indices),
            topic="repeated",
            time_ns=seen.time_ns,
        )


def _has_rule(target: Target) -> bool:
    is_known = target.form is Form.METHOD or target.module.partition(".")[0] in _PACKAGES
    return is_known and short_name(target) in RULES


def _is_augmented(place: Place) -> bool:
    """Whether it is the store of `a[i] += b`, whose load has had the same indices."""
    words = place.wording()
    rest = words.expression.removeprefix(words.target)
    return place.target.form is Form.SETITEM and bool(_AUGMENTING.match(rest))


def _arguments(call: LibraryCall) -> list[Any]:
    """As the function of the same name takes them."""
    args, target = call.args, call.target
    is_method = target.form is Form.METHOD or target.name.startswith("ndarray.")
    if is_method and short_name(target) == "compress":
        return [*args[1:2], args[0], *args[2:]] if args[1:] else []
    return args[1:] if args and type(args[0]).__name__ == "ufunc" else args


def _may_lose_values(use: Use) -> bool:
    """Whether indices may repeat with different values, in a way that reading back would show."""
    if not use.assignment:
        return False
    values, indices = use.assignment.values, [index.values for index in use.indices]
    if not (type(values) in (list, tuple) or is_device_array(values) or type(values) is np.ndarray):
        return False
    if (len(values) == 0 if type(values) in (list, tuple) else values.size <= 1) or not all(
        use.array.shape
    ):
        return False
    on_device = list(filter(is_device_array, [values, *indices]))
    if any(sys.modules["cupy"].may_share_memory(use.array, each) for each in on_device):
        return False  # the assignment changes what it would be compared with
    most = max(each.size for each in indices)
    if len(indices) == 1 and not is_device_array(indices[0]):
        return bool(np.unique(indices[0].astype(np.int64) % use.indices[0].size).size < most)
    return bool(most > 1)


def _as_assigned(assignment: Assignment, held: Any) -> Any:
    cupy, values = sys.modules["cupy"], assignment.values
    if is_device_array(values) and values.dtype.kind == "c" and held.dtype.kind not in "cb":
        values = values.real  # without a second warning
    given = cupy.asarray(values, held.dtype)
    if assignment.cycles:
        return (
            given.reshape(held.shape) if given.size == held.size else cupy.resize(given, held.shape)
        )
    return given[(0,) * max(0, given.ndim - held.ndim)]
