"""Some calls have several right results. This gives what those have in common."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_TIES = "Equal elements may come in any order"
_SIDES = "The order on each side of the pivot is not defined"
_VECTORS = "The sign of each vector is arbitrary, and so is the basis for a repeated value"
_ORDER = "The order of the values is not defined"
_POSITIONS = "Any position of the extreme value is right"


def invariants(name: str, result: Any, args: list[Any], kwargs: dict[str, Any]) -> list[Any] | None:
    """None if the call has one right result, or if this one is not even of the right form."""
    if name not in _RULES:
        return None
    try:
        return _RULES[name][0](result, *args, **kwargs)
    except (TypeError, ValueError, IndexError):
        return None


def freedom(name: str) -> str:
    """Why two results may differ."""
    return _RULES[name][1]


def _argsort(order: Array, a: Array, axis: Any = -1, kind: Any = None, **more: Any) -> list[Any]:
    if kind in ("stable", "mergesort") or more.get("stable"):
        return [order]
    a, axis = _along(a, axis)
    return [np.take_along_axis(a, order, axis), np.sort(order, axis)]


def _partition(parted: Array, a: Array, kth: Any, axis: Any = -1, **_: Any) -> list[Any]:
    a, axis = _along(a, axis)
    pivots = np.unique(np.asarray(kth) % a.shape[axis])
    sides = np.split(parted, np.stack([pivots, pivots + 1], 1).ravel(), axis)
    return [np.concatenate([np.sort(side, axis) for side in sides], axis)]


def _argpartition(order: Array, a: Array, kth: Any, axis: Any = -1, **_: Any) -> list[Any]:
    parted, positions = _argsort(order, a, axis)
    return [*_partition(parted, a, kth, axis), positions]


def _along(a: Array, axis: int | None) -> tuple[Array, int]:
    return (np.ravel(a), 0) if axis is None else (np.atleast_1d(a), axis)


def _eigh(result: Any, *_: Any, **__: Any) -> list[Any]:
    values, vectors = result
    return [values, vectors * values[..., None, :] @ _adjoint(vectors), _gram(vectors)]


def _eig(result: Any, a: Array) -> list[Any]:
    values, vectors = result
    residual = a @ vectors - vectors * values[..., None, :]
    return [*_unordered(values), a + residual, np.linalg.norm(vectors, axis=-2)]


def _unordered(values: Array, *_: Any, **__: Any) -> list[Any]:
    """Sorted apart, since rounding would decide the order of a conjugate pair."""
    return [np.sort(values.real) + 1j * np.sort(values.imag)]


def _svd(result: Any, *_: Any, **__: Any) -> list[Any]:
    if isinstance(result, np.ndarray):
        return [result]
    left, values, right = result
    rank = values.shape[-1]
    product = left[..., :rank] * values[..., None, :] @ right[..., :rank, :]
    return [values, product, _gram(left), _gram(_adjoint(right))]


def _qr(result: Any, a: Array, mode: str = "reduced") -> list[Any]:
    if mode == "r":
        return [_gram(result), np.tril(result, -1)]
    q, r = result
    return [abs(q), abs(r)] if mode == "raw" else [q @ r, _gram(q), np.tril(r, -1)]


def _adjoint(matrix: Array) -> Array:
    return matrix.conj().swapaxes(-1, -2)


def _gram(matrix: Array) -> Any:
    return _adjoint(matrix) @ matrix


def _label(result: Any, *_: Any, **__: Any) -> list[Any]:
    labels, count = result
    firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)[1:]
    return [np.where(labels, firsts[inverse].reshape(labels.shape), -1), count]


def _position(
    result: Any, input: Array, labels: Array | None = None, index: Any = None
) -> list[Any]:
    at = tuple(np.asarray(result).T)
    return [input[at], *([] if labels is None else [np.broadcast_to(labels, input.shape)[at]])]


_RULES: dict[str, tuple[Callable[..., list[Any]], str]] = {
    "argsort": (_argsort, _TIES),
    "partition": (_partition, _SIDES),
    "argpartition": (_argpartition, _SIDES),
    "eigh": (_eigh, _VECTORS),
    "eig": (_eig, f"{_ORDER}, nor is the sign of each vector"),
    "svd": (_svd, _VECTORS),
    "qr": (_qr, "The sign of each column is arbitrary"),
    "eigvals": (_unordered, _ORDER),
    "roots": (_unordered, _ORDER),
    "unique_values": (_unordered, _ORDER),
    "label": (_label, "The regions may be numbered in any order"),
    "minimum_position": (_position, _POSITIONS),
    "maximum_position": (_position, _POSITIONS),
}
