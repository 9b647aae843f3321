"""Short ways to read `rec.findings` and a report."""

import re


def only(rec, kind, saying=""):
    """The one finding of this kind whose message holds `saying`."""
    table = rec.findings
    rows = table[(table["kind"] == kind) & table["message"].str.contains(saying, regex=False)]
    assert len(rows) == 1, table[["kind", "message"]].values.tolist()
    return rows.iloc[0]


def kinds(rec):
    return set(rec.findings["kind"])


def alarms(rec):
    """(severity, kind) of each error and warning."""
    rows = rec.findings.query("severity != 'note'")
    return list(zip(rows["severity"], rows["kind"], strict=True))


def step_in(text):
    return re.search(r"^Next: (.*)", text, re.MULTILINE)[1]


def command_in(text):
    """The first next step, without the remark in brackets that follows it."""
    return re.sub(r" \([^()]*\)$", "", step_in(text))
