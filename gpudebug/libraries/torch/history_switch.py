"""Shares PyTorch's one memory history between our recordings and the user's own code."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

RING_ENTRIES = 200_000

# `torch.cuda.memory._record_memory_history` hands its arguments to one of these.
_SETTERS = ("_record_memory_history_impl", "_record_memory_history_legacy")

lock = threading.RLock()  # held while the history is read or switched


class Reader(Protocol):
    def before_switch(self) -> None:
        """The history is about to be cleared or changed."""

    def after_switch(self) -> None: ...


class _Switch:
    """Keeps the history on while anything reads it. One that the user started is left alone."""

    def __init__(self) -> None:
        self.ours = False
        self._readers: list[Reader] = []
        self._originals: dict[str, Callable[..., Any]] = {}

    def add(self, reader: Reader) -> None:
        memory = sys.modules["torch"].cuda.memory
        with lock:
            if not self._readers:
                self._originals = {name: getattr(memory, name) for name in _SETTERS}
                self._turn_on()
                for name, original in self._originals.items():
                    setattr(memory, name, self._watched(original))
            self._readers.append(reader)

    def remove(self, reader: Reader) -> None:
        with lock:
            self._readers.remove(reader)
            if not self._readers:
                for name, original in self._originals.items():
                    setattr(sys.modules["torch"].cuda.memory, name, original)
                self._turn_off()

    def _turn_on(self) -> None:
        if sys.modules["torch"]._C._cuda_isHistoryEnabled():
            return
        record, options = self._originals[_SETTERS[0]], {}
        if "skip_actions" in inspect.signature(record).parameters:
            options["skip_actions"] = ["free_requested"]
        record("all", context="alloc", stacks="python", max_entries=RING_ENTRIES, **options)
        self.ours = True

    def _turn_off(self) -> None:
        if self.ours:
            self.ours = False
            self._originals[_SETTERS[0]](None)

    def _watched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def set_history(*arguments: Any, **keywords: Any) -> Any:
            with lock:
                for reader in self._readers:
                    reader.before_switch()
                self._turn_off()  # so that the user's history starts empty, as it would have
                try:
                    return original(*arguments, **keywords)
                finally:
                    if self._readers:
                        self._turn_on()
                    for reader in self._readers:
                        reader.after_switch()

        return set_history


switch = _Switch()
