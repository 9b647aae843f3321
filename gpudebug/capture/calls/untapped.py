"""Notices the user's code that runs without taps, as under `exec`, `runpy` and `%run`."""

import dis
from collections import Counter
from types import CodeType, FrameType

from gpudebug.capture.sources import Sources
from gpudebug.store.filenames import is_user_file

_OPERATIONS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "BINARY_OP")


def has_taps(code: CodeType) -> bool:
    return any(name[0] == "@" for name in code.co_names)


def gap(code: object, caller: FrameType | None, sources: Sources) -> str:
    """What the report should say of code that `caller` hands to `exec` or `eval`, if anything."""
    if not isinstance(code, CodeType) or has_taps(code):
        return ""
    if is_user_file(code.co_filename) and not code.co_filename.startswith("<"):
        what = f"Calls in {sources.display_name(code.co_filename)}"
        remedy = "Import it, or run it with `gpudebug run`."
    elif caller and is_user_file(caller.f_code.co_filename) and code.co_filename.startswith("<"):
        filename = sources.display_name(caller.f_code.co_filename)
        what = f"Calls in the text that {filename} line {caller.f_lineno} runs"
        remedy = "Move them into a function."
    else:
        return ""
    if not _computes(code):
        return ""
    return f"{what} were not traced, since `exec` or `eval` ran them. {remedy}"


def _computes(code: CodeType) -> bool:
    """Code that only imports, or defines classes, has no taps because it needs none."""
    counts = Counter(instruction.opname for instruction in dis.get_instructions(code))
    return sum(counts[name] for name in _OPERATIONS) > counts["LOAD_BUILD_CLASS"]
