"""Notices the user's code that runs without taps, as under `exec`, `runpy` and `%run`."""

import dis
from collections import Counter
from types import CodeType, FrameType

from gpudebug.capture.sources import Sources
from gpudebug.store.filenames import is_user_file

_OPERATIONS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "BINARY_OP")


def has_taps(code: CodeType) -> bool:
    return any(name.startswith("@") for name in code.co_names)


def gap(code: object, caller: FrameType | None, sources: Sources) -> str:
    """What the report should say of code that `caller` hands to `exec` or `eval`, if anything."""
    # IPython runs a cell by statements, and one such as a decorated class has no use for a tap.
    if not (isinstance(code, CodeType) and caller) or caller.f_code.co_name == "run_code":
        return ""
    is_text = code.co_filename.startswith("<")  # which is the user's if their code runs it
    owner = caller.f_code.co_filename if is_text else code.co_filename
    if not is_user_file(owner) or has_taps(code) or not _computes(code):
        return ""
    name = sources.display_name(owner)
    if is_text:
        what = f"Calls in the text that {name} line {caller.f_lineno} runs"
        remedy = "Move them into a function."
    else:
        what, remedy = f"Calls in {name}", "Import it, or run it with `gpudebug run`."
    return f"{what} were not traced, since `exec` or `eval` ran them. {remedy}"


def _computes(code: CodeType) -> bool:
    """Code that only imports, or defines classes, has no taps because it needs none."""
    counts = Counter(instruction.opname for instruction in dis.get_instructions(code))
    return sum(counts[name] for name in _OPERATIONS) > counts["LOAD_BUILD_CLASS"]
