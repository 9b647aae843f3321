"""Logging by submodule, on the standard `logging` module and apart from its root logger."""

import logging
import re

from gpudebug.errors import UsageError
from gpudebug.log import levels
from gpudebug.log.layout import StderrHandler
from gpudebug.log.logger import SubmoduleLogger

PARENT = logging.getLogger("gpudebug")  # every submodule's records pass through its handlers
PARENT.propagate = False
PARENT.addHandler(StderrHandler())

_environment = levels.Environment()
_overrides: dict[str, int] = {}  # by submodule, in capitals
_loggers: dict[str, SubmoduleLogger] = {}


def get_logger(submodule: str) -> SubmoduleLogger:
    """A standard logger with its own level, whose records also go into any running recording.

    Parameters
    ----------
    submodule
        The name that its records carry, and that `set_log_level` takes, such as "KERNEL".
    """
    apply_environment()
    return _logger(submodule)


def set_log_level(level: int | str | None, submodule: str | None = None) -> None:
    """Sets one submodule's level, or that of all those with none of their own.

    Parameters
    ----------
    level
        DEBUG, INFO, WARNING, ERROR or EXCEPTION, their number from 0 to 4, or a constant of
        `logging`. None puts a submodule back on the common level, and that back on WARNING.
    submodule
        A name as given to `get_logger`. None sets the common level.
    """
    apply_environment()
    if submodule is not None:
        _check_name(submodule)
    _set_level(None if level is None else levels.parse(level), submodule)


def apply_environment() -> None:
    """Applies what has changed in GPUDEBUG_LOG and GPUDEBUG_SUBMODULE_LOG since the last call."""
    changes, complaints = _environment.changes()
    for submodule, level in changes.items():
        _set_level(level, submodule)
    for complaint in complaints:
        # This ignores the level, since the wrong setting might otherwise hide its own warning.
        _logger("LOG")._log(logging.WARNING, "%s", (complaint,))


def _logger(submodule: str) -> SubmoduleLogger:
    _check_name(submodule)
    if submodule not in _loggers:
        logger = PARENT.getChild(submodule)
        logger.__class__ = SubmoduleLogger  # setLoggerClass would affect other people's loggers
        assert isinstance(logger, SubmoduleLogger)
        if submodule.upper() in _overrides:
            logger.setLevel(_overrides[submodule.upper()])
        _loggers[submodule] = logger
    return _loggers[submodule]


def _set_level(level: int | None, submodule: str | None) -> None:
    if submodule is None:
        PARENT.setLevel(level or levels.DEFAULT)
        return
    _overrides[submodule.upper()] = level or logging.NOTSET
    for name, logger in list(_loggers.items()):
        if name.upper() == submodule.upper():
            logger.setLevel(level or logging.NOTSET)


def _check_name(submodule: object) -> None:
    if not (isinstance(submodule, str) and re.fullmatch(levels.SUBMODULE_PATTERN, submodule)):
        raise UsageError(
            f"{submodule!r} cannot name a submodule. "
            "Use letters, digits, underscores and dots, as in KERNEL or model.layers."
        )


if not PARENT.level:
    PARENT.setLevel(levels.DEFAULT)
