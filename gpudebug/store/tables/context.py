"""Source text, and what a recording has to say about itself."""

from gpudebug.store.schema import Schema

MAX_SOURCE_CHARACTERS = 1_000_000

SOURCES = Schema("sources", filename="str", text="str")

# Of the libraries' files, only the lines that the stacks name.
LIBRARY_LINES = Schema("library_lines", filename="str", lineno="int64", source="str")

# `kind`: "unseen" (not traced), "dropped" (evidence lost or skipped), "fault" (a bug of ours),
# or "info". `text` is a full sentence, which the report prints as it is.
NOTES = Schema("notes", kind="str", text="str")
