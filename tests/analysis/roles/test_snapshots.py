"""Roles where there are only stacks to go by."""

import pytest

import gpudebug
from gpudebug.analysis.roles.layers import layers_in_words
from gpudebug.analysis.roles.split import by_role
from gpudebug.errors import FormatError
from gpudebug.store.tables.roles import ROLE_LISTS, ROLE_SIGHTINGS, pack_addresses
from tests.support.findings import only
from tests.support.role_traces import (
    ACTIVATION,
    LAYERS,
    MIB,
    WEIGHT,
    training_snapshot,
    write_training_snapshot,
)


def test_a_snapshot_has_roles_and_the_lines_of_its_layers(tmp_path):
    rec = gpudebug.load(write_training_snapshot(tmp_path))
    table = rec.by_role()
    assert table.groupby("role")[["peak_bytes", "end_bytes"]].sum().T.to_dict("list") == {
        "parameters": [LAYERS * WEIGHT] * 2,
        "gradients": [WEIGHT, 0],
        "optimizer": [2 * LAYERS * WEIGHT] * 2,
        "activations": [LAYERS * ACTIVATION + 2 * MIB, 0],
        "other": [4, 0],
    }
    assert table.query("module == 'net.py line 21'")["peak_bytes"].item() == ACTIVATION
    assert "Next: for a lower peak, use a smaller batch" in rec.report()


@pytest.mark.parametrize("steps", [1, 2])
def test_the_verdict_on_a_snapshot(tmp_path, steps):
    rec = gpudebug.load(write_training_snapshot(tmp_path, steps, fails_at_layer=2))
    found = only(rec, "out_of_memory")
    assert "It failed in a forward pass. PyTorch held 80.0 MiB of activations" in rec.report()
    assert "smaller batch" in found.next_step
    assert ("no_grad" in found.next_step) == (steps == 1)  # no backward pass was seen


@pytest.mark.parametrize(
    ("parts", "addresses"), [("gradient\n", "?"), ("gradient\n", ""), ("x\n", pack_addresses([1]))]
)
def test_damaged_tables(tmp_path, parts, addresses):
    trace = training_snapshot(tmp_path)
    tables = {
        ROLE_LISTS.name: ROLE_LISTS.build([{"parts": parts, "modules": "m\n", "sizes": "4\n"}]),
        ROLE_SIGHTINGS.name: ROLE_SIGHTINGS.build([{"addresses": addresses}]),
    }
    trace.tables = {**trace.tables, **tables}
    with pytest.raises(FormatError, match="damaged: in its table of roles"):
        by_role(trace)


def test_layers_in_words():
    assert layers_in_words(f"h.{n}" for n in (10, 8, 9)) == "`h.8` to `h.10`"
    assert layers_in_words(["h.0", "h.2", "h.3"]) == "`h.0`, `h.2` and `h.3`"
    assert layers_in_words(["s.0.l.0", "s.0.l.1", "s.1.l.0"]) == "each of the 3 `s.*.l.*`"
