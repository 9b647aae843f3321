"""Names the files in a recording and keeps their source, so that it reads the same anywhere."""

import linecache
import re
import traceback
from pathlib import Path
from typing import Any

from gpudebug.capture._recorder import Recorder
from gpudebug.cells import cell_name, cell_names
from gpudebug.store import folder
from gpudebug.store.filenames import is_user_code, is_user_file
from gpudebug.store.journal import Journal
from gpudebug.store.tables.context import MAX_SOURCE_CHARACTERS, SOURCES

MAX_MESSAGE_CHARACTERS = 2_000


class Sources:
    """Gives each file the name that reports use, such as `In[3]`, and stores the user's source."""

    def __init__(self, journal: Journal, path: Path, recorder: Recorder) -> None:
        self._journal = journal
        self._recorder = recorder
        self._codes_seen = 0
        self._names: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        # A killed process gets no chance to name the earlier cells that it had just called.
        cells = {name: (label, _text(name)) for name, label in cell_names().items()}
        folder.write_cells(path, cells, lambda nbytes: recorder.spend(nbytes, False))

    def display_name(self, filename: str) -> str:
        """The name to store for a code object's file. The user's source is saved with it."""
        if filename not in self._names:
            name = cell_name(filename) or filename
            # A cell that another runs, as %%capture does, gets no number of its own.
            self.add(filename, f"{name} (nested)" if name in self._names.values() else name)
        return self._names[filename]

    def add(self, filename: str, name: str, text: str | None = None) -> None:
        name = name.encode(errors="backslashreplace").decode()
        is_new = name not in self._names.values()
        self._names[filename] = name
        if text and not linecache.getlines(filename):  # as under %%time
            self._texts[filename] = text
        user = is_user_file(filename)
        self._journal.append(folder.FILES, {"path": filename, "filename": name, "user": user})
        if user and is_new and (text := text or _text(filename)):
            self._journal.append(SOURCES, {"filename": name, "text": text})

    def text(self, filename: str) -> str:
        """The source that a code object's positions refer to, or ""."""
        if filename not in self._texts:
            self._texts[filename] = _text(filename)
        return self._texts[filename]

    def catch_up(self) -> None:
        """Names the files that have appeared in stacks."""
        first = self._codes_seen
        codes = self._recorder.codes_since(first)
        for code in codes:
            self.display_name(code.co_filename)
        self._codes_seen = first + len(codes)

    def describe_error(self, error: BaseException) -> dict[str, Any]:
        """Its type, its message and the innermost line of the user's that it passed through."""
        frames = traceback.walk_tb(error.__traceback__)
        places = [(f.f_code.co_filename, n) for f, n in frames if is_user_code(f.f_code)]
        filename, lineno = places[-1] if places else ("", 0)
        try:
            message = str(error)[:MAX_MESSAGE_CHARACTERS]
        except Exception:
            message = ""
        return {
            "type": type(error).__name__,
            "message": message.encode(errors="backslashreplace").decode(),
            "filename": filename and self.display_name(filename),
            "lineno": lineno,
        }


def without_cell_magics(source: str) -> str:
    return re.sub(r"\A(\s*%%.*\n)+", lambda header: "\n" * header[0].count("\n"), source)


def _text(filename: str) -> str:
    text = "".join(linecache.getlines(filename))
    return text if len(text) <= MAX_SOURCE_CHARACTERS else ""
