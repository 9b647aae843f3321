"""Measures tensors where they are, and reads all the results from a device at once."""

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray

from gpudebug.libraries.torch.objects import PLAIN, extent
from gpudebug.libraries.torch.training import _sizes
from gpudebug.libraries.torch.training.copying import tensors_in
from gpudebug.store.step_rows import ROW

F = TypeVar("F", bound=Callable[..., Any])

FLOAT16_MAX = 65504.0
# A norm in float32 overflows from here on, though each value is finite.
LARGEST_NORM = float(np.sqrt(np.finfo(np.float32).max))
_NOTHING = np.empty(0)
_WIDE = (torch.float32, torch.float64)
_NARROW = (torch.float16, torch.bfloat16)


def unseen(function: F) -> F:
    """Hides a function's operators from autograd, and from the user's modes and subclasses."""

    @functools.wraps(function)
    def hidden(*args: Any) -> Any:
        had_grad = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                return function(*args)
        finally:
            torch._C._set_grad_enabled(had_grad)

    return cast(F, hidden)


def is_plain(tensor: Any) -> bool:
    """Whether it has values of its own, which PyTorch's operators can read directly."""
    is_lazy = isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)
    return not (is_lazy or tensor._python_dispatch or tensor.is_meta or tensor.is_nested)


def real_values(tensor: Any) -> Any:
    """A dense tensor with its floating-point values, or None. Of a sharded one, this rank's."""
    if type(tensor) not in PLAIN:
        tensor = getattr(tensor, "_local_tensor", tensor)
    if not is_plain(tensor):
        return None
    if tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if tensor.dtype.is_complex:
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor if (tensor.dtype in _WIDE or tensor.dtype in _NARROW) and tensor.numel() else None


@unseen
def nonfinite_kind(tensor: Any, but_masks: bool = False) -> str:
    """ "NaN", "inf" or "". It waits for the device, so it is only for explaining a failure."""
    if (values := real_values(tensor)) is None:
        return ""
    low, high = torch.stack(torch.aminmax(values)).tolist()
    if np.isnan(high):
        return "NaN"
    return "inf" if high == np.inf or (low == -np.inf and not but_masks) else ""


class Scalars:
    """Numbers that wait on their devices until `read` turns them into `values`."""

    def __init__(self, waiting: Iterable[Any] = ()) -> None:
        self.waiting = list(waiting)
        self.values: NDArray[np.float64] = _NOTHING


@unseen
def scalars_of(tensors: list[Any]) -> list[Any]:
    """Copies of those that are a single real number."""
    found = (real_values(each) for each in tensors if each.numel() == 1)
    return [each.reshape(()).clone() for each in found if each is not None and each.numel() == 1]


def read(groups: Iterable[Scalars]) -> None:
    """Waits once for each device that has something to give."""
    groups = [group for group in dict.fromkeys(groups) if group.waiting]  # passes may share one
    if groups:
        _read(groups)


