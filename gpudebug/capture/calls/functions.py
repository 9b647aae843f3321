"""Swaps tapped code into the user's functions while tracing lasts, and back afterwards."""

import __future__

import ast
import builtins
import gc
import inspect
import linecache
import pickle
import sys
import textwrap
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.names import is_being_imported, module_of
from gpudebug.capture.calls.statements import Tapper
from gpudebug.capture.interrupts import uninterrupted
from gpudebug.capture.sources import without_cell_magics
from gpudebug.heap.inert import members_of
from gpudebug.store.filenames import is_entered, is_user_file

_FUTURE_FLAGS = __future__.annotations.compiler_flag
_DYNAMO_FILE = "torch/_dynamo/eval_frame.py"
_COMPILES = (
    "compile",
    "Module.compile",
    "_TorchDynamoContext.__call__.<locals>.compile_wrapper",
    "_TorchDynamoContext.__call__.<locals>._fn",
)
_INLINE = ("comp>", "<genexpr>")
MOST_ENTERED_FILES = 30
_UNCOMPILABLE = (SyntaxError, ValueError, RecursionError)

# Trees that were given to `rewrite`, pickled. Under `%%time` or `exec` they are the only source.
_recent_trees: deque[bytes] = deque(maxlen=64)


@uninterrupted
def rewrite(tree: ast.Module) -> ast.Module:
    """A cell or script with taps, which do nothing unless calls are being traced.

    `tree` is left as it is, and returned if Python could not compile it with taps.
    """
    try:
        kept = pickle.dumps(tree)
        tapped: ast.Module = Tapper(in_functions=False).visit(pickle.loads(kept))
        _compile(tapped, "", 0)
    except _UNCOMPILABLE:
        return tree
    if b"FunctionDef" in kept or b"Lambda" in kept:
        _recent_trees.appendleft(kept)
    return tapped


