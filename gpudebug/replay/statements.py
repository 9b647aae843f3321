"""Writes one step of a call log as Python statements."""

import math

import numpy as np

from gpudebug.errors import FormatError
from gpudebug.replay.literals import Code, Literals
from gpudebug.replay.names import Names
from gpudebug.replay.text import is_name, tuple_items
from gpudebug.store.calls import (
    ArrayView,
    Build,
    Call,
    CallLog,
    Fill,
    Form,
    Layout,
    Load,
    Made,
    Named,
    Overwrite,
    Ref,
    Saved,
    Target,
    Value,
    refs,
)

POOL_ROUNDING = 512
ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
_BINARY = ARITHMETIC | {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "gt": ">", "ge": ">="}
_UNARY = {"neg": "-", "pos": "+", "invert": "~", "not": "not "}
_UNARY_UFUNCS = {"neg": "negative", "pos": "positive", "invert": "invert", "abs": "absolute"}
_ABS = Target(Form.FUNCTION, "abs", "builtins")
_PLAIN_ARRAYS = (Named("numpy", "ndarray"), Named("cupy", "ndarray"))


class Statements:
    """Writes the code for each kind of step, and gives names to the objects that a step makes."""

    def __init__(self, log: CallLog, names: Names, literals: Literals) -> None:
        self._objects, self._names, self._code = log.objects, names, literals
        self._shared = {
            log.objects[step.of].storage for step in log.steps if type(step) is ArrayView
        }

    def call(self, call: Call, new: list[int]) -> list[str]:
        """The statement that makes the call, then any that take its result apart."""
        if statement := self._in_place(call, new):
            return [statement]
        expression = self.expression(call)
        if not new:
            return [expression]
        if type(call.result) is Ref:
            return [f"{self._names.define(new[0])} = {expression}"]
        if _unpacks(call.result, set(new)):
            pattern = self.pattern(call.result, set(new))
            return [f"{pattern[1:-1] if len(call.result) > 1 else pattern} = {expression}"]
        whole = self._names.fresh("result")
        parts = self._parts(whole, call.result, set(new))
        return [f"{whole} = {expression}", *parts, f"del {whole}"]

    def expression(self, call: Call) -> str:
        code, args, name = self._code, call.args, call.target.name
        match call.target.form:
            case Form.FUNCTION:
                return f"{code.path(call.target.module, name)}({code.arguments(args, call.kwargs)})"
            case Form.METHOD:
                callee = code.operand(args[0]) if name == "__call__" else self._dot(args[0], name)
                return f"{callee}({code.arguments(args[1:], self._method_keywords(call))})"
            case Form.OPERATOR:
                return self._operator(name, args)
            case Form.GETATTR:
                return self._dot(args[0], name)
            case Form.SETATTR if all(map(is_name, name.split("."))):  # `bit_generator.state`
                first, dot, rest = name.partition(".")
                return f"{self._dot(args[0], first)}{dot}{rest} = {code.value(args[1])}"
            case Form.SETATTR:
                return f"setattr({code.arguments((args[0], name, args[1]))})"
        item = f"{code.operand(args[0])}[{code.subscript(args[1])}]"
        if call.target.form is Form.SETITEM:
            return f"{item} = {code.value(args[2])}"
        return f"del {item}" if call.target.form is Form.DELITEM else item

    def _method_keywords(self, call: Call) -> tuple[tuple[str, Value], ...]:
        """From Python 3.14, NumPy's check refuses to resize any global. The original passed it."""
        has_resized = call.target.name == "resize" and call.finished and not call.raised
        if has_resized and self._is_numpy_array(call.args[0]):
            return tuple((dict(call.kwargs) | {"refcheck": False}).items())
        return call.kwargs

    def data(self, step: Load | ArrayView | Fill | Build | Overwrite) -> list[str]:
        code = self._code
        match step:
            case Load():
                return self._load(step)
            case ArrayView():
                return self._define_view(step.object, Ref(step.of), step.delta)
            case Fill():
                return [self._load_into(Ref(step.of), step.delta, step.data)]
            case Build():
                value = code.value(step.value)
                return [f"{self._names.define(step.object)} = {value}"]
        values = self.load_array(step.data, step.shape, step.dtype)
        return [code.helper("overwrite", Ref(step.object), values)]

    def load_array(self, data: Saved, shape: Value, dtype: Value, **options: Value) -> Code:
        code = self._code
        offset, dtype_code = code.offset(data), Code(code.dtype(dtype))
        return Code(code.helper("load_array", offset, shape, dtype_code, **options))

    def _dot(self, receiver: Value, name: str) -> str:
        if not is_name(name):
            return f"getattr({self._code.arguments((receiver, name))})"
        text = self._code.operand(receiver)
        return f"({text}).{name}" if text[0].isdigit() else f"{text}.{name}"

    def _operator(self, function: str, args: tuple[Value, ...]) -> str:
        name, operands = function.rstrip("_"), [self._code.operand(x) for x in args]
        if name[0] == "i" and name[1:] in ARITHMETIC and self._is_immutable(args[0]):
            name = name[1:]
        if name in _BINARY:
            return f"{operands[0]} {_BINARY[name]} {operands[1]}"
        if name in _UNARY:
            return _UNARY[name] + operands[0]
        if name == "contains":
            return f"{operands[1]} in {operands[0]}"
        builtin = {"truth": "bool", "abs": "abs"}.get(name)
        return f"{builtin or self._code.path('operator', function)}({self._code.arguments(args)})"

    def _in_place(self, call: Call, new: list[int]) -> str | None:
        """`a += b`: as the user wrote it, or where NumPy put a result in a temporary operand."""
        if new or not (call.target.form is Form.OPERATOR or call.target == _ABS):
            return None
        name, args = call.target.name.rstrip("_"), call.args
        if name[0] == "i" and name[1:] in ARITHMETIC:
            if self._is_immutable(args[0]) or type(args[0]) is not Ref:
                return None
            name = name[1:]
        elif call.result not in args or not self._is_numpy_array(call.result):
            return None
        elif call.result != args[0]:
            args = args[::-1]
        target = self._code.value(args[0])
        if name in ARITHMETIC:
            return f"{target} {ARITHMETIC[name]}= {self._code.value(args[1])}"
        return (
            f"np.{_UNARY_UFUNCS[name]}({target}, out={target})" if name in _UNARY_UFUNCS else None
        )

    def _is_numpy_array(self, value: Value) -> bool:
        return type(value) is Ref and self._objects[value.id].type == _PLAIN_ARRAYS[0]

    def _is_immutable(self, value: Value) -> bool:
        if type(value) is Ref:
            return self._objects[value.id].scalar is not None
        return type(value) not in (list, dict, Made)

    def pattern(self, result: Value, new: set[int]) -> str:
        if type(result) is Ref:
            return self._names.define(result.id)
        if not any(True for _ in refs(result)):
            return "_"
        return f"({tuple_items([self.pattern(x, new) for x in result])})"

    def _parts(self, path: str, result: Value, waiting: set[int]) -> list[str]:
        if type(result) is Ref and result.id in waiting:
            waiting.remove(result.id)
            return [f"{self._names.define(result.id)} = {path}"]
        if type(result) not in (tuple, list, dict):
            return []
        items = result.items() if type(result) is dict else enumerate(result)
        return [
            statement
            for key, item in items
            for statement in self._parts(f"{path}[{self._code.value(key)}]", item, waiting)
        ]

    def _load(self, step: Load) -> list[str]:
        layout, whole = self._layout(step.object), step.data.nbytes == step.buffer_nbytes
        device = None if layout.device == "host" else int(layout.device.rpartition(":")[2])
        nbytes = self._without_padding(step, layout)
        if order := whole and not step.offset and _order(layout, nbytes):
            options = {"order": None if order == "C" else order, "device": device}
            array = self.load_array(
                Saved(step.data.offset, nbytes), layout.shape, layout.dtype, **options
            )
            return self._define_array(step.object, array)
        if whole:
            buffer = self.load_array(step.data, step.buffer_nbytes, "uint8", device=device)
            return self._define_view(step.object, buffer, step.offset)
        buffer = Code(self._code.helper("new_buffer", step.buffer_nbytes, device=device))
        statements = self._define_view(step.object, buffer, step.offset)
        return [*statements, self._load_into(Ref(step.object), step.start - step.offset, step.data)]

    def _without_padding(self, step: Load, layout: Layout) -> int:
        """The buffer's size, less what CuPy's pool added, unless another array looks into it."""
        itemsize, size = _itemsize(layout), step.buffer_nbytes
        if (
            itemsize is None
            or size % POOL_ROUNDING
            or self._objects[step.object].storage in self._shared
        ):
            return size
        nbytes = math.prod(layout.shape) * itemsize
        return nbytes if 0 <= size - nbytes < POOL_ROUNDING else size

    def _load_into(self, array: Ref, delta: int, data: Saved) -> str:
        return self._code.helper("load_into", array, delta, self._code.offset(data), data.nbytes)

    def _define_view(self, object_id: int, base: Value, delta: int) -> list[str]:
        layout = self._layout(object_id)
        dtype = Code(self._code.dtype(layout.dtype))
        view = self._code.helper(
            "view_of", base, delta, layout.shape, dtype, strides=layout.strides
        )
        return self._define_array(object_id, view)

    def _define_array(self, object_id: int, expression: str) -> list[str]:
        item = self._objects[object_id]
        if item.type not in _PLAIN_ARRAYS:
            expression += (
                "[()]" if item.scalar is not None else f".view({self._code.value(item.type)})"
            )
        name = self._names.define(object_id)
        statements = [f"{name} = {expression}"]
        if not self._layout(object_id).writeable and item.scalar is None:
            statements.append(f"{name}.flags.writeable = False")
        return statements

    def _layout(self, object_id: int) -> Layout:
        layout = self._objects[object_id].layout
        if layout is None:
            raise FormatError(f"The recording is damaged: object {object_id} is not an array.")
        return layout


