"""Measures tensors where they are, and reads all the results from a device at once."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray

from gpudebug.store.step_rows import ROW

F = TypeVar("F", bound=Callable[..., Any])

FLOAT16_MAX = 65504.0
# A norm in float32 overflows from here on, though each value is finite.
LARGEST_NORM = float(np.sqrt(np.finfo(np.float32).max))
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
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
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
        self.values: NDArray[np.float64] = np.empty(0)


@unseen
def scalars_of(tensors: list[Any]) -> list[Any]:
    """Copies of those that are a single real number."""
    found = (real_values(each) for each in tensors if each.numel() == 1)
    return [each.reshape(()).clone() for each in found if each is not None and each.numel() == 1]


@unseen
def read(groups: Iterable[Scalars]) -> None:
    """Waits once for each device that has something to give."""
    groups = [group for group in groups if group.waiting]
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
    """The norms of some tensors, each of a series, and the extremes of some of them."""

    def __init__(self) -> None:
        super().__init__()
        # The series, the number of elements, the places of the norm, the lowest and the highest
        # value among the scalars (-1 if not measured), and whether the dtype is float16.
        self._entries: list[tuple[int, int, int, int, int, bool]] = []

    def __len__(self) -> int:
        return len(self._entries)

    @unseen
    def add_output(self, series: int, tensor: Any) -> bool:
        """Returns whether it could be measured."""
        if (values := real_values(tensor)) is not None:
            at, dtype = len(self.waiting), values.dtype
            norm = torch.linalg.vector_norm(
                values, dtype=torch.float32 if dtype in _NARROW else None
            )
            self.waiting += (norm, *torch.aminmax(values))
            self._entries.append((series, values.numel(), at, at + 1, at + 2, dtype is torch.half))
        return values is not None

    def repeat_last(self, series: int) -> None:
        self._entries.append((series, *self._entries[-1][1:]))

    @unseen
    def add_all(self, tensors: Iterable[tuple[int, Any]]) -> None:
        """Takes (series, tensor) pairs, with one launch for each device and dtype."""
        groups = defaultdict(list)
        for series, tensor in tensors:
            if (values := real_values(tensor)) is not None:
                groups[values.device, values.dtype].append((series, values))
        for (_, dtype), pairs in groups.items():
            group, is_half, start = [v for _, v in pairs], dtype is torch.half, len(self.waiting)
            self.waiting += torch._foreach_norm(
                group, 2, torch.float32 if dtype in _NARROW else None
            )
            if is_half:
                self.waiting += torch._foreach_norm(group, np.inf)
            for at, (series, values) in enumerate(pairs, start):
                peak = at + len(group) if is_half else -1
                self._entries.append((series, values.numel(), at, peak, peak, is_half))

    def rows(self, scale: float = 1.0) -> NDArray[Any]:
        """Once read: records of ROW in the order of measuring, without their step."""
        rows = np.zeros(len(self._entries), ROW)
        if self._entries:
            series, count, norm, low, high, _ = np.array(self._entries).T
            values = np.append(self.values, np.nan)
            peak = np.maximum(np.abs(values[low]), np.abs(values[high]))
            size = np.where(np.isinf(values[norm]) & np.isfinite(peak), peak, values[norm])
            with np.errstate(all="ignore"):
                rows["series"], rows["value"], rows["abs_max"] = series, size / scale, peak / scale
                rows["rms"] = rows["value"] / np.sqrt(count)
        return rows

    def half_peaks(self) -> list[tuple[int, float]]:
        """Each float16 tensor's series and largest magnitude, apart from the values of masks."""
        values = self.values
        return [
            (series, max(values[high], -values[low] if values[low] > -FLOAT16_MAX else 0))
            for series, _, _, low, high, is_half in self._entries
            if is_half
        ]


def main_output(tensors: list[Any]) -> Any:
    """The first floating-point one, which others such as masks and caches follow; not a loss."""
    floats = [each for each in tensors if each.dtype.is_floating_point or each.dtype.is_complex]
    return next((each for each in floats if each.dim()), floats[0] if floats else None)
