"""Puts a difference between CuPy and NumPy in words."""

import textwrap
from typing import Any, NamedTuple

import numpy as np

from gpudebug.capture.calls.memory import is_array
from gpudebug.capture.checks.calls import CheckedCall
from gpudebug.libraries.cupy.against import equivalents
from gpudebug.libraries.cupy.against.host_call import HostCall
from gpudebug.libraries.cupy.against.judging import Difference, How, Judge
from gpudebug.store.calls import Form

MOST_OPERANDS = 3
_FLOORING = ("floordiv", "ifloordiv", "floor_divide", "mod", "imod", "remainder", "divmod")


class Words(NamedTuple):
    headline: str
    details: list[str]
    advice: str = ""


class Account:
    """Of one call's difference."""

    def __init__(self, call: CheckedCall, twin: HostCall, judge: Judge, found: Difference) -> None:
        self._call, self._twin, self._judge, self._found = call, twin, judge, found
        self._other = "SciPy" if call.place.scopes[0].startswith("cupyx.scipy") else "NumPy"
        steps = twin.steps[-len(found.index) :] if twin.steps else [1] * len(found.index)
        self._index = [at * step for at, step in zip(found.index, steps, strict=False)]

    def words(self, is_first: bool) -> Words:
        """`is_first`: no earlier call differed by as much."""
        found, other = self._found, self._other
        call = f"`{self._call.expression}` at {self._call.where}"
        if found.how is How.ROUNDING:
            return Words(f"{call} differs from {other} only by rounding.", self._elements())
        if found.how is How.FORM:
            headline = f"{call} gives {found.gpu} where {other} gives {found.host}."
            return Words(f"{headline} The values agree.", [])
        if found.how is How.EQUIVALENT:
            headline = f"{call} gives another result than {other}, and both are right."
            return Words(headline, [f"{equivalents.freedom(self._twin.name)}. {self._worst()}"])
        verb = "is the first call whose result differs" if is_first else "also differs"
        headline = f"{call} {verb} from {other}'s." if is_first else f"{call} {verb} from {other}."
        if found.how is How.RAISES:
            error = textwrap.shorten(found.host, 200, placeholder=" ...").rstrip(".")
            details = [f"CuPy carries on where {other} raises {error}."]
            return Words(headline, details, "mend the inputs, since the GPU's result means nothing")
        if found.how is How.SHAPE:
            return Words(headline, [f"The GPU gives {found.gpu}, and {other} {found.host}."])
        cause, advice = self._cause()
        return Words(headline, [*self._elements(), cause], advice)

    def _elements(self) -> list[str]:
        found = self._found
        among = f"{found.size:,} {'sampled ' * bool(self._twin.steps)}elements"
        beyond = " by more than rounding" * (found.how is How.VALUES and _is_float(found.host))
        count = f"{found.count:,} of {among} {'differs' if found.count == 1 else 'differ'}{beyond}."
        sentences = [count] * (found.size > 1) + [self._worst()]
        if (wide := found.wide()) is not None and (_is_float(wide) or found.how is How.ROUNDING):
            sentences.append(f"In float64, {self._other} gives {wide!s}.")
        return [" ".join(sentences)]

    def _worst(self) -> str:
        found, name = self._found, self._output_name()
        if self._index:
            name = f"`{name}{self._index}`" if name else f"element {self._index}"
        lead = "For example" if found.how is How.EQUIVALENT else "At worst"
        subject = f"{lead}, {name}" if self._index else f"`{name}`" if name else "It"
        if self._judge.results > 1 and found.output < self._judge.results:
            subject += f" of output {found.output}" if self._index else f" (output {found.output})"
        given = [f"`{name}` holds {value!s}" for name, value in self._inputs() if name]
        where = f", where {' and '.join(given[:MOST_OPERANDS])}" * bool(given)
        return f"{subject} is {found.gpu!s} on the GPU and {found.host!s} in {self._other}{where}."

    def _output_name(self) -> str:
        position = self._found.output - self._judge.results
        if position >= 0:
            return self._name_of(self._twin.arrays[self._judge.written[position]])
        return self._call.place.wording().target if self._judge.results == 1 else ""

    def _name_of(self, array: Any) -> str:
        if array is self._twin.region:
            return self._call.place.wording().target
        return self._call.name_of(array)

    def _inputs(self) -> list[tuple[str, Any]]:
        """The operands' elements that an elementwise call made the worst one from."""
        twin, index = self._twin, self._found.index
        found = []
        for array in twin.arrays if twin.is_elementwise else ():
            copy = twin.copies[id(array)]
            is_output = array is twin.region or array is self._call.kwargs.get("out")
            if is_array(copy) and copy.ndim <= len(index) and not is_output:
                last = zip(index[len(index) - copy.ndim :], copy.shape, strict=True)
                found.append((self._name_of(array), copy[tuple(at % n for at, n in last)]))
        return found

    def _cause(self) -> tuple[str, str]:
        """For the differences that CuPy is known to have. Also gives the advice."""
        found, twin = self._found, self._twin
        inputs = [value for _, value in self._inputs()]
        if isinstance(found.gpu, np.integer):
            limits = np.iinfo(found.gpu.dtype)
            if any(_is_float(x) and not limits.min <= x.real.item() <= limits.max for x in inputs):
                return (
                    f"A float that {limits.dtype} cannot hold has no defined value as one, and "
                    "processors differ in what they give.",
                    "clip the values and replace NaN before the cast",
                )
            if twin.name in (*_FLOORING, "fmod") and 0 in inputs[1:]:
                return "Integer division by zero has no defined result.", ""
        elif twin.name in _FLOORING:
            return "CuPy takes the floor of a rounded quotient, and NumPy of the exact one.", ""
        is_assignment = self._call.place.target.form is Form.SETITEM and twin.region is None
        if is_assignment or twin.name in ("put", "put_along_axis"):
            return (
                "Where an index is repeated, NumPy stores the last value and a GPU any of them.",
                "make the indices unique, or add the values up with `cupy.add.at`",
            )
        if any(map(_is_subnormal_float32, inputs)):
            return "CuPy's kernels take float32 numbers below 1.2e-38 for zero.", ""
        return "", ""


def _is_float(value: Any) -> bool:
    return isinstance(value, np.inexact)


def _is_subnormal_float32(value: Any) -> bool:
    return isinstance(value, np.float32) and bool(0 < abs(value) < np.finfo("f4").smallest_normal)