class Functions:
    """Gives the user's functions code with taps, and restores their own code at `stop`."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._tapped: dict[int, CodeType] = {}  # by the id of the original
        self._originals: dict[int, CodeType] = {}  # by the id of the tapped code
        self._seen: dict[int, CodeType] = {}  # holding the code keeps its id from being reused
        self._is_lazy = False  # a large package gets its taps a module at a time, as it is used
        self._met_modules: set[str] = set()
        self.swapping = False

    def start(self) -> None:
        SourceFileLoader.get_code = _get_tapped_code  # type: ignore[method-assign, assignment]
        _taps.start_swapping(self._tapped, self._originals)
        self.swapping = True
        by_file = _taps.functions_by_file(
            lambda filename: is_user_file(filename) or filename.endswith(_DYNAMO_FILE)
        )
        for filename in [name for name in by_file if name.endswith(_DYNAMO_FILE)]:
            for function in by_file.pop(filename):
                self.make_way_for_torch(function)
        self._is_lazy = sum(map(is_entered, by_file)) > MOST_ENTERED_FILES
        for filename, functions in by_file.items():
            for function in () if self._is_lazy and is_entered(filename) else functions:
                self.adopt(function)

    def stop(self) -> None:
        self.swapping = False
        _taps.stop_swapping()
        if vars(SourceFileLoader).get("get_code") is _get_tapped_code:
            del SourceFileLoader.get_code

    def make_way_for_torch(self, callee: Any) -> None:
        """Removes the taps from all functions if `callee` is part of `torch.compile`.

        It compiles the code that a frame really runs, so it would compile the taps too.
        """
        function = getattr(callee, "__func__", None) if type(callee) is MethodType else callee
        if not self.swapping or type(function) is not FunctionType:
            return
        code = function.__code__
        if code.co_qualname.startswith(_COMPILES) and "/torch/" in code.co_filename:
            self.stop()
            self._note("torch.compile is in use, so calls inside your functions were not traced.")

    def meet(self, thing: Any) -> None:
        """Taps the modules of a function or class that is about to be used, if that was put off."""
        if not (self._is_lazy and issubclass(type(thing), type | FunctionType | MethodType)):
            return
        for name in map(module_of, thing.__mro__ if issubclass(type(thing), type) else [thing]):
            members = members_of(name)
            if name not in self._met_modules and is_entered(members.get("__file__") or ""):
                self._met_modules.add(name)
                for function in _functions_in(members, members["__file__"]):
                    self.adopt(function)

    def adopt_tests(self, module: ModuleType) -> None:
        """Taps a module whose asserts pytest has rewritten, by rewriting its source alike."""
        members = vars(module)
        filename, rewriter = members.get("__file__", ""), members.get("@pytest_ar")
        if rewriter and is_user_file(filename):
            tree = ast.parse(text := "".join(linecache.getlines(filename, members)))
            rewriter.rewrite_asserts(tree, text.encode(), filename, members["__loader__"].config)
            source = pickle.dumps(tree)
            for function in _functions_in(members, filename):
                self.adopt(function, source)

    def is_tapped(self, function: FunctionType) -> bool:
        return id(_taps.running_code(function)) in self._originals

    def adopt(self, function: FunctionType, tree: bytes = b"") -> bool:
        """Inserts taps into the function if it can, and returns whether it now has them."""
        code = _taps.running_code(function)
        can_see_taps = getattr(function, "__builtins__", None) is vars(builtins)
        has_plain_globals = type(function.__globals__) is dict  # or it would be asked for the taps
        if not (self.swapping and can_see_taps and has_plain_globals):
            return False
        if id(code) not in self._seen:
            self._seen[id(code)] = code
            if tapped := _tapped_version(code, function.__globals__, tree):
                self._tapped[id(code)], self._originals[id(tapped)] = tapped, code
        return _taps.swap_code(function) or self.is_tapped(function)


def _functions_in(members: dict[str, Any], filename: str) -> Iterator[FunctionType]:
    """A module's functions and methods, also those inside decorators and properties."""
    todo, seen = [(value, 5) for value in members.values()], set()
    while todo:
        value, depth = todo.pop()
        is_ours = type(value) is FunctionType and value.__code__.co_filename == filename
        if is_ours:
            yield value
        is_others = issubclass(type(value), type) and module_of(value) != members["__name__"]
        is_namespace = type(value) is ModuleType or (
            type(value) is dict and "__builtins__" in value
        )
        if depth and id(value) not in seen and not (is_ours or is_others or is_namespace):
            seen.add(id(value))
            todo += [(inner, depth - 1) for inner in gc.get_referents(value)]


def _tapped_version(code: CodeType, module_globals: dict[str, Any], tree: bytes) -> CodeType | None:
    filename, flags = code.co_filename, code.co_flags & _FUTURE_FLAGS
    for source in [tree] if tree else _sources(filename, module_globals):
        if tapped := _tapped_versions(source, filename, flags).get(code):
            return tapped
    if "IPython.extensions.autoreload" in sys.modules:
        source = "".join(linecache.getlines(filename, module_globals))
        if in_place := _as_autoreload_compiles(source, filename).get(code):
            return _tapped_versions(source, filename, in_place.co_flags & _FUTURE_FLAGS).get(
                in_place
            )
    return None


def _sources(filename: str, module_globals: dict[str, Any]) -> Iterator[str | bytes]:
    if filename == "<string>" and "-c" in sys.orig_argv:
        yield sys.orig_argv[-len(sys.argv)]
    elif lines := linecache.getlines(filename, module_globals):
        yield without_cell_magics("".join(lines))
        linecache.checkcache(filename)  # the module may have been edited and reloaded
        yield "".join(linecache.getlines(filename, module_globals))
    if filename.startswith("<"):
        yield from list(_recent_trees)


