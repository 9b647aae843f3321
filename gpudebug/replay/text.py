"""Turns a recording's text into comments, names and strings, so that it can never run as code."""

import functools
import keyword
import re
import unicodedata

from gpudebug.errors import FormatError

# IPython strips these from the lines of a cell, even inside a string.
_PROMPT = re.compile(r"^\s*(>>>|\.\.\.|In \[|\[(ins|nav)\])", re.MULTILINE)


def one_line(text: str, limit: int = 200) -> str:
    """Printable text that fits in a comment."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


@functools.lru_cache(maxsize=4096)
def is_name(text: str) -> bool:
    return (
        text.isidentifier()
        and not keyword.iskeyword(text)
        and unicodedata.is_normalized("NFKC", text)
        and text != "__debug__"
    )


def dotted_name(text: str) -> str:
    if not all(map(is_name, text.split("."))):
        raise FormatError(f"The recording is damaged: {text[:80]!r} is not a Python name.")
    return text


def tuple_items(items: list[str]) -> str:
    """The code between a tuple's parentheses. A single item needs a comma after it."""
    return f"{items[0]}," if len(items) == 1 else ", ".join(items)


def string_literal(text: str) -> str:
    """Text of several lines, such as a kernel's source, keeps its lines."""
    if text.count("\n") > 1 and not _PROMPT.search(text):
        lines = (line.replace("\t", "") for line in text.split("\n"))
        if all(line.isprintable() for line in lines):
            escaped = re.sub(r'"(?="|\Z)', r'\\"', text.replace("\\", "\\\\"))
            return f'"""{escaped}"""'
    literal = repr(text)
    return literal if "'" in text or '"' in text else f'"{literal[1:-1]}"'