@unseen
def _read(groups: list[Scalars]) -> None:
    if len(groups) == 1 and len(groups[0].waiting) == 1:
        groups[0].values = np.array([groups[0].waiting.pop().tolist()])
        return
    scalars = [scalar for group in groups for scalar in group.waiting]
    places: dict[Any, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, scalar in enumerate(scalars):
        places[scalar.device][scalar.dtype].append(position)
    values = np.empty(len(scalars))
    for by_dtype in places.values():
        stacks = [torch.stack([scalars[at] for at in each]) for each in by_dtype.values()]
        values[[at for each in by_dtype.values() for at in each]] = torch.cat(stacks).tolist()
    start = 0
    for group in groups:
        end = start + len(group.waiting)
        group.values, group.waiting, start = values[start:end], [], end


class Sizes(Scalars):
    """The norms of some tensors, each of a series, and the largest magnitudes of some of them."""

    def __init__(self) -> None:
        super().__init__()
        # The series, the number of elements, the norm and the largest magnitude.
        self._entries: list[tuple[int, int, float, float]] = []
        # By the position of an entry that waits: the places of its norm, its lowest and its highest
        # value among the scalars (-1 if not measured), and whether its dtype is float16.
        self._places: dict[int, tuple[int, int, int, bool]] = {}
        self._last: tuple[weakref.ref[Any], int, int] | None = None  # with its version and position
        self._rows: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def add_output(self, series: int, result: Any) -> None:
        """Takes what a layer has returned."""
        if self._add_from_host(series, result):
            return
        tensor = main_output(tensors_in(result))
        if tensor is None or torch._C._are_functorch_transforms_active():
            return
        # A block often returns what its last layer did.
        version = -1 if tensor.is_inference() else tensor._version
        if self._last and self._last[0]() is tensor and self._last[1] == version:
            self._places[len(self)] = self._places[self._last[2]]
            self._entries.append((series, self._entries[self._last[2]][1], 0, 0))
        elif not self._add_from_host(series, tensor) and self._add_output(series, tensor):
            self._last = weakref.ref(tensor), version, len(self) - 1

    def add_all(self, tensors: Iterable[tuple[int, Any]], in_float64: bool = False) -> None:
        """Takes (series, tensor) pairs, with one launch for each device and dtype."""
        if others := [pair for pair in tensors if not self._add_from_host(*pair)]:
            self._add_all(others, in_float64)

    def rows(self, scale: float = 1.0) -> NDArray[Any]:
        """Once read: records of ROW in the order of measuring, without their step."""
        if self._rows is None:
            values = [*self.values.tolist(), math.nan]
            for position, (at, low, high, _) in self._places.items():
                norm, peak = values[at], max(abs(values[low]), abs(values[high]))
                has_overflowed = norm == math.inf and peak < math.inf
                sizes = max(peak, LARGEST_NORM) if has_overflowed else norm, peak
                self._entries[position] = (*self._entries[position][:2], *sizes)
            factor = 1 / scale if scale else math.nan
            records = [
                (0, 0, series, False, norm * factor, norm * factor / count**0.5, peak * factor)
                for series, count, norm, peak in self._entries
            ]
            self._rows = np.array(records, ROW)
        return self._rows

    def half_peaks(self) -> list[tuple[int, float]]:
        """Each float16 tensor's series and largest magnitude, apart from the values of masks."""
        values = self.values
        return [
            (self._entries[at][0], max(values[high], -values[low] * (values[low] > -FLOAT16_MAX)))
            for at, (_, low, high, is_half) in self._places.items()
            if is_half
        ]

    def _add_from_host(self, series: int, tensor: Any) -> bool:
        if type(tensor) not in PLAIN or tensor.dtype is not torch.float32 or not tensor.is_cpu:
            return False
        try:
            address, count = tensor.data_ptr(), tensor.numel()
            if not (address and count and (tensor.is_contiguous() or extent(tensor) == count)):
                return False
        except RuntimeError:  # it is sparse or nested, or a wrapper
            return False
        self._entries.append((series, count, *_sizes.measure(address, count)))
        return True

    @unseen
    def _add_output(self, series: int, tensor: Any) -> bool:
        if (values := real_values(tensor)) is None:
            return False
        at, dtype = len(self.waiting), values.dtype
        norm = torch.linalg.vector_norm(values, dtype=torch.float32 if dtype in _NARROW else None)
        self.waiting += (norm, *torch.aminmax(values))
        self._places[len(self)] = (at, at + 1, at + 2, dtype is torch.half)
        self._entries.append((series, values.numel(), 0, 0))
        return True

    @unseen
    def _add_all(self, tensors: list[tuple[int, Any]], in_float64: bool) -> None:
        groups = defaultdict(list)
        for series, tensor in tensors:
            if (values := real_values(tensor)) is not None:
                groups[values.device, values.dtype].append((series, values))
        for (_, dtype), pairs in groups.items():
            group, is_half, start = [v for _, v in pairs], dtype is torch.half, len(self.waiting)
            wide = torch.float64 if in_float64 else torch.float32 if dtype in _NARROW else None
            self.waiting += torch._foreach_norm(group, 2, wide)
            if is_half:
                self.waiting += torch._foreach_norm(group, math.inf)
            for at, (series, values) in enumerate(pairs, start):
                peak = at + len(group) if is_half else -1
                self._places[len(self)] = (at, peak, peak, is_half)
                self._entries.append((series, values.numel(), 0, 0))


def main_output(tensors: list[Any]) -> Any:
    """The first floating-point one, which others such as masks and caches follow; not a loss."""
    floats = [each for each in tensors if each.dtype.is_floating_point or each.dtype.is_complex]
    return next((each for each in floats if each.dim()), floats[0] if floats else None)
