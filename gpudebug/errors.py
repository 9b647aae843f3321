"""The toolkit's errors. Each message says what happened and what to do next."""

import builtins
from enum import Enum
from typing import NamedTuple


class GpudebugError(Exception):
    """Base class of every error that gpudebug raises."""


class UsageError(GpudebugError, ValueError):
    """An option or argument is wrong."""


class FormatError(GpudebugError, ValueError):
    """A file is damaged, ambiguous, past a limit, or in no format that gpudebug reads."""


class NotFoundError(GpudebugError, FileNotFoundError):
    """There is no such file or recording."""


class StorageError(GpudebugError, OSError):
    """A file could not be read or written."""


class UsageTypeError(UsageError, TypeError):
    """An argument is of the wrong type."""


class NonFiniteError(GpudebugError, FloatingPointError):
    """A call produced NaN or inf, and `--stop-on-nan` was given."""


class DeviceAssertError(GpudebugError, IndexError, RuntimeError):
    """`%%check_gpu` refused a PyTorch operator whose kernel would have hit a device-side assert.

    On the CPU, PyTorch raises one of these two base classes for the same arguments.
    """


class ErrorKind(Enum):
    """What a logger's `fail` can raise. The values are MindSpore's names."""

    NONE = "NoExceptionType"
    UNKNOWN_ERROR = "UnknownError"
    ARGUMENT_ERROR = "ArgumentError"
    NOT_SUPPORT_ERROR = "NotSupportError"
    NOT_EXISTS_ERROR = "NotExistsError"
    ALREADY_EXISTS_ERROR = "AlreadyExistsError"
    UNAVAILABLE_ERROR = "UnavailableError"
    DEVICE_PROCESS_ERROR = "DeviceProcessError"
    ABORTED_ERROR = "AbortedError"
    TIME_OUT_ERROR = "TimeOutError"
    RESOURCE_UNAVAILABLE = "ResourceUnavailable"
    NO_PERMISSION_ERROR = "NoPermissionError"

    INDEX_ERROR = "IndexError"
    VALUE_ERROR = "ValueError"
    TYPE_ERROR = "TypeError"
    KEY_ERROR = "KeyError"
    ATTRIBUTE_ERROR = "AttributeError"
    NAME_ERROR = "NameError"
    ASSERTION_ERROR = "AssertionError"
    BASE_EXCEPTION = "BaseException"
    KEYBOARD_INTERRUPT = "KeyboardInterrupt"
    STOP_ITERATION = "StopIteration"
    OVERFLOW_ERROR = "OverflowError"
    ZERO_DIVISION_ERROR = "ZeroDivisionError"
    ENVIRONMENT_ERROR = "EnvironmentError"
    IO_ERROR = "IOError"
    OS_ERROR = "OSError"
    MEMORY_ERROR = "MemoryError"
    UNBOUND_LOCAL_ERROR = "UnboundLocalError"
    NOT_IMPLEMENTED_ERROR = "NotImplementedError"
    INDENTATION_ERROR = "IndentationError"
    RUNTIME_WARNING = "RuntimeWarning"

    @property
    def exception_type(self) -> type[BaseException]:
        """Python's exception of the same name, or else RuntimeError."""
        found: type[BaseException] = getattr(builtins, self.value, RuntimeError)
        return found

    @classmethod
    def _missing_(cls, value: object) -> "ErrorKind":
        if value is RuntimeError:
            return cls.NONE
        for kind in cls:
            if value is getattr(builtins, kind.value, kind):
                return kind
        raise UsageError(
            f"{value!r} is not a kind of error. Give a member of gpudebug.ErrorKind or its value: "
            f"{', '.join(kind.value for kind in cls)}."
        )


class Location(NamedTuple):
    """The place in the code at which an error was raised."""

    filename: str
    lineno: int
    function: str

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno} {self.function}"
