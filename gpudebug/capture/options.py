"""What a recording captures: the keywords of `record()`, and the flags of magics and `run`."""

import argparse
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from typing import IO, Any

from gpudebug.errors import UsageError
from gpudebug.units import parse_bytes

LogTarget = str | os.PathLike[str] | IO[str]

# Each of these turns on the recording of tensors, and so of calls. While training is watched,
# the others apply to the rerun of its bad step instead. With the checks, `ignore` applies to them.
TENSOR_OPTIONS = ("tensors", "stop_on_nan", "ignore", "keep", "keep_line", "keep_every", "keep_all")
CALL_OPTIONS = ("api", "check", "against_numpy", *TENSOR_OPTIONS)
LEAST_DISK_BYTES = 1 << 20


def _option(default: Any, help: str, **flag: Any) -> Any:
    if default is False:
        flag["action"] = "store_true"
    return field(default=default, metadata={"help": help, **flag})


@dataclass
class Options:
    """The options of one recording, checked. Each field with a help text is also a flag."""

    allocations: bool = True  # off under %%vitals, and no flag

    # True stands for the path in GPUDEBUG_LOG_FILE.
    log_file: LogTarget | Sequence[LogTarget] | bool | None = _option(
        None,
        "write an RMM log as the code runs, a file per device (default PATH: $GPUDEBUG_LOG_FILE)",
        nargs="?",
        const=True,
        metavar="PATH",
    )
    auto_flush: bool = _option(False, "flush the RMM log after each event")
    dask: Any = _option(None, "also record the workers of this Dask client", metavar="CLIENT")

    max_disk_bytes: Any = _option(
        "4GiB", "fold the recording as it runs, to keep it within SIZE on disk", metavar="SIZE"
    )

    into: Sequence[str] = _option(
        (),
        "treat this installed package as your own code (repeatable)",
        action="append",
        metavar="PACKAGE",
    )

    api: bool = _option(False, "record calls, for replay")
    max_calls: int = _option(2_000_000, "stop logging calls after N", type=int, metavar="N")
    max_saved_bytes: Any = _option(
        "2GiB", "stop logging calls once their saved inputs reach SIZE", metavar="SIZE"
    )

    training: bool = _option(False, "watch PyTorch training, and name the step that broke")

    check: bool = _option(False, "find bad indices, overruns and reads of uninitialised memory")
    against_numpy: bool = _option(
        False, "check, and name the first CuPy call whose result differs from NumPy's"
    )
    only_checks: bool = field(default=False, init=False)  # calls are traced just for their sake

    tensors: bool = _option(False, "record calls and statistics of their tensors")
    stop_on_nan: bool = _option(False, "raise at the call that produces the first NaN or inf")
    ignore: Sequence[str | int] = _option(
        (),
        "expect wrong numbers on this line, or in this call, module or variable (repeatable)",
        action="append",
        metavar="WHAT",
    )
    keep: Sequence[str] = _option(
        (), "keep the tensors of calls with this name (repeatable)", action="append", metavar="NAME"
    )
    keep_line: Sequence[int] = _option(
        (), "keep the tensors of this line (repeatable)", action="append", type=int, metavar="N"
    )
    keep_every: int = _option(0, "keep the tensors of every N-th call", type=int, metavar="N")
    keep_all: bool = _option(False, "keep the tensors of every call")
    tensor_budget: Any = _option("1GiB", "keep at most SIZE of tensors on disk", metavar="SIZE")

    def __post_init__(self) -> None:
        for name in ("max_disk_bytes", "max_saved_bytes", "tensor_budget"):
            try:
                setattr(self, name, parse_bytes(getattr(self, name)))
            except (OverflowError, TypeError, ValueError) as error:
                raise UsageError(f"{_spellings(name)}: {error}.") from None
        for name in ("max_calls", "max_saved_bytes", "keep_every", "tensor_budget"):
            if not isinstance(value := getattr(self, name), int) or value < 0:
                raise UsageError(f"{_spellings(name)} must be 0 or more, not {value!r}.")
        if self.max_disk_bytes < LEAST_DISK_BYTES:
            raise UsageError(
                f"{_spellings('max_disk_bytes')} must be 1MiB or more, not {self.max_disk_bytes}."
            )
        self.keep = [self.keep] if isinstance(self.keep, str) else self.keep
        self.keep_line = [self.keep_line] if isinstance(self.keep_line, int) else self.keep_line
        self.into = [self.into] if isinstance(self.into, str) else self.into
        self.ignore = [self.ignore] if isinstance(self.ignore, str | int) else self.ignore
        self.check = self.check or self.against_numpy
        if not self.training:
            asking = (name for name in TENSOR_OPTIONS if not (self.check and name == "ignore"))
            self.tensors = any(getattr(self, name) for name in asking)
        self.only_checks = self.check and not (self.api or self.tensors)
        self.api = self.api or self.tensors or self.check
        if self.log_file is True:
            self.log_file = os.environ.get("GPUDEBUG_LOG_FILE")
            if not self.log_file:
                raise UsageError(
                    f"{_spellings('log_file')} has no path, and GPUDEBUG_LOG_FILE is not set. "
                    "Give a path or set the variable."
                )


NAMES = [option.name for option in fields(Options) if option.metadata]


def add_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """Flags that are not given stay out of the parsed namespace."""
    for option in fields(Options):
        if not (flag := dict(option.metadata)) or (only is not None and option.name not in only):
            continue
        if option.default:
            flag["help"] += f" (default {option.default})"
        parser.add_argument(_flag(option.name), default=argparse.SUPPRESS, **flag)


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in NAMES}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _spellings(name: str) -> str:
    return f"{_flag(name)} ({name}=)"
