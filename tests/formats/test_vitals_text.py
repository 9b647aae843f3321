import csv
import io

import pytest

import gpudebug
from gpudebug.errors import FormatError

OUTPUT = (
    "epoch 1\n"
    "[TORCH_VITAL] Train.lr\t\t 0.1 (warm up)\n"
    "[TORCH_VITAL] a.b.c\t\t \n"
    "[TORCH_VITAL] My model.größe\t\t 2\n"
)
EXPECTED = [["Train", "lr", "0.1 (warm up)"], ["a", "b.c", ""], ["My model", "größe", "2"]]


def load(tmp_path, text):
    path = tmp_path / "out.txt"
    path.write_bytes(text.encode())
    return gpudebug.load(path)


@pytest.mark.parametrize(
    "text",
    [
        OUTPUT,
        "\ufeff" + OUTPUT.replace("\n", "\r\n"),
        OUTPUT.expandtabs().replace(" ", "\xa0").replace("\n", "\x1b[0m\n"),
        "\n".join(line.rstrip() for line in OUTPUT.splitlines()),
        OUTPUT.replace("[TORCH", "100%|██| [rank0]: [TORCH"),
        "chatter\n" * 200_000 + OUTPUT,
    ],
    ids=["clean", "windows", "from a terminal", "stripped", "prefixed", "after a long run"],
)
def test_vitals_are_read_out_of_other_output(tmp_path, text):
    rec = load(tmp_path, text)
    assert rec.vitals[["name", "attr", "value"]].to_numpy().tolist() == EXPECTED
    assert "0.1 (warm up)" in rec.report()


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_output_that_a_spreadsheet_saved_again(tmp_path, delimiter, quoting):
    value = 'a,, "b";; c'
    rows = [line.split("\t") for line in f"{OUTPUT}[TORCH_VITAL] x.y\t\t {value}".splitlines()]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    table = load(tmp_path, text.getvalue()).vitals
    assert table[["name", "attr", "value"]].to_numpy().tolist() == [*EXPECTED, ["x", "y", value]]


def test_lines_that_are_no_vitals_are_named(tmp_path):
    assert "Skipped line 5" in load(tmp_path, OUTPUT + "[TORCH_VITAL] Tra").report()
    with pytest.raises(FormatError, match="has no vital"):
        load(tmp_path, "grep '[TORCH_VITAL] ' out")


def test_pytorchs_own_output_is_read_and_written_back_the_same(samples, monkeypatch):
    path = samples / "vitals" / "torch_2.10.0.stdout"
    table = gpudebug.load(path).vitals
    assert (len(table), (table["value"] == "").sum()) == (5, 1)
    monkeypatch.setenv("TORCH_VITAL", "1")
    monkeypatch.setattr("gpudebug.capture.vitals.registry.notice_cuda", lambda ask_driver: None)
    monkeypatch.setattr("gpudebug.capture.vitals.registry._current", {})
    monkeypatch.setattr("gpudebug.capture.vitals.registry._environment_seen", False)
    for row in table.itertuples():
        gpudebug.set_vital(row.name, row.attr, row.value)
    written = gpudebug.read_vitals().splitlines(True)
    assert sorted(written) == sorted(path.read_text().splitlines(True))
