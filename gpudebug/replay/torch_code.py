"""Writes the code that runs a PyTorch operator again, from its recipe (see RECIPES)."""

import builtins
import json
import math
import operator
from collections.abc import Mapping
from typing import Any

from gpudebug.errors import FormatError, UsageError
from gpudebug.replay.data_file import DataFile
from gpudebug.replay.program import Line
from gpudebug.replay.text import dotted_name, is_name, one_line, string_literal, tuple_items
from gpudebug.store.tables.tensors import UNINITIALISED
from gpudebug.store.tensors.dtypes import parse_dtype
from gpudebug.store.trace import Trace

_TAKEN = {*dir(builtins), "torch", "os", "result", "gradients", "check", "load_tensor"}
_RENAMED = {"self": "x", "input": "x"}


class OperatorCode:
    """The cells of one call: its inputs, the operator, and the check of what it gave.

    For a backward pass, those of the forward operator and its gradient come first.
    """

    def __init__(
        self, trace: Trace, row: Mapping[Any, Any], data: DataFile, names: set[str]
    ) -> None:
        self._trace, self._data, self._taken = trace, data, names
        self._recipe, self._kept = json.loads(row["recipe"]), json.loads(row["kept"])
        self._names: dict[int, str] = {}  # of the tensors that have been loaded
        self.version = str(self._recipe["version"])
        self.devices = {str(tensor["device"]) for tensor in self._recipe["tensors"]}
        self.remarks: list[str] = []
        self.operators = 0

    def cells(self, title: str, rows: list[dict[str, Any]]) -> list[list[Line]]:
        """`rows` are the call's in TENSORS."""
        called, forward = self._recipe.get("operator"), self._recipe.get("forward")
        cells = []
        if forward and not any(self._is_lost(each["tensor"]) for _, each in forward["gradients"]):
            cells += self._forward(forward)
            title = f"The step of that gradient's formula that went wrong. {title}"
        elif rows and "Backward" in rows[0]["op"]:
            self.remarks.append(
                "The forward operator could not be recovered, so this is only the step of its "
                "gradient's formula that went wrong."
            )
        loads = [_comment(title)]
        if (default := self._recipe["default_dtype"]) != "float32":
            loads.append(Line(f"torch.set_default_dtype({_constant(default)})"))
        run = self._statement(called, loads, is_forward=False) if called else []
        checks = self._checks(rows, called, loads)
        return [*cells, loads, run + checks]

    def _forward(self, called: dict[str, Any]) -> list[list[Line]]:
        loads = [_comment("The forward operator, and the gradient that came back to its result.")]
        run = self._statement(called, loads, is_forward=True)
        tensors = self._recipe["tensors"]
        leaves = [name for at, name in self._names.items() if tensors[at]["requires_grad"]]
        results = [self._result(called, position) for position, _ in called["gradients"]]
        given = [self._value(each, loads, True) for _, each in called["gradients"]]
        lists = ", ".join(f"[{', '.join(items)}]" for items in (results, leaves, given))
        run.append(Line(f"gradients = torch.autograd.grad({lists}, allow_unused=True)"))
        run.append(
            Line(f"check({string_literal('The gradient of ' + called['name'])}, *gradients)")
        )
        return [loads, run]

    def _statement(self, called: dict[str, Any], loads: list[Line], is_forward: bool) -> list[Line]:
        name = dotted_name(called["name"])
        if not name.startswith("aten."):
            raise UsageError(
                f"The operator {name} is not one of PyTorch's own, so a replay that needs only "
                "PyTorch cannot run it. Its inputs are in `rec.tensors`."
            )
        arguments = [self._value(value, loads, is_forward) for value in called["args"]]
        if is_forward and name.split(".")[1].endswith("_") and arguments[0] in self._taken:
            arguments[0] += ".clone()"  # autograd refuses to overwrite a leaf
        for key, value in called["kwargs"].items():
            arguments.append(f"{dotted_name(key)}={self._value(value, loads, is_forward)}")
        self.operators += 1
        code = f"result = torch.ops.{name}({', '.join(arguments)})"
        if not (dtype := called["autocast"]):
            return [Line(code)]
        self.remarks.append(f"Autocast to {dotted_name(dtype)} was on.")
        device = "DEVICE.type" if self.devices - {"host"} else '"cpu"'
        is_off = bool(called["would_cast"])
        block = f"with torch.autocast({device}, {_constant(dtype)}{', enabled=False' * is_off}):"
        remark = "on in the original, where it had chosen these dtypes already" * is_off
        return [Line(block, remark=remark), Line(code, depth=1)]

    def _checks(self, rows: list[dict[str, Any]], called: Any, loads: list[Line]) -> list[Line]:
        """Of the outputs that held NaN or inf or, if none did, of such inputs."""
        what = f"result of {called['name']}" if called else "data"
        wrong = [row for row in rows if any(_counts(row)) and row["note"] != UNINITIALISED]
        outputs = [row for row in wrong if row["io"] == "output"]
        private_from = self._recipe.get("private_from") or math.inf  # working space, partly unset
        lines = []
        for row in [row for row in outputs if row["slot"] < private_from] or outputs or wrong:
            if row["io"] == "output":
                where = self._recipe["outputs"][row["slot"]]
            else:
                values = [tensor["values"] for tensor in self._recipe["tensors"]]
                where, what = {"tensor": values.index(row["slot"])}, "input"
            is_result = "result" in where
            code = self._result(called, where["result"]) if is_result else ""
            code = code or self._value(where, loads, False)
            is_exact = not (called and called["is_random"])
            original = f", original={_counts(row)}" * is_exact
            label = f"The {what}" + f" ({code})" * (code not in ("result", what))
            lines.append(Line(f"check({string_literal(label)}, {code}{original})"))
        return lines

    def _result(self, called: dict[str, Any], position: int) -> str:
        return f"result[{operator.index(position)}]" if called["returns_many"] else "result"

    def _value(self, value: Any, loads: list[Line], is_forward: bool) -> str:
        match value:
            case None | bool() | int() | str():
                return repr(value)
            case list():
                return f"[{', '.join(self._value(item, loads, is_forward) for item in value)}]"
            case {"float": str(text)}:
                return (
                    repr(float(text)) if math.isfinite(float(text)) else f'float("{float(text)}")'
                )
            case {"complex": str(text)}:
                return f'complex("{complex(text)}")'
            case {"constant": str(name)}:
                return _constant(name)
            case {"device": str(name)}:
                self.devices.add(name)
                return '"cpu"' if name == "host" else "DEVICE"
            case {"tensor": int(index)}:
                if index not in self._names:
                    loads += self._load(index, is_forward)
                return self._names[index]
        raise ValueError(value)

    def _is_lost(self, index: int) -> bool:
        """Whether the tensor's values were wanted, and were not kept."""
        at = self._recipe["tensors"][index]["values"]
        return at is not None and not self._kept[at]

    def _load(self, index: int, is_forward: bool) -> list[Line]:
        tensor = self._recipe["tensors"][index]
        name = self._names[index] = self._new_name(tensor["argument"])
        shape, strides = (list(map(operator.index, tensor[key])) for key in ("shape", "strides"))
        dtype, remark = _constant(tensor["dtype"]), one_line(tensor["name"].replace("`", ""))
        device = "" if tensor["device"] == "host" else ", device=DEVICE"
        if tensor["values"] is not None and not self._is_lost(index):
            blob, start = self._kept[tensor["values"]]
            nbytes = math.prod(shape) * parse_dtype(tensor["dtype"]).itemsize
            values = bytes(self._trace.blob(blob)[start : start + nbytes])
            if len(values) != nbytes:
                raise FormatError("The recording is damaged: some of its tensors are missing.")
            order = f", {_tuple(strides)}" * _is_permuted(shape, strides)
            code = f"load_tensor({self._data.add(values)}, {_tuple(shape)}, {dtype}{order}{device})"
        else:
            fill = "ones" if "float" in dtype or "complex" in dtype else "zeros"
            code = f"torch.{fill}({_tuple(shape)}, dtype={dtype}{device})"
            if is_forward or self._is_lost(index):
                is_gradient = tensor["argument"] == "gradient"
                why = "the formula failed before reading it" if is_gradient else "it had been freed"
                why = "its values were not kept" if self._is_lost(index) else why
                remark = f"a stand-in{remark and ' for '}{remark}: {why}"
                self.remarks.append(f"`{name}` is {remark}.")
        code += ".requires_grad_()" * bool(tensor["requires_grad"])
        return [Line(f"{name} = {code}", remark=remark)]

    def _new_name(self, argument: str) -> str:
        stem = _RENAMED.get(argument, argument if is_name(argument) else "x")
        names = (stem, *(f"{stem}_{number}" for number in range(2, len(self._taken) + 3)))
        name = next(each for each in names if each not in self._taken and each not in _TAKEN)
        self._taken.add(name)
        return name


def _counts(row: dict[str, Any]) -> tuple[int, int]:
    return int(row["nan_count"] or 0), int(row["posinf_count"] or 0) + int(row["neginf_count"] or 0)


def _is_permuted(shape: list[int], strides: list[int]) -> bool:
    """Whether it fills its memory, in another order than C's. Any other is loaded in C's."""
    axes = [(stride, length) for stride, length in zip(strides, shape, strict=True) if length > 1]
    expected = 1
    for stride, length in sorted(axes):
        if stride != expected:
            return False
        expected *= length
    return 0 not in shape and axes != sorted(axes, reverse=True)


def _tuple(numbers: list[int]) -> str:
    return f"({tuple_items(list(map(str, numbers)))})"


def _constant(name: str) -> str:
    return f"torch.{dotted_name(name)}"


def _comment(text: str) -> Line:
    return Line(f"# {one_line(text, 400)}")
