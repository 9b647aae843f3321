import re

import pytest

import gpudebug
from gpudebug.errors import FormatError
from tests.support.findings import only

LOG = """\
starting up
[INFO] ME(11:140,MainProcess):2024-03-01-23:59:59.500.0 [run.py:4] a[0] is ready
[WARNING] DEVICE(11,python):2024-03-01-23:59:59.900.001 [gpu/pool.cc:80] operator[]] low
[CRITICAL] KERNEL(11,7f2a,python3.9):2024-03-02-00:00:00.000.250 [k.cc:9] operator()] bad shape

- C++ Call Stack:
k.cc:9 operator()

[TORCH_VITAL] Train.step\t\t 3
"""
COLUMNS = ["time_ns", "level", "submodule", "filename", "lineno", "function", "thread", "message"]
EXPECTED = [
    [0, "INFO", "ME", "run.py", 4, "", 140, "a[0] is ready"],
    [895_001_000, "WARNING", "DEVICE", "gpu/pool.cc", 80, "operator[]", 0, "low"],
    [
        *[995_250_000, "CRITICAL", "KERNEL", "k.cc", 9, "operator()", 0x7F2A],
        "bad shape\n\n- C++ Call Stack:\nk.cc:9 operator()",
    ],
]


def load(tmp_path, text):
    path = tmp_path / "run.log"
    path.write_bytes(text.encode())
    return gpudebug.load(path)


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        "\ufeff" + LOG.partition("\n")[2].replace("\n", "\r\n"),
        re.sub(r"(?m)^(\[\w+\]) (?=\w+\()", "[1,0]<stderr>:\x1b[31m\\1\x1b[0m ", LOG),
    ],
    ids=["clean", "windows", "prefixed and coloured"],
)
def test_all_three_layouts_are_read(tmp_path, text):
    rec = load(tmp_path, text)
    assert rec.logs[COLUMNS].to_numpy().tolist() == EXPECTED
    assert rec.vitals["value"].tolist() == ["3"]
    assert only(rec, "logs", "3 log records (1 CRITICAL, 1 WARNING, 1 INFO)").severity == "warning"


def test_an_impossible_time_is_named_with_its_line(tmp_path):
    with pytest.raises(FormatError, match="line 4: 2024-13-02-00:00:00 is not a time"):
        load(tmp_path, LOG.replace("03-02", "13-02"))


def test_our_own_lines_read_back_as_they_were_recorded(tmp_path, capsys):
    with gpudebug.record() as rec:
        gpudebug.get_logger("my.model").error("a] b\n  c")
        gpudebug.get_logger("KERNEL").critical("")
    same = ["level", "submodule", "message", "filename", "lineno", "function", "pid"]
    assert load(tmp_path, capsys.readouterr().err).logs[same].equals(rec.logs[same])


def test_mindspores_own_log(samples):
    logs = gpudebug.load(samples / "mindspore" / "exceptions_glog_v1.stderr.log").logs
    counts = logs["level"].value_counts().to_dict()
    assert counts == {"INFO": 135, "WARNING": 2, "ERROR": 4, "CRITICAL": 6}
    assert logs["message"].str.contains("\n- C++ Call Stack", regex=False).any()
