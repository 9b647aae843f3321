"""The user's source lines, as a replay quotes them."""

import textwrap

from gpudebug.replay.text import one_line
from gpudebug.store.calls import Site
from gpudebug.store.tables.context import SOURCES
from gpudebug.store.trace import Trace
from gpudebug.units import format_line

MAX_QUOTED_LINES = 6


class Sources:
    """Looks up the user's source lines in a recording."""

    def __init__(self, trace: Trace) -> None:
        table = trace.table(SOURCES)
        self._texts = dict(zip(table["filename"], table["text"], strict=True))
        self._traced_file = trace.meta.get("filename")
        self._lines: dict[str, list[str]] = {}
        self._comments: dict[Site, list[str]] = {}

    def place(self, site: Site) -> str:
        """`line 3`, or `In[2] line 5, in forward`."""
        if site.filename == self._traced_file:
            place = f"line {site.lineno}"
        else:
            place = format_line(site.filename, site.lineno)
        return one_line(place if site.function == "<module>" else f"{place}, in {site.function}")

    def comments(self, site: Site) -> list[str]:
        """Where the statement is and what it says."""
        if site not in self._comments:
            if site.filename not in self._lines:
                self._lines[site.filename] = self._texts.get(site.filename, "").split("\n")
            first = max(site.first_line or site.lineno, 1)
            lines = self._lines[site.filename][first - 1 : max(site.last_line, first)]
            lines = textwrap.dedent("\n".join(lines)).split("\n")
            if len(lines) > MAX_QUOTED_LINES:
                lines[MAX_QUOTED_LINES - 1 :] = ["..."]
            place = self.place(Site(site.filename, first, function=site.function))
            quoted = [f"{place}: {lines[0]}" if lines[0] else place, *lines[1:]]
            self._comments[site] = [f"# {one_line(line)}".rstrip() for line in quoted]
        return self._comments[site]
