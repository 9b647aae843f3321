"""The five levels, and how the environment sets them.

In the variables, letter case and spaces do not matter, and a repeated name takes its last level. A
bad entry gets one warning, and the others apply. A change takes effect at the next `get_logger`,
`set_log_level` or recording.
"""

import logging
import os
import re

from gpudebug.errors import UsageError

EXCEPTION = logging.CRITICAL
DEFAULT = logging.WARNING
LEVELS = {
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARNING": logging.WARNING,
    "ERROR": logging.ERROR,
    "EXCEPTION": EXCEPTION,
}
SUBMODULE_PATTERN = r"[^\W\d][\w.]*"

_SPELLINGS = {"WARN": logging.WARNING, "CRITICAL": EXCEPTION} | {
    spelling: level
    for rank, (name, level) in enumerate(LEVELS.items())
    for spelling in (name, str(rank), str(level))
}
_CHOICES = "Use DEBUG, INFO, WARNING, ERROR or EXCEPTION, or their numbers 0 to 4."
_ENTRY = re.compile(rf"({SUBMODULE_PATTERN})\s*[:=](.*)")


def parse(level: int | str) -> int:
    """The number that `logging` uses for this level."""
    try:
        return _SPELLINGS[str(level).strip().upper()]
    except KeyError:
        raise UsageError(f"{level!r} is not a log level. {_CHOICES}") from None


def name_of(level: int) -> str:
    """The level's name. A number between two of our levels gets the name of the lower one."""
    return next((name for name in reversed(LEVELS) if LEVELS[name] <= level), "DEBUG")


class Environment:
    """Tracks the levels that GPUDEBUG_LOG and GPUDEBUG_SUBMODULE_LOG set.

    Levels are keyed by submodule, and the key None is the common level.
    """

    def __init__(self) -> None:
        self._texts = ("", "")
        self._levels: dict[str | None, int] = {}
        self._complaints: list[str] = []

    def changes(self) -> tuple[dict[str | None, int | None], list[str]]:
        """The levels that differ from last time (None: no longer set), and new complaints."""
        texts = (os.environ.get("GPUDEBUG_LOG", ""), os.environ.get("GPUDEBUG_SUBMODULE_LOG", ""))
        if texts == self._texts:
            return {}, []
        levels, complaints = _read(*texts)
        changed = {
            name: levels.get(name)
            for name in levels | self._levels
            if levels.get(name) != self._levels.get(name)
        }
        new = [text for text in dict.fromkeys(complaints) if text not in self._complaints]
        self._texts, self._levels, self._complaints = texts, levels, complaints
        return changed, new


def _read(common: str, by_submodule: str) -> tuple[dict[str | None, int], list[str]]:
    levels: dict[str | None, int] = {}
    complaints = []
    if common := _unquoted(common):
        try:
            levels[None] = parse(common)
        except UsageError as error:
            complaints.append(f"GPUDEBUG_LOG is ignored: {error}")
    entries = _unquoted(by_submodule).removeprefix("{").removesuffix("}").split(",")
    for entry in filter(None, map(str.strip, entries)):
        try:
            if not (match := _ENTRY.fullmatch(entry)):
                raise UsageError("it is not NAME:LEVEL. Write it like {DUMP:0,REPLAY:WARNING}.")
            levels[match[1].upper()] = parse(match[2].strip())
        except UsageError as error:
            complaints.append(f"The entry {entry!r} of GPUDEBUG_SUBMODULE_LOG is ignored: {error}")
    return levels, complaints


def _unquoted(text: str) -> str:
    """`%env` keeps the quotes that a shell would take off."""
    return re.sub("[\"']", "", text).strip()
