"""`help()` and completion are enough to use the API, and what they say is true."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import gpudebug
from gpudebug import Recording
from gpudebug.capture.options import NAMES, Options
from gpudebug.errors import UsageError
from gpudebug.replay.export import export_replay
from gpudebug.store.tables.memory import SPACE
from gpudebug.views.plot import plot


@pytest.fixture(scope="module")
def rec():
    return gpudebug.load(Path(__file__).parent / "fixtures/recordings/version_1.gpudebug")


def public():
    found = {name: getattr(gpudebug, name) for name in gpudebug.__all__ if name[0] != "_"}
    for owner in (Recording, gpudebug.DumpAssembler, gpudebug.DumpDataBuilder):
        found |= {f"{owner.__name__}.{n}": v for n, v in vars(owner).items() if n[0] != "_"}
    return found


def documented(thing, section):
    """The names that a section of a NumPy-style docstring explains."""
    body = inspect.getdoc(thing).partition(f"{section}\n{'-' * len(section)}\n")[2]
    entries = re.findall(r"^(\w.*)\n    ", body.partition("\n\n")[0], re.MULTILINE)
    return sorted(name for entry in entries for name in entry.split(", "))


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


@pytest.mark.parametrize("name", public())
def test_every_parameter_is_named_and_explained(name):
    thing = public()[name]
    assert thing.__doc__
    # Users do not call these: IPython does, or they get instances from us.
    if not (isinstance(thing, property) or re.search("ipython|Error|^Recording$", name)):
        parameters = set(inspect.signature(thing).parameters) - {"self"}
        assert documented(thing, "Parameters") == sorted(parameters)


def test_the_documented_columns_are_the_real_ones(rec):
    tables = {}
    for name, member in vars(Recording).items():
        function = getattr(member, "fget", member)
        if name[0] != "_" and name != "selection" and returns_a_table(function):
            tables[name] = member, function(rec, 0) if name == "stack" else function(rec)
    tables["holders"] = gpudebug.holders, gpudebug.holders()
    assert {"findings", "summary", "tensors"} <= set(tables)
    for name, (member, table) in tables.items():
        assert documented(member, "Columns") == sorted(table.columns), name
    assert list(rec.selection) == list(rec.blocks)
    diff = gpudebug.diff(rec, rec)
    for name in ("lines", "tensors"):
        assert documented(type(diff), f"Columns of {name}") == sorted(getattr(diff, name).columns)


def returns_a_table(function):
    return "DataFrame" in str(inspect.signature(function).return_annotation)


def test_record_has_every_option_with_its_default():
    options = {option.name: option.default for option in fields(Options) if option.name in NAMES}
    assert defaults(gpudebug.record) == {"save": None, **options}


def test_methods_have_the_keywords_of_what_they_call():
    assert defaults(Recording.export_replay) == defaults(export_replay)
    assert defaults(Recording.plot) == defaults(plot) | dict.fromkeys(SPACE)


def test_a_mistyped_keyword_is_named_with_the_right_ones(rec):
    for function, typed, meant in [
        (gpudebug.record, "tensor", "tensors"),
        (rec.plot, "devise", "device"),
        (rec.export_replay, "verifie", "verify"),
        (rec.assert_no_leaks, "alocator", "allocator"),
    ]:
        with pytest.raises(UsageError, match=f"'{typed}'.*mean '{meant}'.*, {meant}") as raised:
            function(**{typed: True})
        assert isinstance(raised.value, TypeError)


def test_record_takes_values_from_the_tables():
    def spoil():
        with np.errstate(invalid="ignore"):
            print(np.log(-np.ones(2)))
        np.exp(np.ones(2))

    with gpudebug.record(tensors=True) as first:
        spoil()
    exp = first.calls.query("op == 'numpy.exp'")
    for options in [
        {"keep_line": exp["lineno"].iloc[0]},
        {"keep_line": exp["lineno"]},
        {"keep": exp["op"], "max_calls": np.int64(99)},
    ]:
        with gpudebug.record(**options) as again:
            spoil()
        assert again.findings.query("severity != 'note'")["kind"].tolist() == ["nan"]
        assert again.tensors.query("op == 'exp'")["kept"].tolist() == [True, True]


@pytest.mark.parametrize("options", [{"keep": np.exp}, {"keep": [3]}, {"keep_line": "3"}])
def test_a_keep_option_of_the_wrong_type_is_refused(options):
    with pytest.raises(UsageError, match=f"{next(iter(options))}= takes"):
        gpudebug.record(**options)
