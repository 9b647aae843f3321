"""What the reader of each kind of file reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpudebug.formats.dumps.names import Operator
from gpudebug.store.trace import Bytes


@dataclass(eq=False)
class FoundTensor:
    path: Path
    operator: Operator
    io: str
    slot: int
    columns: dict[str, Any]  # of TENSORS
    data: Callable[[], Bytes] | None = None  # the tensors of one blob share the same object


@dataclass
class Found:
    tensors: list[FoundTensor] = field(default_factory=list)
    overflows: list[tuple[Path, dict[str, Any]]] = field(default_factory=list)  # rows of OVERFLOWS
    problems: list[tuple[Path, str]] = field(default_factory=list)  # what was skipped, and why
    remarks: list[str] = field(default_factory=list)
