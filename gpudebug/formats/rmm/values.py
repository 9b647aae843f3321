"""A log's cells, as RMM writes them and as spreadsheets save them again."""

import re
from decimal import Decimal

from gpudebug.store.events import Action

SECOND_NS = 10**9
HOUR_NS = 3600 * SECOND_NS
DAY_NS = 24 * HOUR_NS
MAX_SIZE = 2**64 - 1  # a failed request can be anything that a size_t holds
REALLOCATE = max(Action) + 1

ACTIONS = {
    "allocate": Action.ALLOCATE,
    "free": Action.FREE,
    "allocate failure": Action.FAILURE,
    "deallocate": Action.FREE,
    "alloc": Action.ALLOCATE,  # this and the next: rmm.csv_log()
    "realloc": REALLOCATE,
}
_NULLS = ("(nil)", "nil", "null", "nullptr")
_HEX = re.compile(r"(?:0x)?([0-9a-f]{1,16})")
_NUMBER = re.compile(r"\d{1,20}(?:[.,]\d{1,30})?(?:e[+-]?\d{1,2})?")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'_\s])\d{3}(?:\2\d{3}){0,5})(?:(?!\2)[.,]0+)?")
_CLOCK = re.compile(
    r"(?:\S+[ t])?(\d\d?):([0-5]\d):([0-5]\d|60)(?:[.,:](\d{1,9}))?\s*(?:([ap])\.?m\.?|z)?"
)
_MINUTES = re.compile(r"([0-5]?\d):([0-5]\d)[.,](\d{1,9})")


class AmbiguousValueError(Exception):
    """A value could mean several things, so the whole log is refused.

    Other bad values raise ValueError, and only their row is skipped.
    """


def action(text: str) -> int | None:
    return ACTIONS.get(text.replace("_", " "))


def pointer(text: str) -> int:
    if text in _NULLS:
        return 0
    if match := _HEX.fullmatch(text):
        return int(match[1], 16)
    if "e" in text and _NUMBER.fullmatch(text):
        raise _rounded("pointer", text)
    raise ValueError(f"{text[:40]!r} is not a pointer")


def size(text: str, decimal_mark: str) -> int:
    if re.fullmatch(rf"[1-9]\d{{0,2}}[{decimal_mark}]000", text):
        raise AmbiguousValueError(
            f"the size {text!r} could be {text[:-4]} or {text[:-4]}000 bytes. "
            "Save the column as plain whole numbers"
        )
    value = _number(text)
    if value is None or value > MAX_SIZE or value != int(value):
        raise ValueError(f"{text[:40]!r} is not a size in bytes")
    if "e" in text and int(value.as_tuple().exponent) > 0:
        raise _rounded("size", text)
    return int(value)


def identifier(text: str) -> int:
    """A thread or a stream. It only labels an event, so a rounded one will do."""
    if text in _NULLS:
        return 0
    value = pointer(text) if text.startswith("0x") else _number(text)
    if value is None or value >= 2**64:
        raise ValueError(f"{text[:40]!r} is not a stream")
    return int(value)


def time(text: str, *, seconds: bool) -> tuple[int, int] | None:
    """Nanoseconds on a clock, and the period after which that clock starts again (0: never)."""
    if match := _CLOCK.fullmatch(text):
        hour = int(match[1])
        if match[5]:  # a.m. or p.m.
            hour = hour % 12 + (12 if match[5] == "p" else 0)
        return (hour * HOUR_NS + _within_hour(*match.group(2, 3, 4))) % DAY_NS, DAY_NS
    if match := _MINUTES.fullmatch(text):  # Excel's choice for a time with a fraction
        return _within_hour(*match.groups()), HOUR_NS
    if _NUMBER.fullmatch(text):
        value = Decimal(text.replace(",", "."))
        if value < 4 * 10**9 and (seconds or value > 10**9):
            return int(value * SECOND_NS), 0
        if value < 1:  # how spreadsheets hold a time of day
            return round(value * DAY_NS / 1000) * 1000, DAY_NS
    return None


def _within_hour(minutes: str, seconds: str, fraction: str | None) -> int:
    return (int(minutes) * 60 + int(seconds)) * SECOND_NS + int((fraction or "").ljust(9, "0"))


def _number(text: str) -> Decimal | None:
    """Parses a number.

    These columns hold integers, so a mark before three digits groups thousands.
    """
    if match := _GROUPED.fullmatch(text):
        return Decimal(match[1].replace(match[2], ""))
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _rounded(what: str, text: str) -> AmbiguousValueError:
    return AmbiguousValueError(
        f"the {what} {text!r} has lost digits to a spreadsheet's rounding. "
        "Load the original log, or import that column as text"
    )
