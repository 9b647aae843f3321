import csv
import io
import re

import numpy as np
import pandas as pd
import pytest

import gpudebug
from gpudebug.errors import UsageError
from tests.support.dumps import STAMP, write_iteration
from tests.support.findings import only

FIXED = "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape"
NEWER = f"""{FIXED},Max Value,Min Value,L2Norm Value
Exp,Default_Exp-op0,0,0,{STAMP},input,0,24,float32,"(2,3)",99.5,-1,100.25,
Exp,Default_Exp-op0,0,0,{STAMP + 1},output,0,24,float32,"(2,3)",inf,0.25,inf,
Sub,Default_Sub-op0,0,0,{STAMP + 2},input,0,24,float32,"(2,3)",inf,0.25,inf,
Sub,Default_Sub-op0,0,0,{STAMP + 3},output,0,4,float32,"()",nan,nan,-nan,
"""


def load(folder, text, name="statistic.csv"):
    (folder / name).write_text(text, newline="")
    return gpudebug.load(folder / name)


def with_delimiter(delimiter, decimal="."):
    text = io.StringIO()
    rows = csv.reader(NEWER.splitlines())
    csv.writer(text, delimiter=delimiter).writerows(
        [c.replace(".", decimal) for c in r] for r in rows
    )
    return text.getvalue()


def test_nan_and_inf_show_without_counts(tmp_path):
    rec = load(tmp_path, NEWER)
    first = rec.tensors.loc[0, ["op", "shape", "nbytes", "min", "max", "l2_norm", "kept"]]
    assert first.tolist() == ["Exp", (2, 3), 24, -1, 99.5, 100.25, False]
    assert rec.tensors["nan_count"].tolist() == [pd.NA, pd.NA, pd.NA, 1]
    assert rec.tensors["posinf_count"].tolist() == [pd.NA, 1, 1, pd.NA]
    assert only(rec, "nan", "from inf - inf").severity == "error"
    with pytest.raises(UsageError, match="only its statistics"):
        rec.tensor(0)


def test_time_stamps_that_a_spreadsheet_rounded_are_not_believed(tmp_path):
    rec = load(tmp_path, re.sub(r"\d{16}", "1.7E+15", NEWER))
    assert rec.tensors["op"].tolist() == ["Exp", "Exp", "Sub", "Sub"]
    assert only(rec, "info", "rounded the time stamps in statistic.csv").severity == "note"


def test_the_older_columns(tmp_path):
    counts = "Count,Negative Zero Count,Positive Zero Count,NaN Count,Negative Inf Count"
    text = f"{FIXED},Max Value,Min Value,Avg Value,{counts},Positive Inf Count,Zero Count\n"
    text += f'Log,Log-op1,3,0,{STAMP},output,0,24,Float32,"(6)",null,null,null,6,0,0,3,2,1,0,\n'
    row = load(tmp_path, text).tensors.loc[0]
    assert row[["nan_count", "neginf_count", "posinf_count", "zero_count"]].tolist() == [3, 2, 1, 0]
    assert np.isnan(row["max"]) and (row["shape"], row["dtype"]) == ((6,), "float32")


def test_cann_names_the_operator_in_the_file_name(tmp_path):
    text = "Input/Output,Index,Data Size,Data Type,Format,Shape,Max Value,Nan Count\n"
    text += "Output,1,12,DT_FLOAT16,ND,2x3,4.5,2\n"
    row = load(tmp_path, text, f"Mul.net_Mul.3.2.{STAMP}.csv").tensors.loc[0]
    columns = ["op", "io", "slot", "dtype", "shape", "max", "nan_count"]
    assert row[columns].tolist() == ["Mul", "output", 1, "float16", (2, 3), 4.5, 2]


@pytest.mark.parametrize(
    "text",
    [
        with_delimiter(";", ","),
        with_delimiter("\t"),
        "\ufeff" + NEWER.replace("\n", "\r\n"),
        "Dump of step 3\n\n" + NEWER.replace("\n", "\n,,,\n\n"),
        NEWER.replace(FIXED, FIXED.upper().replace(" ", "_")).replace(",input", ", Input"),
        NEWER.replace("\nSub", f"\n{NEWER.splitlines()[0]}\nSub"),
        NEWER.replace(str(STAMP), f'"{STAMP:,}"'),
    ],
    ids=["semicolons", "tabs", "windows", "title", "case", "joined", "thousands"],
)
def test_as_people_save_it(tmp_path, text):
    expected = load(tmp_path, NEWER).tensors.drop(columns="file")
    found = load(tmp_path, text, "copy.txt").tensors.drop(columns="file")
    pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize(
    "text, cause",
    [
        (NEWER.replace("99.5", "lots"), "line 2: max is 'lots', not a number"),
        (NEWER.replace("99.5", "99,5"), "line 2: it has 15 values for 13 columns"),
        (NEWER[:-14], "line 5: it has 11 values for 13 columns"),
        (with_delimiter(";").replace("99.5", "1,234"), "may mark thousands or decimals"),
    ],
)
def test_a_bad_row_is_named_and_the_rest_are_read(tmp_path, text, cause):
    rec = load(tmp_path, text)
    assert len(rec.tensors) == 3
    assert cause in " ".join(rec.report().split())


def test_a_tensor_with_a_file_and_a_row_is_listed_once(tmp_path):
    folder = write_iteration(tmp_path, [("Default/Exp-op0", [np.ones(2)], [])])
    (folder / "statistic.csv").write_text(NEWER)
    table = gpudebug.load(tmp_path).tensors
    assert len(table) == 4
    assert table.loc[table["op"] == "Exp", "kept"].tolist() == [True, False]
