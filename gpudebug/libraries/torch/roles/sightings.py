"""Reads where tensors lie, and writes that to a recording."""

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from gpudebug.capture.session_writer import SessionWriter
from gpudebug.libraries.torch.naming import short_name
from gpudebug.libraries.torch.objects import PLAIN
from gpudebug.store.tables.roles import ROLE_LISTS, ROLE_SIGHTINGS, pack_addresses

# Of the rows that wait in memory, once a long recording has no room for one from each step.
MAX_WAITING_BYTES = 16 << 20
_ROW_BYTES = 400  # apart from its addresses


class Listing(NamedTuple):
    """What stays the same from step to step."""

    optimizer: str
    dtype: Any
    tensors: tuple[tuple[str, str, int], ...]  # the part, the module and the size


class Sighting(NamedTuple):
    """Some tensors, and where their blocks begin now."""

    listing: Listing
    addresses: list[int]


def sight(tensors: Iterable[tuple[str, str, Any]], optimizer: str = "") -> Sighting:
    """Takes each tensor with its part and its module. The user's modes must be switched off."""
    blocks: dict[int, tuple[str, str, int]] = {}
    starts, largest, dtype = set(), 0, ""
    for part, module, whole in tensors:
        is_plain = type(whole) in PLAIN and whole.layout is torch.strided
        for tensor in (whole,) if is_plain else pieces(whole):
            try:
                start, nbytes = tensor.data_ptr(), tensor.nbytes
            except RuntimeError:  # it has no storage, as inside `torch.func`
                continue
            address = start - tensor.storage_offset() * tensor.itemsize
            if address <= 0 or start in starts:  # it is empty, or tied to an earlier one
                continue
            starts.add(start)
            if shared := blocks.get(address):
                blocks[address] = shared[0], common_module(shared[1], module), shared[2] + nbytes
            else:
                blocks[address] = part, module, nbytes
            if nbytes > largest:
                largest, dtype = nbytes, tensor.dtype
    return Sighting(Listing(optimizer, dtype, tuple(blocks.values())), list(blocks))


def pieces(value: Any) -> Iterator[Any]:
    """The dense tensors behind a container, a sparse tensor or a wrapper such as a DTensor."""
    kind, inner = type(value), []
    if issubclass(kind, list | tuple | dict):
        inner = list(dict.values(value) if issubclass(kind, dict) else value)
    elif not issubclass(kind, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return
    elif value._python_dispatch:
        if hasattr(kind, "__tensor_flatten__"):
            inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    elif value.layout is torch.sparse_coo:
        inner = [value._indices(), value._values()]
    elif value.layout is torch.strided:
        yield value
    for each in inner:
        yield from pieces(each)


def common_module(first: str, second: str) -> str:
    """The module that contains both."""
    pairs = zip(first.split("."), second.split("."), strict=False)
    return ".".join(step for step, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


class SightingLog:
    """One recording's tables of roles."""

    def __init__(self, session: SessionWriter) -> None:
        self.session = session
        # What was there at the start, with its time, until the code turns out to use PyTorch.
        self.unwritten: tuple[list[Sighting], int] | None = None
        self._list_ids: dict[Listing, int] = {}
        self._waiting: deque[dict[str, Any]] = deque()
        self._waiting_bytes = 0

    def add(
        self, sightings: list[Sighting], began_ns: int | None = None, essential: bool = False
    ) -> None:
        """`began_ns` is the start of a backward pass that has just ended, by the system's clock."""
        if self.unwritten:
            at_start, self.unwritten = self.unwritten, None
            self._add(*at_start, None, True)
        self._add(sightings, self.session.now_ns(), began_ns, essential)

    def _add(
        self, sightings: list[Sighting], now_ns: int, began_ns: int | None, essential: bool
    ) -> None:
        session = self.session
        for listing, addresses in sightings:
            if (list_id := self._list_id(listing, essential)) is None:
                continue
            row = {"time_ns": now_ns, "list_id": list_id, "addresses": pack_addresses(addresses)}
            if began_ns is not None:
                row["backward_time_ns"] = began_ns - session.recorder.origin_ns
            if essential or not session.is_crowded(ROLE_SIGHTINGS):
                session.append(ROLE_SIGHTINGS, essential, **row)
            else:
                self._keep_waiting(row)

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def write_around(self, moments_ns: Iterable[int]) -> None:
        """Of the rows that wait, writes each list's nearest to these moments."""
        by_list = defaultdict(list)
        for row in self._waiting:
            by_list[row["list_id"]].append(row)
        for moment_ns in moments_ns:
            for rows in by_list.values():
                at = bisect(rows, moment_ns, key=lambda row: row["time_ns"])
                for row in rows[max(at - 1, 0) : at + 2]:
                    self.session.append(ROLE_SIGHTINGS, True, **row)

    def _keep_waiting(self, row: dict[str, Any]) -> None:
        self.session.note_bound(
            "info", "later gradients have their modules only at the peak and at the end"
        )
        self._waiting.append(row)
        self._waiting_bytes += _ROW_BYTES + len(row["addresses"])
        while self._waiting_bytes > MAX_WAITING_BYTES:
            self._waiting_bytes -= _ROW_BYTES + len(self._waiting.popleft()["addresses"])

    def _list_id(self, listing: Listing, essential: bool) -> int | None:
        if (list_id := self._list_ids.get(listing)) is None:
            if self.session.is_crowded(ROLE_LISTS) and not essential:
                return None
            list_id = self._list_ids[listing] = len(self._list_ids)
            columns = {
                name: "".join(f"{tensor[at]}\n" for tensor in listing.tensors)
                for at, name in enumerate(("parts", "modules", "sizes"))
            }
            columns |= {"optimizer": listing.optimizer, "dtype": short_name(listing.dtype)}
            self.session.append(ROLE_LISTS, essential, list_id=list_id, **columns)
        return list_id
