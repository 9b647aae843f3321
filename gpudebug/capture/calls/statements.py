"""Inserts taps into statements. These examples leave out the argument that names the site:

    x = <value>          x = bind(<value>)
    x += y               x += begin_swapped(y, x); bind(end(x))
    a[i] += y            update(a)[i] += begin(y)
    for row in a: ...    for row in iterate(a): bind(row); ...
    with stream: ...     with context(stream): with settling: ...
    except Error: ...    except settled(Error): ...
    def f(): ...         def f(): with leaving: ...
    return x             return returning(x)

An operation that raises never reaches its `end`; `settling`, `settled` and `leaving` log its
exception.
"""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpudebug.capture.calls.codes import SiteForm
from gpudebug.capture.calls.expressions import ExpressionTapper
from gpudebug.capture.calls.lines import NOWHERE, after, at, before, first_to_run, returning
from gpudebug.capture.calls.syntax import (
    DISPLAYS,
    OPERATORS,
    TAP_NAMES,
    bound_names,
    header_lines,
    reading,
    tap,
    tap_itself,
)

Function = ast.FunctionDef | ast.AsyncFunctionDef


def _after_docstring(node: Function | ast.ClassDef) -> int:
    return 0 if ast.get_docstring(node, clean=False) is None else 1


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
        with self.scopes.block():
            return [self.visit(statement) for statement in statements]

    def _closed_by(self, name: str, statements: list[ast.stmt]) -> ast.stmt:
        """Wraps statements in `with`, which unlike `finally` keeps a failure's line number."""
        return at(NOWHERE, ast.With([ast.withitem(tap_itself(NOWHERE, name))], statements))

    @contextmanager
    def _new_scope(self, node: ast.AST) -> Iterator[None]:
        outer, self._globals = self._globals, set()
        try:
            with self.scopes.inside(node):
                yield
        finally:
            self._globals = outer

    def _bind(self, name: ast.Name, value: ast.expr) -> ast.expr:
        is_global = self._globals is None or name.id in self._globals
        site = self.site(name, SiteForm.NAME, name.id, scope="global" if is_global else "local")
        return tap(value, "bind", site, value)

    def _bindings(self, *targets: ast.expr | None) -> list[ast.stmt]:
        names = [name for target in targets for name in bound_names(target)]
        taps = [self._bind(name, reading(NOWHERE, name.id)) for name in names]
        statements: list[ast.stmt] = [at(NOWHERE, ast.Expr(each)) for each in taps]
        return [] if self.scopes.in_class_body else statements

    def _as_one(self, statements: list[ast.stmt]) -> ast.stmt:
        """Joins statements so that IPython does not show the value of the last one."""
        if len(statements) == 1:
            return statements[0]
        start = before(statements[0])
        return at(start, ast.If(at(start, ast.Constant(True)), statements, []))

    def _assigned(self, target: ast.expr, value: ast.expr) -> ast.expr:
        if not isinstance(target, ast.Name) or isinstance(value, DISPLAYS):
            return self.visit(value)  # type: ignore[no-any-return]
        if isinstance(value, ast.Name):
            return self._bind(target, value)
        return self._arithmetic(value, lambda value: self._bind(target, self.visit(value)))

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        written, node.value = node.value, self.visit(node.value)
        is_guarded = isinstance(node.value, ast.IfExp) and not isinstance(written, ast.IfExp)
        if is_guarded and self._globals is not None:  # at the top level, IPython shows the value
            # Dropping a value has no line, so the guard's branches meet at a tuple that has one.
            node.value = at(written, ast.Tuple([node.value], ast.Load()))
        return node

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        if node.value and not isinstance(node.value, ast.Constant):
            node.value = tap(node.value, "returning", self.visit(node.value))
        return node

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
        self.scopes.bind(*node.targets)
        return self._as_one([node, *self._bindings(*node.targets)]) if others or unpacks else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if node.value:
            node.value = self._assigned(node.target, node.value)
            node.target = self.visit(node.target)
            self.scopes.bind(node.target)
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
        if self.scopes.in_class_body:  # the variable cannot be read again
            node.value = self.visit(node.value)
            return node
        guard, variable = self.guard(node, [target, node.value]), reading(NOWHERE, target.id)
        site = self.site(node, SiteForm.IN_PLACE, operator, operands)
        value = self.unguarded(self.visit, node.value) if guard else self.visit(node.value)
        again = reading(after(value), target.id)
        tapped: list[ast.stmt] = [
            at(
                node,
                ast.AugAssign(target, node.op, tap(node, "begin_swapped", site, value, again)),
            ),
            at(NOWHERE, ast.Expr(self._bind(target, tap(NOWHERE, "end", variable)))),
        ]
        return at(node, ast.If(guard, [node], tapped)) if guard else self._as_one(tapped)

    def visit_For(self, node: ast.For) -> ast.stmt:
        counts = isinstance(node.iter, ast.Call) and getattr(node.iter.func, "id", "") == "range"
        node.iter = self.iterable(node.iter)
        node.target = self.visit(node.target)
        with self.scopes.block():
            self.scopes.bind(node.target)
            node.body = ([] if counts else self._bindings(node.target)) + self._block(node.body)
        node.orelse = self._block(node.orelse)
        return node

    def visit_AsyncFor(self, node: ast.AsyncFor) -> ast.stmt:
        node.iter, node.target = self.visit(node.iter), self.visit(node.target)
        node.body, node.orelse = self._block(node.body), self._block(node.orelse)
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
        node.body = [*bindings, self._closed_by("settling", self._block(node.body))]
        return node

    visit_AsyncWith = visit_With

    def visit_Try(self, node: ast.Try | ast.TryStar) -> ast.stmt:
        blocks = [node.body, *(each.body for each in node.handlers), node.orelse, node.finalbody]
        first = node.handlers[0] if node.handlers else None
        after_error = first.body if first else node.finalbody
        start = first_to_run(after_error)
        for block in blocks:
            block[:] = self._block(block)
        if first and first.type:
            first.type = tap(first.type, "settled", first.type)
        else:
            call = at(start, ast.Call(tap_itself(start, "settled"), [], []))
            after_error.insert(0, at(start, ast.Expr(call)))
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
        with self._new_scope(node):
            node.body = self._block(node.body)
        # So that the class's namespace, which may be any mapping, is never asked for a tap.
        node.body.insert(_after_docstring(node), at(node, ast.Global(TAP_NAMES)))
        self.in_class = was_in_class
        return node

    def _defaults(self, arguments: ast.arguments) -> None:
        arguments.defaults = [self.visit(value) for value in arguments.defaults]
        arguments.kw_defaults = [value and self.visit(value) for value in arguments.kw_defaults]

    def visit_FunctionDef(self, node: Function) -> ast.stmt:
        self._defaults(node.args)
        node.decorator_list = [
            *(
                at(d, tap(d, "spread", self.site(d, SiteForm.CALL), self.visit(d)))
                for d in node.decorator_list
            ),
            tap_itself(NOWHERE if node.decorator_list else node, "adopt"),
        ]
        start = _after_docstring(node)
        if self._in_functions and (body := node.body[start:]):
            entry = at(first_to_run(body), ast.Pass())
            with self._new_scope(node):
                body = returning(self._block(body))
            node.body[start:] = [entry, self._closed_by("leaving", body)]
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self._defaults(node.args)
        if self._in_functions:
            with self._new_scope(node):
                node.body = tap(node.body, "leave", self.visit(node.body))
        return tap(node, "adopt", node)
