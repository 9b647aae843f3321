"""Seeded damage to files, and a tour of everything that a user can ask of a recording."""

import io
import json
import re
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

ODD_INTEGERS = [-1, -2, 0, 1, 99, 2**31 - 1, 2**40, 2**63 - 1, -(2**63)]
ODD_TEXTS = ["", "?", "[-1]", "[1e99]", "[99999999999, 99999999999]", "{}", "null", "$\\x$", "O"]
ODD_VALUES = [*ODD_INTEGERS, *ODD_TEXTS, None, True, 1.5, 10**30, [], [1], {}, {"a": []}]
ODD_WORDS = [b"", b"-1", b"0", b"9" * 19, b"9" * 5000, b"1e999", b"nan", b'"', b"null", b"[]"]


def damage_bytes(content, choices):
    """A cut, a few changed bytes, a stretch lost or repeated, or an odd word for a number."""
    if not content:
        return content
    # Headers are at the start, and are what gets parsed.
    at = choices.randrange(min(len(content), choices.choice([200, len(content)])))
    end = at + choices.choice([1, 2, 8, 50])
    how = choices.randrange(7)
    if how == 0:
        return content[:at]
    if how == 1:
        return content[:at] + content[end:]
    if how == 2:
        return content[:end] + content[at:]
    if how == 3 and (numbers := list(re.finditer(rb"\d+", content))):
        number = choices.choice(numbers)
        return content[: number.start()] + choices.choice(ODD_WORDS) + content[number.end() :]
    if how == 4:
        return content[:at] + choices.choice([b"\0", b"\xff"]) * (end - at) + content[end:]
    return content[:at] + bytes([content[at] ^ 1 << choices.randrange(8)]) + content[at + 1 :]


def damage_data(data, choices):
    """Nested lists and dictionaries, with one item somewhere lost or replaced."""
    if not (isinstance(data, list | dict) and data) or choices.random() < 0.1:
        return choices.choice(ODD_VALUES)
    data = data.copy()
    key = choices.choice(list(data) if isinstance(data, dict) else range(len(data)))
    if choices.random() < 0.15:
        del data[key]
    else:
        data[key] = damage_data(data[key], choices)
    return data


def damage_table(table, choices):
    """Rows or a column lost, a column of another type, or an odd value in one cell or in all."""
    name = choices.choice(table.column_names)
    rest, values, kind = table.drop_columns(name), table[name].to_pylist(), table[name].type
    how = choices.randrange(8)
    if how == 0 or not values:
        return table.slice(0, len(table) // choices.choice([2, 1000]))
    if how == 1:
        return rest
    if how == 2:
        return rest.append_column(name, [choices.choices(["x", 1.5, [1], -7]) * len(table)])
    if pa.types.is_integer(kind):
        odd, kind = choices.choice(ODD_INTEGERS), pa.int64()
        values = [value and value % 2**63 for value in values]
    elif pa.types.is_floating(kind):
        odd = choices.choice([-1.0, 1e308, float("inf"), float("nan")])
    else:
        odd = choices.choice(ODD_TEXTS if pa.types.is_string(kind) else [True, False])
    for row in range(len(values)) if how == 3 else [choices.randrange(len(values))]:
        values[row] = None if how == 4 else odd
    return rest.append_column(name, pa.array(values, kind))


def damage_member(content, choices):
    """A zip file whose checksums are right, though one member's content is wrong."""
    with zipfile.ZipFile(io.BytesIO(content)) as old:
        members = {name: old.read(name) for name in old.namelist()}
    name = choices.choice([*members, *list(members)[:2] * 2])
    if name.endswith(".json"):
        members[name] = json.dumps(damage_data(json.loads(members[name]), choices))
    elif name.endswith(".parquet") and choices.random() < 0.9:
        table = damage_table(pq.read_table(pa.BufferReader(members[name])), choices)
        pq.write_table(table, written := io.BytesIO())
        members[name] = written.getvalue()
    else:
        members[name] = damage_bytes(members[name], choices)
    with zipfile.ZipFile(result := io.BytesIO(), "w") as new:
        for name, member in members.items():
            new.writestr(name, member)
    return result.getvalue()


def uses(rec, folder):
    """By name. Each writes only below `folder`."""
    tables = ["events", "blocks", "segments", "vitals", "logs", "calls", "tensors", "overflows"]
    methods = ["report", "summary", "by_line", "churn", "first_nonfinite", "plot", "_repr_html_"]
    exports = ["a.csv", "a.json", "a.html", "a.npz", "a.dump"]
    return {
        **{name: lambda name=name: getattr(rec, name) for name in tables},
        **{name: getattr(rec, name) for name in methods},
        **{name: lambda name=name: rec.export(folder / name) for name in exports},
        "stack": lambda: rec.stack(0),
        "tensor": lambda: [rec.tensor(label) for label in rec.tensors.query("kept").index],
        "replay": lambda: rec.export_replay(folder / "a.py"),
        "save": lambda: rec.save(folder / "a.gpudebug"),
    }
