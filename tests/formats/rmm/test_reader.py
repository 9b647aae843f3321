import csv
import gzip
import io
import re

import numpy as np
import pytest

import gpudebug
from gpudebug import progress
from gpudebug.errors import FormatError, NotFoundError
from gpudebug.formats import large_file
from gpudebug.formats.rmm import scan
from gpudebug.store.tables.context import NOTES
from tests.support.findings import only

HEADER = "Thread,Time,Action,Pointer,Size,Stream"
ROWS = [
    "11,10:00:00.000000,allocate,0x7f00a000,1048576,0",
    "11,10:00:00.250000,allocate,0x7f00b000,2048,0x55d0",
    "12,10:00:00.500000,allocate failure,(nil),4096,0x2",
    "12,10:00:01.000000,free,0x7f00a000,1048576,0",
    "11,10:00:02.000000,allocate,0x7f00a000,16,0",
]
CLEAN = "\n".join([HEADER, *ROWS, ""])
EVENTS = {
    "thread": [11, 11, 12, 12, 11],
    "time_ns": [0, 250_000_000, 500_000_000, 1_000_000_000, 2_000_000_000],
    "action": ["allocate", "allocate", "failure", "free", "allocate"],
    "address": [0x7F00A000, 0x7F00B000, 0, 0x7F00A000, 0x7F00A000],
    "nbytes": [1048576, 2048, 4096, 1048576, 16],
    "stream": [0, 0x55D0, 2, 0, 0],
}


