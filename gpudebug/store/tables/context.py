"""The source text of a recording, and its notes on what was not recorded."""

from gpudebug.store.schema import Schema

SOURCES = Schema("sources", filename="str", text="str")

# `kind`: "unseen" (not traced), "dropped" (evidence lost or skipped), "fault" (a bug of ours),
# "folded" (only for readers that do not know the folded tables) or "info".
# `text` is a full sentence, which the report prints as it is.
NOTES = Schema("notes", kind="str", text="str")
