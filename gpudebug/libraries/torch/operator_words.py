"""What the user wrote where a PyTorch operator ran."""

import ast
import functools
import itertools
from dataclasses import dataclass
from types import CodeType

from gpudebug.analysis.tensors.nonfinite.calls import Wording
from gpudebug.analysis.tensors.nonfinite.operations import family
from gpudebug.capture.calls.syntax import Span
from gpudebug.capture.sources import Sources
from gpudebug.capture.tensors import wording
from gpudebug.libraries.torch.operator_sites import OperatorSite


@dataclass(frozen=True)
class OperatorWords:
    """Called, it gives the operator's `Wording`. Its operands are named only where that is sure."""

    sources: Sources
    site: OperatorSite
    op: str
    input_count: int
    is_derived: bool = False  # it is in the backward pass of what is written there
    piece: int = 0  # tells apart the parameters of a foreach operator

    def __call__(self) -> Wording:
        if not self.site.code:
            return Wording()
        source = wording.parsed(self.sources.text(self.site.code.co_filename))
        span = _span(self.site.code, self.site.offset)
        node = source.node_at(span)
        found = source.wording(span, False, isinstance(getattr(node, "ctx", None), ast.Store))
        is_call = isinstance(node, ast.Call)
        is_named = family(found.callee.rpartition(".")[2]) in (family(self.op), "tensor")
        if self.is_derived:
            return found._replace(operands=(), target="", is_derived=True)
        if not (node and self.site.is_direct and (is_named or not is_call)):
            return found._replace(operands=(), target="", is_beneath=bool(node))
        for has_receiver in (False, True):
            operands = wording.operands_of(node, has_receiver)
            names = [source.text(each) for each in operands if not _is_number(each)]
            if len(names) == self.input_count:
                return found._replace(operands=tuple(names))
        return found._replace(operands=())

    @property
    def spells_nonfinite(self) -> bool:
        if not self.site.code:
            return False
        first, _, last, _ = _span(self.site.code, self.site.offset)
        return wording.spells_nonfinite(self.sources.text(self.site.code.co_filename), first, last)


@functools.lru_cache(maxsize=1024)
def _span_in(code: CodeType, filename: str, offset: int) -> Span:
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    return first or 1, start or 0, last or 0, end or 0


def _span(code: CodeType, offset: int) -> Span:
    """Code objects of different files may be equal."""
    return _span_in(code, code.co_filename, offset)


def _is_number(node: ast.expr) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)