@pytest.fixture
def load(tmp_path):
    def load(content, name="log.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return gpudebug.load(path)

    return load


def notes(recording):
    return " ".join(recording._trace.table(NOTES)["text"])


def events(recording, columns=EVENTS):
    return recording.events[list(columns)].to_dict("list")


def resaved(change=lambda row: row, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(change(line.split(",")) for line in CLEAN.splitlines())
    return text.getvalue()


def with_column(index, change):
    return lambda row: (
        row if row[0] == "Thread" else [*row[:index], change(row[index]), *row[index + 1 :]]
    )


def old_times(text):
    return re.sub(r"(:\d\d)\.", r"\1:", text)


SAME_AS_CLEAN = {
    "24.12": CLEAN,
    "21.06": CLEAN.replace("(nil)", "0x0").replace(",0\n", ",0x0\n"),
    "0.17": old_times(CLEAN.replace("(nil)", "0x0")),
    "0.15": old_times(CLEAN).replace("(nil)", "0").replace("0x55d0", "21968").replace("0x2", "2"),
    "no header": "\n".join(ROWS) + "\n",
    "repeated header": "\n".join([HEADER, *ROWS[:2], HEADER, *ROWS[2:], ""]),
    "no final newline": CLEAN.rstrip(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "bom and no header": "\ufeff" + "\n".join(ROWS),
    "upper case": CLEAN.upper(),
    "lower case": CLEAN.lower(),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "column order": resaved(lambda row: row[::-1]),
    "order changes": "\n".join([HEADER, *ROWS[:2]]) + "\n" + "".join(
        ",".join(line.split(",")[::-1]) + "\n" for line in [HEADER, *ROWS[2:]]
    ),
    "extra columns": resaved(lambda row: ["", *row, 'a "note", free']),
    "trailing comma": CLEAN.replace("\n", ",\n"),
    "quoted": resaved(quoting=csv.QUOTE_ALL),
    "semicolons": resaved(with_column(1, lambda time: time.replace(".", ",")), delimiter=";"),
    "tabs": resaved(delimiter="\t"),
    "thousands": resaved(with_column(4, lambda size: f"{int(size):,}")),
    "dots": resaved(with_column(4, lambda n: f"{int(n):,}".replace(",", ".")), delimiter=";"),
    "decimals": resaved(with_column(4, lambda size: size + ".00")),
    "no 0x": resaved(with_column(3, lambda pointer: pointer.removeprefix("0x"))),
    "am": resaved(with_column(1, lambda time: time[:-3] + " AM")),
    "dated": resaved(with_column(1, lambda time: "2024-05-01 " + time)),
    "minutes only": resaved(with_column(1, lambda time: time[3:-4])),
    "logger prefix": "".join(f"2024-05-01 10:00:00,123 INFO {row}\n" for row in [HEADER, *ROWS]),
    "container prefix": "".join(f"10:00:0{n}Z stdout F {row}\n" for n, row in enumerate(ROWS)),
    "gzip": gzip.compress(CLEAN.encode()),
}  # fmt: skip


@pytest.mark.parametrize("variant", SAME_AS_CLEAN)
def test_every_spelling_gives_the_same_events(load, variant):
    recording = load(SAME_AS_CLEAN[variant])
    assert events(recording) == EVENTS
    assert notes(recording) == ""


@pytest.mark.parametrize("piece_bytes", [1, 7, 64])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_lines_are_counted_across_pieces(load, monkeypatch, piece_bytes, ending):
    monkeypatch.setattr(large_file, "PIECE_BYTES", piece_bytes)
    recording = load(ending.join([HEADER, *ROWS[:3], "", "hello", *ROWS[3:], ""]))
    assert events(recording) == EVENTS
    assert "1 line of other text, first at line 6" in notes(recording)


@pytest.mark.parametrize("header", ["Time,Action,Pointer,Size,Stream\n", ""])
def test_logs_from_before_the_thread_column(load, header):
    rows = old_times("".join(row.partition(",")[2] + "\n" for row in ROWS))
    assert events(load(header + rows)) == EVENTS | {"thread": [0] * 5}


LEGACY = """\
Event Type,Device ID,Address,Stream,Size (bytes),Free Memory,Total Memory,Current Allocs,Start,End,Elapsed,Location
Alloc,0,0x100,0,80,0,0,1,5e-05,6e-05,1e-05,/app/a.py:7
Alloc,1,0x100,0,30,0,0,2,0.5,0.6,0.1,/app/b.py:9
Realloc,0,0x100,0,200,0,0,2,0.7,0.8,0.1,/app/a.py:8
Free,0,0x100,0,0,0,0,1,1.5,1.6,0.1,/app/c.py:1
"""  # noqa: E501


def test_a_legacy_log_without_its_addresses_is_not_read_by_position(load):
    with pytest.raises(FormatError, match="line 1: the RMM log has no Pointer column"):
        load(re.sub(r"Address,|0x\w+,", "", LEGACY))


def test_a_device_number_that_was_saved_as_a_float(load):
    saved = re.sub(r"(?m)^(\w+,\d)\b", r"\1.0", LEGACY)
    assert saved != LEGACY
    assert load(saved).events["device"].tolist() == load(LEGACY).events["device"].tolist()


@pytest.mark.parametrize("with_location", [True, False])
def test_the_legacy_csv_log(load, with_location):
    recording = load(LEGACY if with_location else re.sub(r",[^,]*\n", "\n", LEGACY))
    totals = recording.summary()[["device", "peak_bytes", "end_bytes"]].values.tolist()
    assert totals == [["cuda:0", 200, 0], ["cuda:1", 30, 30]]
    assert recording.events["time_ns"].iloc[-1] == 1_499_950_000
    expected = [8, 7, 9] if with_location else [0, 0]
    assert recording.by_line()["lineno"].tolist() == expected


def test_foreign_and_damaged_lines_are_counted(load):
    spark = "24/05/01 INFO Executor: a, b, c, d, e, f"
    damaged = "11,10:00:00.600000,allocate,0xzz,16,0"
    lines = ["My run", *ROWS[:2], spark, "WARN could not allocate, size 3", damaged, *ROWS[2:]]

    recording = load("\n".join(lines).encode() + b"\n\xff\xfe\n11,10:00:03.000000,free,0x7f")

    assert events(recording) == EVENTS
    assert "skipped 4 lines of other text, first at line 1." in notes(recording)
    assert "skipped 2 damaged lines, first at line 6: '0xzz' is not a pointer" in notes(recording)
    assert only(recording, "lost_data", "skipped 2 damaged lines").severity == "warning"


@pytest.mark.parametrize("cut", [2, 4, 12, 22, 30, 40])
def test_a_cut_last_line_is_skipped(load, cut):
    recording = load(CLEAN[:-cut])
    assert events(recording) == {name: values[:4] for name, values in EVENTS.items()}
    assert "line 6: the file ends in the middle of it" in notes(recording)


def test_a_cut_gzip_file_is_read_up_to_the_cut(load):
    recording = load(gzip.compress(CLEAN.encode())[:-8], "log.csv.gz")
    assert events(recording) == EVENTS
    assert "cut short" in notes(recording)


def test_rows_after_megabytes_of_other_output(load):
    assert events(load(("INFO starting " * 70 + "\n") * 5000 + "\n".join(ROWS), "stderr")) == EVENTS


def timed(*times, thread=lambda index: index):
    rows = [f"{thread(i)},{time},allocate,{16 * i + 16:#x},1,0\n" for i, time in enumerate(times)]
    return "".join(rows)


def test_midnight_even_with_a_straggler(load):
    times = ["23:59:59.900000", "00:00:00.100000", "23:59:59.950000", "00:00:00.200000"]
    recording = load(timed(*times, "18:00:00.000000", "01:00:00.000000"))
    seconds = (recording.events["time_ns"] / 1e9).tolist()
    assert seconds == [0, 0.2, 0.2, 0.3, 64800.1, 90000.1]
    assert notes(recording) == ""


def test_excels_minutes_and_seconds_wrap_each_hour(load):
    recording = load(HEADER + "\n" + timed("59:59.5", "00:00.5"))
    assert recording.events["time_ns"].tolist() == [0, 10**9]


def test_doubtful_times_are_named(load):
    recording = load("title\n" + timed("02:30:00.000000", "01:30:00.000000"))
    assert "line 3: the time jumps back" in notes(recording)
    recording = load(timed("02:30:01.000000", "02:30:00.000000", thread=lambda index: 7))
    assert "line 2: the time steps back within one thread" in notes(recording)


def test_without_readable_times_events_are_numbered(load):
    recording = load(resaved(with_column(1, lambda time: "####")))
    assert events(recording) == EVENTS | {"time_ns": [0, 1, 2, 3, 4]}
    assert "no readable time in 5 rows, first at line 2" in notes(recording)
    assert recording.churn().empty


def test_a_log_that_starts_late(load):
    recording = load("\n".join(ROWS[1:]))
    totals = recording.summary()[["start_bytes", "peak_bytes", "end_bytes"]].values.tolist()
    assert totals == [[1048576, 1050624, 2064]]
    assert "starts late: 1 block" in notes(recording)


def test_two_runs_in_one_file_are_noticed(load):
    assert "2 live blocks was allocated again" in notes(
        load(CLEAN + CLEAN.replace("10:00", "11:00"))
    )


def test_a_header_alone_is_an_empty_recording(load):
    recording = load(HEADER + "\n")
    assert recording.events.empty and recording.summary().empty


def test_a_failure_may_ask_for_any_size(load):
    recording = load(CLEAN.replace(",4096,", f",{2**64 - 256},"))
    assert recording.summary()[["failures", "peak_bytes"]].values.tolist() == [[1, 1050624]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",2048,", ",1.23457E+11,", "line 3: the size '1.23457e\\+11' has lost digits"),
        (",2048,", ",2.000,", "line 3: the size '2.000' could be 2 or 2000"),
        ("0x7f00b000", "7.2E+11", "line 3: the pointer"),
        ("Stream", "Size", "line 1: two columns are named 'size'"),
        ("Pointer", "Where", "line 1: the RMM log has no Pointer column"),
        ("Size", "Bytes", "line 1: the RMM log has no Size column"),
        ("0x7f", "0yz", None),
    ],
)
def test_what_is_ambiguous_is_refused(load, old, new, message):
    text = CLEAN.replace(old, new).replace("(nil)", "(nil)" if message else "?")
    with pytest.raises(FormatError, match=message or "no readable row. Line 2: '0yz00a000'"):
        load(text)


def test_sparks_thread_state_log_is_not_claimed(load):
    with pytest.raises(FormatError, match="no format"):
        load(
            "time,op,current thread,op thread,op task,from state,to state,notes\n"
            "10:00:00.1,ALLOC,1,1,1,A,B,\n"
        )


@pytest.mark.parametrize("name", ["", "log.csv", "log.dev*", "*.csv*"])
def test_a_set_of_devices(tmp_path, name):
    (tmp_path / "log.dev0.csv").write_text(timed("00:00:01.000000"))
    (tmp_path / "log.dev10.csv.gz").write_bytes(
        gzip.compress(timed("23:59:59.000000", "00:00:02.000000").encode())
    )
    (tmp_path / "readme.csv").write_text("a,b\n1,2\n")

    found = events(gpudebug.load(tmp_path / name), ["worker", "device", "time_ns"])

    assert found == {
        "worker": [""] * 3,
        "device": ["cuda:10", "cuda:0", "cuda:10"],
        "time_ns": [0, 2 * 10**9, 3 * 10**9],
    }


def test_sets_of_several_processes_stay_apart(tmp_path):
    for name in ("rmm_w0.dev0.txt", "rmm_w1.dev0.txt"):
        (tmp_path / name).write_text(CLEAN)
    totals = gpudebug.load(tmp_path).summary()[["worker", "peak_bytes"]].values.tolist()
    assert totals == [["rmm_w0", 1050624], ["rmm_w1", 1050624]]
    report = gpudebug.load(tmp_path).report()
    assert all(f"rmm_w{n} cuda:0 (RMM): peak 1.0 MiB" in report for n in (0, 1))
    with pytest.raises(NotFoundError):
        gpudebug.load(tmp_path / "rmm_w0.dev1.txt")


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_BYTES", 100), ("MAX_ROWS", 4), ("MAX_LINE_BYTES", 1000)]
)
def test_limits(load, monkeypatch, limit, value):
    monkeypatch.setattr(scan, limit, value)
    with pytest.raises(FormatError, match="limit"):
        load(CLEAN + "x" * 2000)


