"""Classifies the operations of CuPy, NumPy, PyTorch and MindSpore by their names."""

import functools
import re

import numpy as np

from gpudebug.analysis.tensors.nonfinite.calls import Role


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# All in the spelling of `family`.
_SYNONYMS = {
    name: usual
    for usual, names in {
        "add": "iadd radd addv2 biasadd",
        "subtract": "sub isub rsub",
        "multiply": "mul imul rmul",
        "divide": "div truediv itruediv truedivide realdiv floordiv ifloordiv floordivide "
        "rdiv rtruediv rfloordiv divmod rdivmod addcdiv",
        "remainder": "mod imod rmod fmod floormod",
        "power": "pow ipow rpow floatpower",
        "log": "log2 log10",
        "exp": "exp2 expm1",
        "arcsin": "asin arccos acos arctanh atanh",
        "cast": "astype tocopy copy copyto setitem",
    }.items()
    for name in names.split()
}
_ELEMENTWISE = {*_SYNONYMS.values(), "neg", "rsqrt", "where", "clip", "relu", "sigmoid"}
_ELEMENTWISE |= {"addcmul", "lerp"} | {
    name.replace("_", "")
    for name, function in vars(np).items()
    if isinstance(function, np.ufunc) and function.signature is None
}
_ALLOCATING = _names(
    "empty emptylike ndarray newempty emptystrided newemptystrided emptypermuted emptypinned "
    "emptylikepinned"
)
_LOADING = _names(
    "array asarray asanyarray ascontiguousarray asfortranarray load loadtxt genfromtxt fromfile "
    "frombuffer fromiter fromstring fromdlpack memmap liftfresh liftfreshcopy parameter"
)
_FILLING = _names(
    "full fulllike newfull fill fills fillv2 filld filldiagonal setitem where select selectv2 "
    "maskedfill indexfill scatter scalartensor pad constantpadnd copyto put putmask place "
    "putalongaxis nantonum"
)
_ACCUMULATING = re.compile("sum|mean|prod|reduce|norm$|dot|mm$|matmul|conv")


@functools.cache
def family(op: str) -> str:
    """One name for `truediv`, `div_`, `RealDiv` and `DivBackward0.div`."""
    name = _plain(op)
    return _SYNONYMS.get(name, name)


@functools.cache
def role_of(op: str) -> Role:
    if _plain(op) in _ALLOCATING:
        return Role.ALLOCATE
    if _plain(op) in _LOADING:
        return Role.LOAD
    return Role.ELEMENTWISE if family(op) in _ELEMENTWISE else Role.COMPUTE


@functools.cache
def spellings(op: str) -> frozenset[str]:
    """What a user might call it: `a - b` is `sub` and `subtract`."""
    name = op.rpartition(".")[2].lower()
    arithmetic = family(op) in ("add", "subtract", "multiply", "divide", "remainder", "power")
    return frozenset({op, name, name.rstrip("_"), family(op) if arithmetic else name})


def accumulates(op: str) -> bool:
    return bool(_ACCUMULATING.search(family(op)))


def fills(op: str) -> bool:
    return _plain(op) in _FILLING


def _plain(op: str) -> str:
    return op.rpartition(".")[2].replace("_", "").lower().removeprefix("foreach")
