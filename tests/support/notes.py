from gpudebug.store.tables.context import NOTES


def notes(rec, *kinds):
    """The texts of a recording's notes of these kinds."""
    table = rec._trace.table(NOTES)
    return table.loc[table["kind"].isin(kinds), "text"].tolist()
