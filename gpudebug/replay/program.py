"""Generated code, before it is laid out as a script or a notebook."""

from collections import Counter
from dataclasses import dataclass, field

from gpudebug.replay.data_file import DataFile
from gpudebug.store.calls import Call


@dataclass(slots=True)
class Line:
    """A statement or a comment. Only a string literal makes it span several lines of text."""

    code: str
    depth: int = 0
    call: Call | None = None  # the call that it makes, stands for or waits for
    remark: str = ""  # a comment at its end
    # On the line after which a call is complete: each object that it made, or whose contents
    # after it were saved, with the variable that holds it.
    results: tuple[tuple[int, str], ...] | None = None
    operands: tuple[tuple[int, str], ...] = ()  # likewise, those that it may write to unrecorded

    @property
    def text(self) -> str:
        text = "    " * self.depth + self.code if self.depth else self.code
        return f"{text}  # {self.remark}" if self.remark else text


@dataclass(eq=False)
class Program:
    """The lines of a replay, in groups, with what is needed to verify it."""

    set_up: str
    groups: list[list[Line]]  # one for each source statement, or outermost `with` block, that ran
    ending: list[Line]  # checks the results
    data: DataFile
    snapshots: Counter[str] = field(default_factory=Counter)  # reason -> how many values
    # The calls that snapshots stand for, each with its line.
    left_out: list[str] = field(default_factory=list)
    checked: list[int] = field(default_factory=list)  # objects, as the ending compares them
    # Final values that it cannot vouch for, each with the reason.
    unchecked: dict[str, str] = field(default_factory=dict)
    unwritten: list[str] = field(default_factory=list)  # finals that hold only what `empty` gave
    variables: dict[int, str] = field(default_factory=dict)  # of the objects alive at the end
