"""What the names of dump files and their folders say."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

# <type>.<name>.<task>.<stream>.<µs>, split from the right because a name may hold dots.
_OPERATOR = r"(?P<op>[^.]+)\.(?P<name>.+)\.(?P<task>\d{1,19})"
_STREAM = r"\.(?P<stream>\d{1,19})"
_OPERATOR_NAMES = [
    re.compile(rf"{_OPERATOR}{_STREAM}\.(?P<stamp>\d{{13,16}})\.4(\.\d+){{3}}"),  # an FFTS+ task
    re.compile(rf"{_OPERATOR}{_STREAM}\.(?P<stamp>\d{{1,16}})"),
    re.compile(rf"{_OPERATOR}(?P<stream>)\.(?P<stamp>\d{{1,16}})"),
]
_TENSOR_NAME = re.compile(
    r"(?P<operator>.+)\.(?P<io>input|output)\.(?P<slot>\d{1,9})"
    r"(\.(?P<layout>\w+))?(\.(?P<dtype>\w+))?"
)
_EXPORTED_NAME = re.compile(r"\d+\.(?P<op>.+)")
_RANK = re.compile(r"rank_?(\d{1,9})", re.IGNORECASE)
_STEP = re.compile(r"(?:step|iter|iteration)[_-]?(\d{1,9})", re.IGNORECASE)
_NUMBER = re.compile(r"\d{1,9}")
_CANN_DEVICE = re.compile(r"/\d{14}/(\d{1,4})/[^/]+/\d+/\d+$")  # time, device, model, id, step


@dataclass(frozen=True)
class Operator:
    """What a dump's file name says about the operator that wrote it."""

    op: str
    name: str = ""
    task: int = 0
    stream: int = 0
    stamp_us: int = 0


@dataclass(frozen=True)
class TensorName:
    operator: Operator
    io: str
    slot: int
    layout: str
    dtype: str


def parse_operator(file_name: str) -> Operator | None:
    for pattern in _OPERATOR_NAMES:
        if match := pattern.fullmatch(file_name):
            numbers = (int(match[part] or 0) for part in ("task", "stream", "stamp"))
            return Operator(match["op"], match["name"], *numbers)
    return None


def is_raw_dump_name(file_name: str) -> bool:
    """Whether this is the name of a raw dump.

    It is stricter than `parse_operator`, because the names of rotated logs also end in numbers.
    """
    operator = parse_operator(file_name)
    return file_name.endswith(".dump") or (operator is not None and operator.stamp_us >= 10**12)


def parse_tensor(stem: str) -> TensorName | None:
    """Parses a tensor's file name, as MindSpore, msaccucmp or our own export writes it."""
    match = _TENSOR_NAME.fullmatch(stem)
    if not match:
        return None
    exported = _EXPORTED_NAME.fullmatch(match["operator"])
    operator = Operator(exported["op"]) if exported else parse_operator(match["operator"])
    return TensorName(
        operator or Operator(match["operator"]),
        match["io"],
        int(match["slot"]),
        match["layout"] or "",
        match["dtype"] or "",
    )


@lru_cache(maxsize=1024)
def rank_and_step(folder: Path) -> tuple[int, int]:
    """Reads the rank and the step from a folder's path.

    It knows `rank_<r>/<net>/<graph>/<step>`, CANN's tree, and folders such as `step3/rank0`.
    """
    parts = folder.parts[::-1]
    ranks = [match[1] for match in map(_RANK.fullmatch, parts) if match]
    ranks += _CANN_DEVICE.findall(folder.as_posix())
    steps = [folder.name] if _NUMBER.fullmatch(folder.name) else []
    steps += [match[1] for match in map(_STEP.fullmatch, parts) if match]
    return int([*ranks, "0"][0]), int([*steps, "0"][0])


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `x2` before `x10`."""
    return [(len(part) * (index % 2), part) for index, part in enumerate(re.split(r"(\d+)", name))]
