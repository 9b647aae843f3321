"""One thing that a report says. `report.py` collects them."""

from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum, StrEnum, auto

import pandas as pd


class Severity(IntEnum):
    """How much a finding matters, most first. Users see the last two as "note"."""

    ERROR = 0
    WARNING = 1
    SUMMARY = 2  # no alarm, but printed with the alarms, before the report's numbers
    REMARK = 3  # printed after the numbers

    @property
    def label(self) -> str:
        return self.name.lower() if self <= Severity.WARNING else "note"


class Kind(StrEnum):
    """What a finding is about. The values are public, and docs/reference.md explains each."""

    NAN = auto()
    INF = auto()
    INTEGER_OVERFLOW = auto()
    LOSSY_CAST = auto()
    PROMOTION = auto()
    CHANGED_IN_PLACE = auto()
    UNINITIALISED = auto()
    DEVICE_OVERFLOW = auto()

    INDEX = auto()
    OUT_OF_BOUNDS_WRITE = auto()
    DIVERGENCE = auto()

    EXPLOSION = auto()
    NEAR_LIMIT = auto()
    NO_GRADIENT = auto()
    LOST_UPDATE = auto()

    OUT_OF_MEMORY = auto()
    LOW_MEMORY = auto()
    GROWTH = auto()
    UNEXPLAINED_MEMORY = auto()
    FRAGMENTATION = auto()
    CHURN = auto()
    THROTTLING = auto()
    TRANSFER = auto()

    CRASH = auto()
    CUDA_ERROR = auto()
    EXCEPTION = auto()
    INTERRUPTED = auto()

    NOT_CHECKED = auto()
    LOST_DATA = auto()
    INTERNAL_ERROR = auto()
    FOLDED = auto()
    COVERAGE = auto()

    MEMORY = auto()
    CALLS = auto()
    TENSORS = auto()
    TRAINING = auto()
    VITALS = auto()
    LOGS = auto()
    INFO = auto()


@dataclass(frozen=True, eq=False)
class Finding:
    """A paragraph of the report, and a row of `rec.findings`.

    All text is plain, and `table` holds strings. A detail indented by four spaces is source code.
    The keyword fields say where it happened; leave out those that do not apply.
    """

    severity: Severity
    kind: Kind
    headline: str
    details: list[str] = field(default_factory=list)
    table: pd.DataFrame | None = None
    next_step: str = ""
    _: KW_ONLY
    filename: str = ""
    lineno: int = 0
    op: str = ""
    call_id: int | None = None
    step: int | None = None  # a training step, or a dump's iteration
