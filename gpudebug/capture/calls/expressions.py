"""Inserts taps into expressions. These examples leave out the argument that names the site:

    a + b            end(begin(a, b) + b)
    f(g(x), y)       end(keep(f)(begin(<g(x)>, y), y))
    f(*args)         spread(f)(*args)
    a[i], a.T        load(a)[i], load(a).T
    i * i % n        i * i % n if plain(i, n) else <tapped>

The operation stays in the user's frame, so tracebacks, warnings, `super()` and NumPy's reuse of
temporaries are as they were. Only variables and constants are evaluated twice, and in a class body,
whose namespace may be any mapping, only constants.
"""

import ast
import copy
from typing import Any

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.codes import SiteForm
from gpudebug.capture.calls.lines import after, at, is_one_line, repeated
from gpudebug.capture.calls.scopes import Scopes
from gpudebug.capture.calls.syntax import (
    DISPLAYS,
    OPERATORS,
    SiteInfo,
    arithmetic_names,
    names_read_first,
    reading,
    spoken_name,
    tap,
)

# Attributes that describe an array or give its address. A replay does not need them.
UNTRACED_ATTRIBUTES = frozenset(
    {"shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides", "base", "ctypes", "ptr"}
    | {"filename", "__class__", "__dict__", "__array_interface__", "__cuda_array_interface__"}
)
_SPAN_FIELDS = ("lineno", "col_offset", "end_lineno", "end_col_offset")


def _resized_variable(node: ast.Call) -> ast.Name | None:
    """The `a` of `a.resize(...)`, if all arguments are positional and few enough to keep."""
    match node:
        case ast.Call(ast.Attribute(ast.Name() as array, "resize"), arguments, []):
            is_spread = ast.Starred in map(type, arguments)
            return array if 0 < len(arguments) < _taps.MOST_KEPT - 1 and not is_spread else None
    return None