@lru_cache(maxsize=4096)
def _tapped_versions(source: str | bytes, filename: str, flags: int) -> dict[CodeType, CodeType]:
    """Maps the original code of each function in this source to its code with taps.

    Code objects compare by content, so a function is found only if this really is its source.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source) if isinstance(source, str) else pickle.loads(source)
        whole = _compile(tree, filename, flags)
        # IPython compiles one statement at a time, which changes how imported names are called.
        apart = [_compile(ast.Module([statement], []), filename, flags) for statement in tree.body]
        tapped = _by_place([_compile(Tapper(in_functions=True).visit(tree), filename, flags)])
    except _UNCOMPILABLE:
        return {}
    pairs: dict[CodeType, CodeType] = {}
    for originals in (_by_place([whole]), _by_place(apart)):
        for place, codes in originals.items():
            if len(codes) == len(tapped[place]):
                pairs.update(zip(codes, tapped[place], strict=True))
    originals_by_id = {id(tapped): original for original, tapped in pairs.items()}
    return {
        original: _defining_originals(code, originals_by_id) for original, code in pairs.items()
    }


@lru_cache(maxsize=64)
def _as_autoreload_compiles(source: str, filename: str) -> dict[CodeType, CodeType]:
    """Maps the code that %autoreload makes of each function to the code that an import would.

    It compiles an edited function by itself, from text that `ast.unparse` has written anew.
    """
    pairs: dict[CodeType, CodeType] = {}
    with suppress(*_UNCOMPILABLE), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
        in_file = list(_nested([_compile(tree, filename, 0)]))
        for node in ast.walk(tree):
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                continue
            place = node.name, [*node.decorator_list, node][0].lineno
            imported = next((c for c in in_file if (c.co_name, c.co_firstlineno) == place), None)
            text = ast.unparse(node)
            for alone in (text, f"class __autoreload_class__:\n{textwrap.indent(text, '    ')}"):
                with suppress(SyntaxError):  # `nonlocal`, in an inner function
                    codes = _nested([_compile(ast.parse(alone), filename, 0)])
                    own = next(code for code in codes if code.co_name == node.name)
                    pairs |= _alike(own, imported)
    return pairs


def _alike(one: CodeType, other: CodeType | None) -> dict[CodeType, CodeType]:
    """Pairs them unless they use other variables, as where a private name is mangled otherwise."""
    if other and (one.co_names, one.co_freevars) == (other.co_names, other.co_freevars):
        return {one: other}
    return {}


def _defining_originals(code: CodeType, originals_by_id: dict[int, CodeType]) -> CodeType:
    """Makes inner functions start without taps, so that none keeps them after tracing."""

    def replaced(value: Any) -> Any:
        if not isinstance(value, CodeType):
            return value
        is_function = value.co_flags & inspect.CO_OPTIMIZED and not value.co_name.endswith(_INLINE)
        original = originals_by_id.get(id(value)) if is_function else None
        return original or _defining_originals(value, originals_by_id)

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


def _compile(tree: ast.Module, filename: str, flags: int) -> CodeType:
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):  # the user has already seen these warnings
        code: CodeType = compile(tree, filename, "exec", flags, dont_inherit=True)
    return code


def _nested(codes: Iterable[CodeType]) -> Iterator[CodeType]:
    for code in codes:
        yield code
        yield from _nested(value for value in code.co_consts if isinstance(value, CodeType))


def _by_place(modules: list[CodeType]) -> dict[object, list[CodeType]]:
    by_place: dict[object, list[CodeType]] = defaultdict(list)
    for code in _nested(modules):
        by_place[code.co_qualname, code.co_firstlineno, code.co_freevars].append(code)
    return by_place


@uninterrupted
def _get_tapped_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
    """Inserts taps into a module of the user's that is first imported while tracing.

    The code with taps is never cached on disk.
    """
    code = super(SourceFileLoader, loader).get_code(fullname)
    # Tracing needs CuPy whole. Under `--into cupy`, its functions get their taps when called.
    if code and is_user_file(code.co_filename) and not is_being_imported("cupy"):
        with suppress(ImportError, *_UNCOMPILABLE), warnings.catch_warnings(action="ignore"):
            tree = ast.parse(loader.get_source(fullname) or "")
            return _compile(Tapper(in_functions=False).visit(tree), code.co_filename, 0)
    return code
