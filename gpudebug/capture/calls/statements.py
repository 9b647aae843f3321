"""Inserts taps into statements. These examples leave out the argument that names the site:

    x = <value>          x = bind(<value>)
    x += y               x += begin_swapped(y, x); bind(end(x))
    a[i] += y            update(a)[i] += begin(y)
    for row in a: ...    for row in iterate(a): bind(row); ...
    with stream: ...     with context(stream): with settling: ...
    def f(): ...         def f(): with leaving: ...

An operation that raises never reaches its `end`; `settling` and `leaving` log its exception.
"""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpudebug.capture.calls.codes import SiteForm
from gpudebug.capture.calls.expressions import ExpressionTapper
from gpudebug.capture.calls.syntax import (
    DISPLAYS,
    OPERATORS,
    arithmetic_names,
    at,
    bound_names,
    header_lines,
    reading,
    tap,
)

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Tapper(ExpressionTapper):
    """Inserts taps into statements.

    Unless `in_functions` is set, the bodies of functions stay as written. `Functions.adopt` gives a
    function its taps when it is defined, so that it has original code to go back to.
    """

    def __init__(self, in_functions: bool) -> None:
        super().__init__()
        self._in_functions = in_functions
        self._globals: set[str] | None = None  # those declared; None at the top level

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.stmt):
            return super().visit(node)
        outer, self.lines = self.lines, header_lines(node)
        try:
            return super().visit(node)
        finally:
            self.lines = outer

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        visited = [self.visit(statement) for statement in statements]
        return [s for item in visited for s in (item if isinstance(item, list) else [item])]

    def _closed_by(self, name: str, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Wraps statements in `with`, which unlike `finally` keeps a failure's line number."""
        first = statements[0]
        return [at(first, ast.With([ast.withitem(tap(first, name).func)], statements))]

    @contextmanager
    def _new_scope(self) -> Iterator[None]:
        outer, self._globals = self._globals, set()
        try:
            yield
        finally:
            self._globals = outer

    def _bind(self, name: ast.Name, value: ast.expr) -> ast.expr:
        is_global = self._globals is None or name.id in self._globals
        site = self.site(name, SiteForm.NAME, name.id, scope="global" if is_global else "local")
        return tap(name, "bind", site, value)

    def _bindings(self, *targets: ast.expr | None) -> list[ast.stmt]:
        names = [name for target in targets for name in bound_names(target)]
        return [at(name, ast.Expr(self._bind(name, reading(name, name.id)))) for name in names]

    def _as_one(self, statements: list[ast.stmt]) -> ast.stmt:
        """Joins statements so that IPython does not show the value of the last one."""
        first = statements[0]
        if len(statements) == 1:
            return first
        return at(first, ast.If(at(first, ast.Constant(True)), statements, []))

    def _assigned(self, target: ast.expr, value: ast.expr) -> ast.expr:
        if not isinstance(target, ast.Name) or isinstance(value, DISPLAYS):
            return self.visit(value)  # type: ignore[no-any-return]
        if isinstance(value, ast.Name):
            return self._bind(target, value)
        return self._arithmetic(value, lambda value: self._bind(target, self.visit(value)))

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        target, *others = node.targets
        unpacks = isinstance(target, ast.Tuple | ast.List)
        if others:
            node.value = self.visit(node.value)
        else:
            node.value = (
                self.iterable(node.value) if unpacks else self._assigned(target, node.value)
            )
        node.targets = [self.visit(target) for target in node.targets]
        return self._as_one([node, *self._bindings(*node.targets)]) if others or unpacks else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if node.value:
            node.value = self._assigned(node.target, node.value)
            node.target = self.visit(node.target)
        return node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value = self._assigned(node.target, node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        target, operator = node.target, "i" + OPERATORS[type(node.op)].rstrip("_")
        operands = (target, node.value)
        if not isinstance(target, ast.Name):
            owner = self.visit(target.value)
            place = self.site(target, operands=(target.value,))
            site = self.site(node, SiteForm.IN_PLACE, operator, operands, kept=1)  # place + 1
            target.value = tap(target, "update", place, owner)
            if isinstance(target, ast.Subscript):
                target.slice = self.visit(target.slice)
            node.value = tap(node, "begin", site, self.visit(node.value))
            return node
        names, variable = arithmetic_names(node.value), reading(target, target.id)
        site = self.site(node, SiteForm.IN_PLACE, operator, operands)
        value = self.visit(node.value) if names is None else self.unguarded(self.visit, node.value)
        tapped: list[ast.stmt] = [
            at(
                node,
                ast.AugAssign(target, node.op, tap(node, "begin_swapped", site, value, variable)),
            ),
            at(node, ast.Expr(self._bind(target, tap(node, "end", variable)))),
        ]
        if names is None:
            return self._as_one(tapped)
        return at(node, ast.If(self.guard(node, [variable, *names]), [node], tapped))

    def visit_For(self, node: ast.For) -> ast.stmt:
        counts = isinstance(node.iter, ast.Call) and getattr(node.iter.func, "id", "") == "range"
        node.iter = self.iterable(node.iter)
        node.target = self.visit(node.target)
        node.body = ([] if counts else self._bindings(node.target)) + self._block(node.body)
        node.orelse = self._block(node.orelse)
        return node

    def visit_If(self, node: ast.If | ast.While) -> ast.stmt:
        node.test = self.test(node.test)
        node.body, node.orelse = self._block(node.body), self._block(node.orelse)
        return node

    visit_While = visit_If

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        node.test = self.test(node.test)
        node.msg = node.msg and self.visit(node.msg)
        return node

    def visit_With(self, node: ast.With | ast.AsyncWith) -> ast.stmt:
        for item in node.items:
            manager = item.context_expr
            item.context_expr = self.visit(manager)
            item.optional_vars = item.optional_vars and self.visit(item.optional_vars)
            if isinstance(node, ast.With):
                site = self.site(manager, SiteForm.CALL, operands=(manager,))
                item.context_expr = tap(manager, "context", site, item.context_expr)
        bindings = self._bindings(*(item.optional_vars for item in node.items))
        node.body = bindings + self._closed_by("settling", self._block(node.body))
        return node

    visit_AsyncWith = visit_With

    def visit_Try(self, node: ast.Try | ast.TryStar) -> ast.stmt:
        self.generic_visit(node)
        node.body = self._closed_by("settling", node.body)
        return node

    visit_TryStar = visit_Try

    def visit_match_case(self, node: ast.match_case) -> ast.match_case:
        node.guard = node.guard and self.test(node.guard)
        node.body = self._block(node.body)
        return node

    def visit_Global(self, node: ast.Global) -> ast.stmt:
        if self._globals is not None:
            self._globals.update(node.names)
        return node

    def visit_TypeAlias(self, node: ast.stmt) -> ast.stmt:
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        was_in_class, self.in_class = self.in_class, True
        with self._new_scope():
            node.body = self._block(node.body)
        self.in_class = was_in_class
        return node

    def _defaults(self, arguments: ast.arguments) -> None:
        arguments.defaults = [self.visit(value) for value in arguments.defaults]
        arguments.kw_defaults = [value and self.visit(value) for value in arguments.kw_defaults]

    def visit_FunctionDef(self, node: Function) -> ast.stmt:
        self._defaults(node.args)
        node.decorator_list = [
            *(
                tap(d, "spread", self.site(d, SiteForm.CALL), self.visit(d))
                for d in node.decorator_list
            ),
            tap(node, "adopt").func,
        ]
        start = 0 if ast.get_docstring(node, clean=False) is None else 1
        if self._in_functions and node.body[start:]:
            with self._new_scope():
                node.body[start:] = self._closed_by("leaving", self._block(node.body[start:]))
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self._defaults(node.args)
        if self._in_functions:
            with self._new_scope():
                node.body = tap(node.body, "leave", self.visit(node.body))
        return tap(node, "adopt", node)