def _unpacks(result: Value, new: set[int]) -> bool:
    """Whether one assignment can name each new object, and keep no other alive."""

    def is_pattern(value: Value) -> bool:
        if type(value) is tuple or type(value) is list:
            return all(map(is_pattern, value))
        return type(value) is Ref or not any(True for _ in refs(value))

    return is_pattern(result) and sorted(refs(result)) == sorted(new)


def _itemsize(layout: Layout) -> int | None:
    try:
        return np.dtype(layout.dtype).itemsize if type(layout.dtype) is str else None
    except (TypeError, ValueError, SyntaxError):
        raise FormatError(f"The recording is damaged: {layout.dtype!r:.80} is no dtype.") from None


def _order(layout: Layout, nbytes: int) -> str | None:
    """The order of a new array that has this layout and fills `nbytes`, if there is one."""
    size = math.prod(layout.shape)
    if size == 0 or (layout.shape and not layout.strides):
        return "C"
    itemsize = _itemsize(layout)
    if itemsize is None or size * itemsize != nbytes:
        return None
    for order, direction in (("C", -1), ("F", 1)):
        stride = itemsize
        for length, actual in list(zip(layout.shape, layout.strides, strict=True))[::direction]:
            if actual != stride and length > 1:
                break
            stride *= length
        else:
            return order
    return None
