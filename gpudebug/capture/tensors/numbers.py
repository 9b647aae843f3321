"""Writes the findings on wrong or surprising numbers that are not NaN or inf."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpudebug.analysis.findings import Kind
from gpudebug.analysis.tensors.nonfinite import evidence
from gpudebug.analysis.tensors.nonfinite.calls import Buffer, MeasuredCall, Tensor
from gpudebug.analysis.tensors.nonfinite.operations import family
from gpudebug.analysis.tensors.nonfinite.origins import place_of
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors import integers
from gpudebug.capture.tensors.codes import Arithmetic, Trait
from gpudebug.capture.tensors.containers import AxisLabels
from gpudebug.capture.tensors.expected import Expected
from gpudebug.capture.tensors.places import Place
from gpudebug.store.tables.nonfinite import NUMBERS

MAX_ROWS = 200
MAX_CALLS_FOLLOWED = 8
# Code that chooses between two results, or works on bits, expects some values to wrap.
_DISCARDING = frozenset(
    {"where", "select", "choose", "and", "iand", "bitwiseand", "xor", "ixor", "bitwisexor"}
    | {"rshift", "irshift", "rightshift", "remainder"}
)


@dataclass(slots=True)
class Suspicion:
    """Marks a buffer that holds wrong integers, or what the next few calls made of them."""

    row: dict[str, Any]
    calls_left: int = MAX_CALLS_FOLLOWED


class Numbers:
    """Examines calls whose statistics are known. Each place is reported once."""

    def __init__(self, session: SessionWriter, expected: Expected) -> None:
        self._session = session
        self._expected = expected
        self._told: set[tuple[Kind, object]] = set()

    def examine_integers(
        self, call: MeasuredCall, place: Place, operands: Sequence[integers.Operand], others: Any
    ) -> None:
        output, is_cast = call.outputs[0], place.arithmetic is Arithmetic.CAST
        if place.traits & Trait.HAS_WRAPPED or not _are_aligned([*operands, output]):
            return
        if integers.is_sure_to_fit(place.arithmetic, operands, output.dtype):
            return
        place.traits |= Trait.AVOIDS_LANE
        wrong = integers.find_wrong(place.arithmetic, call.op, operands, others, output)
        if wrong is None:
            return
        place.traits |= Trait.HAS_WRAPPED
        given = [operand for operand in operands if isinstance(operand, Tensor)]
        if self._expected(call, None) or any(self._expected(call, tensor) for tensor in given):
            return
        # The position is in the operand if a cast writes it through an index.
        frame = given[0] if is_cast and given else output
        got = (
            evidence.value_at(output, wrong.position, output)
            if frame.shape == output.shape
            else None
        )
        exact = f"{wrong.exact:.0f}" if abs(wrong.exact) < 2**53 else f"{wrong.exact:.6g}"
        became = f"{exact} became {got}" if got is not None else f"{exact} does not fit"
        verb = "lost values in a cast to" if is_cast else "wrapped around in"
        self._tell(
            Kind.LOSSY_CAST if is_cast else Kind.INTEGER_OVERFLOW,
            call,
            place,
            f"{place_of(call)} {verb} {output.dtype}: {became}.",
            _facts(call, wrong, given, frame, place.arithmetic < Arithmetic.SUM or is_cast),
            _advice(call, wrong, is_cast),
            output.buffer,
        )

    def follow(self, call: MeasuredCall) -> None:
        """Passes suspicions on, and clears one whose values the call chooses among or masks."""
        for suspicion in {id(s): s for t in call.inputs if (s := t.buffer.suspicion)}.values():
            is_patched = call.op == "setitem" and call.inputs[0].buffer.suspicion is suspicion
            is_cleared = family(call.op) in _DISCARDING or (is_patched and call.inputs[0].written)
            if is_cleared and suspicion.calls_left > 0:
                self._session.append(NUMBERS, True, **suspicion.row | {"harmless": True})
            suspicion.calls_left = 0 if is_cleared else suspicion.calls_left - 1
            for tensor in (*call.inputs, *call.outputs):
                is_its = tensor in call.outputs or tensor.buffer.suspicion is suspicion
                if is_its and tensor.buffer.suspicion in (None, suspicion):
                    tensor.buffer.suspicion = suspicion if suspicion.calls_left > 0 else None

    def examine_promotion(self, call: MeasuredCall, place: Place) -> None:
        narrow = next((t for t in call.inputs if t.dtype == np.float32 and t.size > 1), None)
        if narrow and not self._expected(call, None):
            wide = [call.name_of(t) or "an operand" for t in call.inputs if t.dtype.itemsize == 8]
            self._tell(
                Kind.PROMOTION,
                call,
                place,
                f"{place_of(call)} turned float32 data ({call.name_of(narrow) or 'an input'}) into "
                "float64, which takes twice the memory and is slow on most GPUs.",
                f"That is because {wide[0]} has 64 bits." if wide else "",
            )

    def changed_in_place(self, call: MeasuredCall, place: Place, name: str) -> None:
        what = f"`{name}`" if name else "an array"
        since = (
            "an earlier cell" if "execution_count" in self._session.meta else "before the recording"
        )
        self._tell(
            Kind.CHANGED_IN_PLACE,
            call,
            name or place,
            f"{place_of(call)} changed {what}, from {since}, in place. A second run starts from "
            "the changed values.",
        )

    def _tell(
        self,
        kind: Kind,
        call: MeasuredCall,
        once_for: object,
        headline: str,
        detail: str = "",
        advice: str = "",
        followed: Buffer | None = None,
    ) -> None:
        if (kind, once_for) in self._told or len(self._told) >= MAX_ROWS:
            return
        self._told.add((kind, once_for))
        row = {"kind": kind.value, "headline": headline, "detail": detail, "advice": advice}
        row |= {name: getattr(call, name) for name in ("call_id", "op", "filename", "lineno")}
        self._session.append(NUMBERS, True, **row)
        if followed:
            followed.suspicion = Suspicion(row)


def _are_aligned(operands: list[integers.Operand]) -> bool:
    labels = [x.labels for x in operands if isinstance(x, Tensor) and x.labels and x.shape]
    return all(isinstance(x, AxisLabels) and x.matches(labels[0]) for x in labels)  # type: ignore[arg-type]


def _facts(
    call: MeasuredCall,
    wrong: integers.Wrong,
    given: list[Tensor],
    frame: Tensor,
    is_elementwise: bool,
) -> str:
    sentences = []
    if wrong.position:
        where = frame.labels.text(wrong.position) if frame.labels else list(wrong.position)
        verb = "is" if wrong.how_many == 1 else "are"
        sentences.append(
            f"{wrong.how_many:,} of {wrong.of:,} values {verb} wrong, first at {where}."
        )
    there = [
        f"{evidence.element_name(call, call.inputs.index(tensor), wrong.position, frame)} was {value}"
        for tensor in (given if is_elementwise else ())
        if tensor in call.inputs
        and (value := evidence.value_at(tensor, wrong.position, frame)) is not None
    ]
    sentences += [f"There, {', '.join(there)}."] * bool(there)
    return " ".join(sentences + [f"That was run {call.run + 1:,} of that call."] * bool(call.run))


def _advice(call: MeasuredCall, wrong: integers.Wrong, is_cast: bool) -> str:
    if not np.isfinite(wrong.exact):
        fix = "replace NaN and inf before the cast"
    else:
        wider = "int64" if abs(wrong.exact) < 2**62 else "float64"
        fix = f"use {wider}, or clip the values first" if is_cast else f"cast to {wider} first"
    return f"{fix}; if it is intended, add `--ignore {call.lineno}`"
