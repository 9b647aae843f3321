"""Words a next step for whoever reads it, so that it runs as written.

A step that names a command, the package or the recording is a `NextStep`, and gets those names
from a `Reader`. It begins with the command, or else has the code in backticks.
"""

import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from gpudebug.analysis.findings import Finding


@dataclass(frozen=True)
class Reader:
    """Where a report is read, and what is defined there. `views/reader.py` finds that out."""

    command: str = ""  # how to start gpudebug, if the reader is at a shell's prompt
    has_magics: bool = False
    package: str = "gpudebug"  # its name in the reader's code; "" if it is not imported
    variable: str = ""  # that holds the recording
    path: str = ""  # of the file that holds the recording
    is_last: bool = False  # `last()` gives the recording
    ran_here: bool = True  # the reader's process ran the recorded code
    free_name: Callable[[str], str] = str  # a replay's name -> one like it that an export accepts

    def call(self, function: str) -> str:
        """Code for `gpudebug.<function>`."""
        if self.package:
            return f"{self.package}.{function}"
        return f"import gpudebug; gpudebug.{function}"

    def release(self) -> str:
        return "%gpu_release" if self.has_magics else self.call("release()")

    def on_recording(self, member: str) -> str:
        """The command that shows `rec.<member>`."""
        opener = "last()" if self.is_last else self.path and f"load({self.path!r})"
        if self.command:
            code = f"import gpudebug; print(gpudebug.{opener}.{member})"
            return shlex.join([sys.executable, "-c", code])
        if self.variable:
            return f"{self.variable}.{member}"
        return self.call(f"{opener}.{member}") if opener else f"this recording's {member}"

    def export_replay(self, filename: str, reduce: str = "") -> str:
        filename = self.free_name(filename)
        flags = f"{filename} --reduce {reduce}" if reduce else filename
        if self.command:
            recording = f"{shlex.quote(self.path)} " if self.path else ""
            return f"{self.command} replay {recording}{flags}"
        if self.has_magics and self.is_last and not self.variable:
            return f"%export_replay {flags}"
        keyword = f", reduce={reduce!r}" if reduce else ""
        return self.on_recording(f"export_replay({filename!r}{keyword})")


class NextStep(str):
    """As a string, it is worded for a reader who has imported gpudebug and nothing else."""

    word: Callable[[Reader], str]

    def __new__(cls, word: Callable[[Reader], str]) -> Self:
        step = super().__new__(cls, word(Reader()))
        step.word = word
        return step


def on_recording(member: str, purpose: str) -> NextStep:
    return NextStep(lambda reader: f"{reader.on_recording(member)} ({purpose})")


def export_replay(filename: str, purpose: str, reduce: str = "") -> NextStep:
    return NextStep(lambda reader: f"{reader.export_replay(filename, reduce)} ({purpose})")


def trace_tensors_again(meta: dict[str, object]) -> str:
    """Running the code again with its tensors measured, in the way that it was recorded."""
    if "execution_count" in meta:
        return "run the cell again under `%%trace_tensors`"
    if "cell_key" in meta:
        return "run it again with `record(tensors=True)`, from a function of yours"
    return "run it again with `gpudebug run --tensors`"


def trace_into(meta: dict[str, object], package: str) -> str:
    """Running the code again with a package treated as the user's own."""
    flag = f"--into {package}"
    if "execution_count" in meta:
        again = f"run the cell again under `%%trace_tensors {flag}`"
    elif "cell_key" in meta:
        again = f"run it again with `record(tensors=True, into={package!r})` ({flag})"
    else:
        again = f"run it again with `gpudebug run --tensors {flag}`"
    return f"{again}, to see the line inside {package}"


def for_reader(finding: Finding, reader: Reader) -> Finding:
    if isinstance(finding.next_step, NextStep):
        return replace(finding, next_step=finding.next_step.word(reader))
    return finding
