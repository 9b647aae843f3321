"""A recording in which the checks have found something."""

from gpudebug.store.tables.checks import CHECK_FINDINGS
from tests.support.traces import make_trace

EVENTS = [("+", 1, 4096, 1), ("+", 2, 65536, 2), ("-", 2, 0, 2), ("+", 3, 512, 1), ("-", 3, 0, 1)]


def checked_trace(headline="Index 7 is out of range.", **meta):
    """An error at 2 ms, a note after the end, and one that was ignored."""
    shared = {"kind": "index", "filename": "In[1]", "lineno": 2, "times": 1, "ignored": False}
    rows = [
        {"severity": "error", "headline": headline, "time_ns": 2_000_000, "call_id": 5},
        {"severity": "note", "headline": "Repeated.", "time_ns": 10**10},
        {"severity": "error", "headline": "Meant.", "time_ns": 1_000_000, "ignored": True},
    ]
    table = CHECK_FINDINGS.build([shared | row | {"finding_id": n} for n, row in enumerate(rows)])
    return make_trace(EVENTS, source="a()\nb = a[i]", tables={CHECK_FINDINGS.name: table}, **meta)
