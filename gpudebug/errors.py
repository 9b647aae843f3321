"""The toolkit's errors. Each message says what happened and what to do next."""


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