def test_a_gzip_bomb_is_refused(load, monkeypatch):
    monkeypatch.setattr(large_file, "FREE_EXPANSION_BYTES", 1 << 20)
    with pytest.raises(FormatError, match="more than 200 times its size"):
        load(gzip.compress(CLEAN.encode() + b"\n" * (8 << 20)))


def test_only_long_loads_show_progress(load, monkeypatch, capsys):
    load(CLEAN)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "DELAY_S", 0)
    load(CLEAN)
    assert "Reading log.csv" in capsys.readouterr().err


def test_random_damage_never_crashes(load):
    random = np.random.default_rng(0)
    alphabet = np.frombuffer(b'0123456789,,,\n\r"x.:e -\x00\xff', np.uint8)
    loaded = 0
    for _ in range(60):
        data = np.frombuffer(CLEAN.encode(), np.uint8).copy()
        data[random.integers(30, len(data), 3)] = random.choice(alphabet, 3)
        try:
            summary = load(data.tobytes()).summary()
        except FormatError:
            continue
        loaded += summary["allocations"].sum() <= 3
    assert loaded > 50


@pytest.mark.parametrize(
    ("name", "peak", "end", "allocations", "failures"),
    [
        ("rmm_25.10_host.csv", 66_350_048, 18_880_736, 132, 17),
        ("rmm_26.10_host.csv", 5104, 0, 4, 1),
        ("spark_rapids_doc.csv", 256, 0, 1, 0),
        ("legacy_numba_doc.csv", 80, 0, 1, 0),
    ],
)
def test_real_logs(samples, name, peak, end, allocations, failures):
    recording = gpudebug.load(samples / "rmm" / name)
    totals = recording.summary()[["peak_bytes", "end_bytes", "allocations", "failures"]]
    assert totals.values.tolist() == [[peak, end, allocations, failures]]
    assert notes(recording) == ""
