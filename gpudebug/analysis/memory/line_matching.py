"""Finds each source line of one run in another, though cells were renumbered or lines moved."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from gpudebug.analysis.memory.lines import lines, source_texts
from gpudebug.store.trace import Trace

Place = tuple[str, int]  # filename, lineno
T = TypeVar("T")

MIN_FILE_SCORE = 0.5
MIN_LINE_SCORE = 0.6
MAX_COMPARISONS = 250_000  # of the files or lines that are left once equal ones are paired
_CELL = re.compile(r"In\[\d+\]")
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class _File:
    """A source file or cell of one run, with the lines in it that allocated."""

    name: str
    text: list[str]  # stripped lines; empty where the source was not kept
    functions: dict[int, str]  # by number, the lines that allocated
    traced: bool  # the cell or script that was recorded

    def words(self) -> set[str]:
        if self.text:
            return set(_WORD.findall("\n".join(self.text)))
        return {*self.functions.values(), *map(str, self.functions)}


def match_lines(before: Trace, after: Trace) -> dict[Place, Place]:
    """From a line of `before` to its counterpart, for the lines that allocated."""
    matched: dict[Place, Place] = {}
    for old, new in _match_files(_files(before), _files(after)):
        numbers = _by_text(old, new) if old.text and new.text else _by_function(old, new)
        matched |= {(old.name, a): (new.name, b) for a, b in numbers.items() if a in old.functions}
    return matched


def _files(trace: Trace) -> dict[str, _File]:
    texts, files = trace.derived(source_texts), {}
    for name, rows in lines(trace).table.query("filename != ''").groupby("filename"):
        text = [line.strip() for line in texts.get(str(name), [])]
        functions = dict(zip(rows["lineno"].tolist(), rows["function"], strict=True))
        traced = name == trace.meta.get("filename")
        files[str(name)] = _File(str(name), text if any(text) else [], functions, traced)
    return files


def _match_files(before: dict[str, _File], after: dict[str, _File]) -> list[tuple[_File, _File]]:
    same = [name for name in before if name in after and not _CELL.fullmatch(name)]
    pairs = [(before.pop(name), after.pop(name)) for name in same]
    if len(before) * len(after) > MAX_COMPARISONS:
        return pairs
    new_words = {name: file.words() for name, file in after.items()}
    scored = []
    for old in before.values():
        words = old.words()
        for new in after.values():
            score = len(words & new_words[new.name]) / (len(words | new_words[new.name]) or 1)
            score += (old.traced and new.traced) + _name_likeness(old.name, new.name)
            if score >= MIN_FILE_SCORE:
                scored.append((score, old.name, new.name))
    return pairs + [(before[old], after[new]) for old, new in _best_pairs(scored).items()]


def _name_likeness(old: str, new: str) -> float:
    """Scores how much of the end of two paths agrees. Equal cell numbers count for little."""
    ends = zip(reversed(old.split("/")), reversed(new.split("/")), strict=False)
    shared = next((depth for depth, (a, b) in enumerate(ends) if a != b), old.count("/") + 1)
    same_name = shared and not _CELL.fullmatch(old)
    return 0.01 * shared + (MIN_FILE_SCORE if same_name else 0)


def _by_text(old: _File, new: _File) -> dict[int, int]:
    """Pairs the unchanged lines first, and then those that moved or were edited."""
    # Without autojunk the time is quadratic, which only short files can afford.
    matcher = difflib.SequenceMatcher(None, old.text, new.text, autojunk=len(new.text) > 2000)
    matched: dict[int, int] = {}
    in_place: set[tuple[int, int]] = set()
    for kind, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        numbers = zip(
            range(old_start + 1, old_stop + 1), range(new_start + 1, new_stop + 1), strict=False
        )
        if kind == "equal":
            matched.update(numbers)
        elif kind == "replace" and old_stop - old_start == new_stop - new_start:
            in_place.update(numbers)
    left_old = old.functions.keys() - matched.keys()
    left_new = new.functions.keys() - matched.values()
    if len(left_old) * len(left_new) > MAX_COMPARISONS // 100:
        return matched | dict(in_place)
    scored = []
    for a in left_old:
        for b in left_new:
            texts = ("".join(file.text[n - 1 : n])[:300] for file, n in ((old, a), (new, b)))
            score = _line_likeness(*texts) + (0.2 if (a, b) in in_place else 0)
            if score >= MIN_LINE_SCORE:
                scored.append((score, a, b))
    return matched | _best_pairs(scored)


def _line_likeness(old: str, new: str) -> float:
    same_target = "=" in old and old.partition("=")[0] == new.partition("=")[0]
    bonus = (0.4 if same_target else 0) + (1 if old == new else 0)
    return difflib.SequenceMatcher(None, old, new).ratio() + bonus


def _by_function(old: _File, new: _File) -> dict[int, int]:
    """With no source to go by, each function is taken to have moved as a whole."""
    numbers: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, file in enumerate((old, new)):
        for lineno, function in file.functions.items():
            numbers[function][side].append(lineno)
    matched: dict[int, int] = {}
    for before, after in numbers.values():
        shifts = Counter(b - a for a in before[:200] for b in after[:200])
        shift = max(shifts, key=lambda shift: (shifts[shift], -abs(shift)), default=0)
        matched |= {b - shift: b for b in after if b - shift in before}
    return matched


def _best_pairs(scored: Iterable[tuple[float, T, T]]) -> dict[T, T]:
    pairs: dict[T, T] = {}
    taken = set()
    for _, old, new in sorted(scored, reverse=True):
        if old not in pairs and new not in taken:
            pairs[old] = new
            taken.add(new)
    return pairs
