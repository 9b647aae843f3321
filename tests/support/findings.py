"""Short ways to read `rec.findings`."""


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