class ExpressionTapper(ast.NodeTransformer):
    """Inserts taps into expressions.

    Arithmetic and calls are rebuilt rather than changed in place, because `guard` needs the
    original expression too.
    """

    def __init__(self) -> None:
        self.lines = (0, 0)  # of the statement being visited
        self.guarded = self.in_class = False
        self.scopes = Scopes()

    def site(
        self,
        place: ast.AST,
        form: SiteForm = SiteForm.ACCESS,
        name: str = "",
        operands: tuple[ast.expr, ...] = (),
        kept: int = 0,
        keywords: tuple[str, ...] = (),
        scope: str = "",
        reported_at: ast.AST | None = None,
    ) -> int:
        names = tuple(map(spoken_name, operands))
        lineno = getattr(reported_at or place, "lineno", self.lines[0])
        span: Any = tuple(getattr(place, field, 0) or 0 for field in _SPAN_FIELDS)
        info = SiteInfo(
            lineno, *self.lines, name, scope, names, span, isinstance(place, ast.Subscript)
        )
        return _taps.add_site(form, kept, keywords, info)

    def guard(
        self, place: ast.AST, operands: list[ast.expr], is_call: bool = False
    ) -> ast.expr | None:
        """A quick tap that tests whether the operands hold only Python's numbers and strings.

        It reads all their variables first. There is none if the user could notice that.
        """
        found = list(map(arithmetic_names, operands))
        if self.guarded or self.scopes.in_class_body or None in found or not is_one_line(place):
            return None
        names = [name for names in found for name in names or ()]
        values, looked_up = [names.pop(0)] if is_call else [], []
        read_first = names_read_first(operands)
        for name in {name.id: name for name in reversed(names)}.values():
            if name.id not in read_first and self.scopes.is_global(name.id):
                looked_up.append(name.id)
            elif name.id in read_first or self.scopes.has_value(name.id):
                values.append(name)
            else:
                return None
        values.sort(key=lambda name: name.col_offset)
        return tap(
            place,
            "quiet" if is_call else "plain",
            at(place, ast.Constant(tuple(looked_up))),  # type: ignore[arg-type]
            *(reading(name, name.id) for name in values),
        )

    def can_be_read_twice(self, node: ast.expr) -> bool:
        is_variable = isinstance(node, ast.Name) and not self.scopes.in_class_body
        return is_variable or arithmetic_names(node) == []

    def unguarded(self, visit: Any, node: ast.AST) -> Any:
        was, self.guarded = self.guarded, True
        try:
            return visit(node)
        finally:
            self.guarded = was

    def _arithmetic(self, node: ast.expr, visit: Any) -> ast.expr:
        if not self.guarded and arithmetic_names(node) == []:
            return node
        if guard := self.guard(node, [node]):
            return at(node, ast.IfExp(guard, node, self.unguarded(visit, node)))
        return visit(node)  # type: ignore[no-any-return]

    def _operands(
        self,
        node: ast.expr,
        form: SiteForm,
        name: str,
        operands: list[ast.expr],
        keywords: tuple[str, ...] = (),
        reported_at: ast.expr | None = None,
    ) -> list[ast.expr]:
        """Puts `begin` on the last operand that cannot be read twice, and `keep` before it."""
        last = max((i for i, o in enumerate(operands) if not self.can_be_read_twice(o)), default=0)
        site = self.site(node, form, name, tuple(operands), last, keywords, reported_at=reported_at)
        first_key = site * _taps.MOST_KEPT
        return [
            *(
                tap(node, "keep", first_key + i, self.visit(o))
                for i, o in enumerate(operands[:last])
            ),
            tap(node, "begin", site, self.visit(operands[last]), *operands[last + 1 :]),
            *map(repeated, operands[last + 1 :]),
        ]

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return self._arithmetic(node, self._binary)

    def _binary(self, node: ast.BinOp) -> ast.expr:
        name = OPERATORS[type(node.op)]
        left, right = self._operands(node, SiteForm.OPERATOR, name, [node.left, node.right])
        return tap(node, "end", at(node, ast.BinOp(left, node.op, right)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        return node if arithmetic_names(node) == [] else self._arithmetic(node, self._unary)

    def _unary(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return at(node, ast.UnaryOp(node.op, self.test(node.operand)))
        (operand,) = self._operands(
            node, SiteForm.OPERATOR, OPERATORS[type(node.op)], [node.operand]
        )
        return tap(node, "end", at(node, ast.UnaryOp(node.op, operand)))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        return self._arithmetic(node, self._comparison)

    def _comparison(self, node: ast.Compare) -> ast.expr:
        operator, right = node.ops[0], node.comparators[0]
        if len(node.ops) == 1 and type(operator) in OPERATORS:
            name = OPERATORS[type(operator)]
            left, right = self._operands(node, SiteForm.OPERATOR, name, [node.left, right])
            return tap(node, "end", at(node, ast.Compare(left, node.ops, [right])))
        self.generic_visit(node)
        return node

    def test(self, node: ast.expr) -> ast.expr:
        """Taps an expression that is tested for truth. On an array, that test is a call."""
        if isinstance(node, ast.BoolOp):
            return at(node, ast.BoolOp(node.op, [self.test(value) for value in node.values]))
        is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
        is_identity = isinstance(node, ast.Compare) and type(node.ops[-1]) not in OPERATORS
        if is_negation or is_identity or isinstance(node, DISPLAYS):
            return self.visit(node)  # type: ignore[no-any-return]

        def tapped(node: ast.expr) -> ast.expr:
            return tap(node, "truth", self.site(node, operands=(node,)), self.visit(node))

        # A guard's own jump would be on the statement's first line.
        is_guardable = not isinstance(node, ast.Name) and node.lineno == self.lines[0]
        return self._arithmetic(node, tapped) if is_guardable else tapped(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return at(
            node, ast.IfExp(self.test(node.test), self.visit(node.body), self.visit(node.orelse))
        )

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if not self.scopes.in_class_body and (array := _resized_variable(node)):
            direct = self.unguarded(self._resize, copy.deepcopy(node))
            is_array = tap(node, "is_ndarray", reading(array, array.id))
            return at(node, ast.IfExp(is_array, direct, self._call(node)))
        operands = [node.func, *node.args, *(keyword.value for keyword in node.keywords)]
        is_simple = isinstance(node.func, ast.Name) and all(each.arg for each in node.keywords)
        if is_simple and (guard := self.guard(node, operands, is_call=True)):
            return at(node, ast.IfExp(guard, node, self.unguarded(self._call, node)))
        return self._call(node)

    def _resize(self, node: ast.Call) -> ast.expr:
        """Calls an array's `resize` straight on its variable.

        From Python 3.14, NumPy takes the bound method that a tap hands back for a second owner of
        the array, and refuses. So that one lives only in a tuple, until `begin` has seen it.
        """
        method = copy.deepcopy(node.func)
        node.func.is_callee = True  # type: ignore[attr-defined]
        begun = max(
            (i for i, a in enumerate(node.args) if not self.can_be_read_twice(a)), default=0
        )
        bound, *arguments = self._operands(node, SiteForm.CALL, "", [node.func, *node.args])
        both = at(node, ast.Tuple([bound, arguments[begun]], ast.Load()))
        arguments[begun] = at(node, ast.Subscript(both, at(node, ast.Constant(1)), ast.Load()))
        return tap(node, "end", at(node, ast.Call(method, arguments, [])))

    def _call(self, node: ast.Call) -> ast.expr:
        function, place = node.func, node
        operands = [function, *node.args, *(keyword.value for keyword in node.keywords)]
        names = [keyword.arg for keyword in node.keywords]
        if None in names or len(operands) >= _taps.MOST_KEPT or ast.Starred in map(type, node.args):
            callee = tap(node, "spread", self.site(node, SiteForm.CALL), self.visit(function))
            keywords = [self.visit(keyword) for keyword in node.keywords]
            return at(node, ast.Call(callee, [self.visit(a) for a in node.args], keywords))
        if isinstance(function, ast.Attribute):
            function.is_callee = True  # type: ignore[attr-defined]
            if function.end_lineno != node.lineno:  # Python reports a method call on its own line
                place = at(node, ast.Call(function, [], []))
                place.lineno = function.end_lineno or node.lineno
                place.col_offset = max((function.end_col_offset or 0) - len(function.attr), 0)
        tapped = self._operands(node, SiteForm.CALL, "", operands, tuple(map(str, names)), place)
        split = 1 + len(node.args)
        keywords = [
            at(keyword, ast.keyword(keyword.arg, value))
            for keyword, value in zip(node.keywords, tapped[split:], strict=True)
        ]
        call = at(node, ast.Call(tapped[0], tapped[1:split], keywords))
        ended = tap(node, "end", call)
        at(place, call)
        return ended

    def place(self, node: ast.Attribute | ast.Subscript, name: str) -> ast.expr:
        owner = node.value
        operands = (owner, node.slice) if isinstance(node, ast.Subscript) else (owner,)
        return tap(node, name, self.site(node, operands=operands), self.visit(owner))

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        is_load = isinstance(node.ctx, ast.Load)
        is_untraced = node.attr in UNTRACED_ATTRIBUTES or hasattr(node, "is_callee")
        is_own = self.in_class and isinstance(node.value, ast.Name) and node.value.id == "self"
        if (is_load and is_untraced) or is_own or isinstance(node.value, DISPLAYS):
            node.value = self.visit(node.value)
        else:
            node.value = self.place(node, "load" if is_load else "store")
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        if isinstance(node.value, DISPLAYS) or spoken_name(node.value) == "shape":
            node.value = self.visit(node.value)
        else:
            node.value = self.place(node, "load" if isinstance(node.ctx, ast.Load) else "store")
        node.slice = self.visit(node.slice)
        return node

    def iterable(self, node: ast.expr) -> ast.expr:
        """Taps an expression that is iterated over or unpacked."""
        callee = (
            node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""
        )
        if isinstance(node, DISPLAYS) or callee == "range":
            return self.visit(node)  # type: ignore[no-any-return]
        is_wrapper = callee in ("zip", "enumerate") and not self.scopes.in_class_body
        if isinstance(node, ast.Call) and is_wrapper:
            node.args = [
                self.visit(argument)
                if isinstance(argument, ast.Starred) or (position and callee == "enumerate")
                else self._iterate(argument, reading(after(argument), callee))
                for position, argument in enumerate(node.args)
            ]
            node.keywords = [self.visit(keyword) for keyword in node.keywords]
            return node
        return self._iterate(node)

    def _iterate(self, node: ast.expr, *consumer: ast.expr) -> ast.expr:
        return tap(node, "iterate", self.site(node, operands=(node,)), self.visit(node), *consumer)

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        is_load = isinstance(node.ctx, ast.Load)
        node.value = self.iterable(node.value) if is_load else self.visit(node.value)
        return node

    def _source(self, loop: ast.comprehension) -> None:
        loop.iter = self.visit(loop.iter) if loop.is_async else self.iterable(loop.iter)

    def visit_ListComp(self, node: Any) -> ast.expr:
        self._source(node.generators[0])  # which runs in the scope around it
        with self.scopes.inside(node):
            for position, loop in enumerate(node.generators):
                if position:
                    self._source(loop)
                loop.target = self.visit(loop.target)
                self.scopes.bind(loop.target)
                loop.ifs = [self.test(condition) for condition in loop.ifs]
            for field in ("key", "value") if isinstance(node, ast.DictComp) else ("elt",):
                setattr(node, field, self.visit(getattr(node, field)))
        return node  # type: ignore[no-any-return]

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Yield(self, node: ast.Yield) -> ast.expr:
        node.value = tap(node, "leave", *([self.visit(node.value)] if node.value else []))
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return node
