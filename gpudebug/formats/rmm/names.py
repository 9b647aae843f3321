"""RMM's names for the files of one log: `log.csv` stands for `log.dev0.csv`, `log.dev1.csv`, ..."""

import glob
import re
from pathlib import Path

_TAGGED = re.compile(r"(?P<stem>.*)\.(?:dev(?P<index>\d+)|host)(?P<suffix>\.[^.]*)?", re.IGNORECASE)


def for_device(path: Path, device: str) -> Path:
    index = device.rpartition(":")[2]
    tag = f"dev{index}" if index.isdigit() else "host"
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")


def split(path: Path) -> tuple[str, str]:
    """The name that a file's set goes by, and its device ("" if the name does not say)."""
    name = re.sub(r"(?i)\.gz$", "", path.name)
    if not (match := _TAGGED.fullmatch(name)):
        return name, ""
    device = f"cuda:{int(match['index'])}" if match["index"] else "host"
    return match["stem"] + (match["suffix"] or ""), device


def members(path: Path) -> list[Path]:
    """The per-device files that this name stands for."""
    base = split(path)[0]
    beside = path.parent.glob(glob.escape(base.partition(".")[0]) + ".*")
    return [file for file in beside if split(file)[0] == base and split(file)[1]]


def candidates(path: Path) -> list[Path]:
    """The files meant by a file, a folder, a base name or a pattern, in order of name."""
    if path.is_file():
        return [path]
    if path.is_dir():
        found = list(path.iterdir())
    else:
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (the pattern may be absolute)
        found = [Path(match) for match in matches] or ([] if split(path)[1] else members(path))
    files = {file for file in found if file.is_file() and not file.name.startswith(".")}
    # `gzip --keep` leaves the same log twice.
    return sorted(f for f in files if f.suffix != ".gz" or f.with_suffix("") not in files)
