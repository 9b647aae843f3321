import io
import json
import os
import random
import struct

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gpudebug
from gpudebug import progress
from gpudebug.errors import FormatError, UsageError
from gpudebug.formats.dumps import measuring
from tests.support.dumps import STAMP, container, header, pack, tensor, write_iteration
from tests.support.findings import command_in, only

X = np.array([[1, 0, -3], [4, 5, 6]], np.float32)
BAD = np.array([[1, np.nan, -np.inf], [4, 5, 6]], np.float32)


def network(logarithm):
    return [
        ("Default/fc/MatMul-op0", [X, X.T], [X @ X.T]),
        ("Default/Log-op0", [X], [logarithm]),
        ("Default/Add-op0", [logarithm, 1], [logarithm + 1]),
    ]


def raw_name(kind="Add", task=1):
    return f"{kind}.Default_{kind}-op1.{task}.2.{STAMP + task}"


def test_a_folder_comes_in_execution_order_over_steps_and_ranks(tmp_path):
    for step in (10, 2):
        for rank in (0, 1):
            logarithm = BAD if (step, rank) == (10, 1) else X
            write_iteration(tmp_path, network(logarithm), step, rank, start=rank * 1000)
    rec = gpudebug.load(tmp_path)
    calls = rec.tensors.drop_duplicates("call_id")

    ops = ["MatMul", "Log", "Add"]
    expected = [(step, rank, op) for step in (2, 10) for rank in (0, 1) for op in ops]
    assert list(zip(calls["step"], calls["rank"], calls["op"], strict=True)) == expected
    assert rec.tensors["io"].tolist()[:3] == ["input", "input", "output"]
    first = rec.first_nonfinite()
    assert (first["op"], first["io"], first["step"], first["rank"]) == ("Log", "output", 10, 1)
    statistics = first[["min", "max", "mean", "l2_norm", "nan_count", "neginf_count"]].tolist()
    assert statistics == pytest.approx([1, 6, 4, 78**0.5, 1, 1])
    assert_array_equal(rec.tensor(first.name), BAD, strict=True)
    assert (
        only(rec, "tensors", "32 tensors of 12 operator runs, 2 steps, 2 ranks").severity == "note"
    )


def test_the_execution_order_file_overrules_time_stamps(tmp_path):
    folder = write_iteration(tmp_path, network(BAD)[::-1], step=3)
    names = [name for name, *_ in network(BAD)]
    order = tmp_path / "rank_0" / "execution_order" / "ms_execution_order_graph_0.csv"
    order.parent.mkdir()
    order.write_text("\r\n".join(["NodeExecutionOrder-FullNameWithScope", *names, ""]))
    for path in (tmp_path, folder):
        rec = gpudebug.load(path)
        assert rec.tensors["module"].unique().tolist() == names
        assert rec.first_nonfinite()[["op", "step"]].tolist() == ["Log", 3]


def test_an_operator_that_runs_twice_in_a_step_is_two_calls(tmp_path):
    write_iteration(tmp_path, [("Loop/Add-op0", [X], [X + 1]), ("Loop/Add-op0", [X + 1], [X + 2])])
    table = gpudebug.load(tmp_path).tensors
    assert table[["call_id", "max"]].values.tolist() == [[0, 6], [0, 7], [1, 7], [1, 8]]


@pytest.mark.parametrize(
    "name, module, slot",
    [
        (
            f"Conv2D.net.layers.0.conv.3.4.{STAMP}.input.12.NCHW.float32.npy",
            "net.layers.0.conv",
            12,
        ),
        (f"Conv2D.conv.3.4.{STAMP}.input.1.DefaultFormat.npy", "conv", 1),
        (f"Conv2D.conv.3.{STAMP}.input.1.npy", "conv", 1),
        (f"Conv2D.conv.3.4.{STAMP}.4.7.0.1.input.1.npy", "conv", 1),
    ],
)
def test_names_of_each_release(tmp_path, name, module, slot):
    np.save(tmp_path / name, X)
    row = gpudebug.load(tmp_path / name).tensors.loc[0]
    assert row[["op", "module", "io", "slot", "note"]].tolist() == [
        "Conv2D",
        module,
        "input",
        slot,
        "",
    ]


def test_shortened_names_and_converted_copies(tmp_path):
    folder = tmp_path / "20240102030405" / "3" / "model" / "1" / "7"
    folder.mkdir(parents=True)
    (folder / "8816").write_bytes(container("Default/Add-op1", [X], [X + 1]))
    (folder / "mapping.csv").write_text(f"8816,{raw_name()}\n")
    np.save(folder / f"{raw_name()}.output.0.npy", X + 1)
    table = gpudebug.load(tmp_path).tensors
    assert table[["op", "rank", "step"]].values.tolist() == [["Add", 3, 7]] * 2


def test_listing_reads_no_values_and_a_tensor_reads_only_its_own(tmp_path, monkeypatch):
    write_iteration(tmp_path, network(X))
    measured, measure = [], measuring.host_statistics
    monkeypatch.setattr(measuring, "host_statistics", lambda a: measured.append(a) or measure(a))
    rec = gpudebug.load(tmp_path)
    assert_array_equal(rec.tensor(2), X @ X.T)
    assert not measured
    assert len(rec.tensors) == len(rec.tensors) == len(measured) == 8


def test_progress_shows_once_the_work_takes_a_while(tmp_path, monkeypatch, capsys):
    write_iteration(tmp_path, network(X))
    gpudebug.load(tmp_path)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "DELAY_S", 0)
    gpudebug.load(tmp_path)
    assert "Listing" in capsys.readouterr().err


def test_holding_many_small_tensors_takes_no_descriptors(tmp_path):
    write_iteration(tmp_path, network(X) * 5)
    rec = gpudebug.load(tmp_path)
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    held = [rec.tensor(label) for label in range(40)]
    assert len(os.listdir("/proc/self/fd")) < before + len(held) // 4  # noqa: PTH208


def test_a_tensor_beyond_4_gib_is_mapped(tmp_path):
    count = (1 << 30) + 3
    start = header(inputs=[tensor(X, shape=(count,), size=4 * count)], outputs=[X])
    with (tmp_path / raw_name()).open("wb") as file:
        file.write(start)
        file.seek(4 * (count - 1), os.SEEK_CUR)
        file.write(struct.pack("<f", 7) + X.tobytes())
    rec = gpudebug.load(tmp_path)
    large = rec.tensor(0)
    assert isinstance(large.base, np.memmap) and not large.flags.writeable
    assert (large.shape, large[0], large[-1]) == ((count,), 0, 7)
    assert_array_equal(rec.tensor(1), X)


ARRAYS = {
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), np.int8),
    "column_major": np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
    "big_endian": X.astype(">f4"),
    "complex": X * 1j,
    "bf16": X.astype(ml_dtypes.bfloat16),
    "e5m2": X.astype(ml_dtypes.float8_e5m2),
    "text": np.array(["a", "bcd"]),
    "records": np.array([(1, 2.5)], [("count", "i2"), ("größe", "f4")]),
    "large": np.arange(50_000),
}


@pytest.mark.parametrize("how", ["save", "savez", "savez_compressed"])
def test_plain_arrays(tmp_path, how):
    if how == "save":
        for name, array in ARRAYS.items():
            np.save(tmp_path / name, array)
    else:
        getattr(np, how)(tmp_path / "all.npz", **ARRAYS)
    rec = gpudebug.load(tmp_path if how == "save" else tmp_path / "all.npz")
    table = rec.tensors
    assert sorted(table["op"]) == sorted(ARRAYS)
    for label, row in table.iterrows():
        assert_array_equal(rec.tensor(label), ARRAYS[row["op"]], strict=True)
        assert row["shape"] == ARRAYS[row["op"]].shape
    by_name = table.set_index("op")
    assert by_name.loc[["bf16", "e5m2", "big_endian", "complex"], "max"].tolist() == [6] * 4
    assert by_name.loc["text", "nan_count"] is pd.NA
    assert rec.first_nonfinite() is None


def test_bfloat16_and_float8_of_other_tools(tmp_path):
    saved = io.BytesIO()
    np.save(saved, X.astype(ml_dtypes.bfloat16).view("<u2"))
    (tmp_path / "a.npy").write_bytes(saved.getvalue().replace(b"<u2", b"<E2"))
    e4m3 = X.astype(ml_dtypes.float8_e4m3fn)
    np.save(tmp_path / f"Cast.c.0.0.{STAMP}.output.0.DefaultFormat.Float8E4M3FN.npy", e4m3)
    (tmp_path / raw_name()).write_bytes(container("op", [X.astype(ml_dtypes.bfloat16)], [e4m3]))
    rec = gpudebug.load(tmp_path)
    assert rec.tensors["dtype"].tolist() == ["bfloat16", "float8_e4m3fn"] * 2
    for label in range(4):
        assert_array_equal(rec.tensor(label).astype(np.float32), X)


def test_statistics_leave_out_padding_and_raw_tensors_warn(tmp_path):
    outputs = [
        tensor(pack(X, "FRACTAL_NZ"), "FRACTAL_NZ", logical=X.shape),
        tensor(X, "FRACTAL_ZZ", logical=(6,)),
        tensor(np.array([0x21], np.uint8), dtype=28, shape=(2,)),
    ]
    (tmp_path / raw_name()).write_bytes(container(outputs=outputs) + b"argument block")
    rec = gpudebug.load(tmp_path)
    assert rec.tensors.loc[0, ["shape", "max", "zero_count"]].tolist() == [(2, 3), 6, 1]
    with pytest.warns(UserWarning, match="raw: layout FRACTAL_ZZ is unknown") as warned:
        assert_array_equal(rec.tensor(1), X)
    assert warned[0].filename == __file__
    with pytest.warns(UserWarning, match="dtype INT4 is not decoded"):
        assert rec.tensor(2).tolist() == [0x21]
    assert "FRACTAL_ZZ is unknown" in rec.report() and "were ignored" in rec.report()


def test_an_old_dump_that_is_one_bare_protobuf(tmp_path):
    (tmp_path / raw_name()).write_bytes(header("op", [X], [X + 1], inline=True))
    rec = gpudebug.load(tmp_path)
    assert_array_equal([rec.tensor(0), rec.tensor(1)], [X, X + 1])


def npy_bytes(array):
    saved = io.BytesIO()
    np.save(saved, array)
    return saved.getvalue()


DAMAGED = {
    "short.npy": (npy_bytes(X)[:-1], "cut short"),
    "text.npy": (b"hello", "does not start as an .npy file does"),
    "header.npy": (npy_bytes(X).replace(b"(2, 3)", b"(2,-3)"), "header is damaged"),
    "objects.npy": (npy_bytes(np.array([{}], object)), "only pickle can read"),
    "zip.npz": (b"PK\3\4 and no more", "not a whole zip file"),
    raw_name("Short"): (container(outputs=[X])[:-1], "cut short"),
    raw_name("Length"): (b"\xff" * 40, "header length"),
    raw_name("Opdebug"): (container(outputs=[X]), "neither the magic number"),
    "statistic.csv": (b"a,b\n1,2\n", "no header"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_one_bad_file_is_named_and_does_not_stop_the_rest(tmp_path, name):
    content, cause = DAMAGED[name]
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(FormatError, match=f"{name}: .*{cause}"):
            gpudebug.load(path)
    np.save(tmp_path / "good.npy", X)
    rec = gpudebug.load(tmp_path)
    assert rec.tensors["op"].tolist() == ["good"]
    assert cause in only(rec, "lost_data", f"Skipped {name}").message


def test_random_damage_never_escapes_as_another_error(tmp_path):
    packed = tensor(pack(X, "FRACTAL_NZ", 4), "FRACTAL_NZ", logical=X.shape)
    zipped = io.BytesIO()
    np.savez_compressed(zipped, a=X, b=X)
    originals = {
        f".{STAMP}.dump": container("op", [X, packed], [X]),
        ".npy": npy_bytes(X),
        ".npz": zipped.getvalue(),
    }
    rng = random.Random(1)
    for number in range(200):
        for suffix, original in originals.items():
            damaged = bytearray(original)
            reach = len(damaged) if suffix == ".npz" else 90
            for _ in range(rng.randint(1, 3)):
                damaged[rng.randrange(reach)] = rng.randrange(256)
            (tmp_path / f"{number}{suffix}").write_bytes(damaged)
    rec = gpudebug.load(tmp_path)
    assert 100 < len(rec.tensors) < 1200
    assert only(rec, "lost_data", "more files or rows").severity == "warning"


def test_odd_folder_entries(tmp_path):
    np.save(tmp_path / "x10.npy", X)
    np.save(tmp_path / "x2.npy", X)
    np.save(tmp_path / os.fsdecode(b"z\xff.npy"), X)
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "gone.npy").symlink_to("nowhere")
    (tmp_path / "notes.txt").write_text("not a dump")
    (tmp_path / "._x2.npy").write_text("what macOS leaves")
    os.mkfifo(tmp_path / "pipe.npy")
    rec = gpudebug.load(tmp_path)
    assert rec.tensors["op"].tolist() == ["x2", "x10", "z?"]
    assert "gone.npy" in only(rec, "lost_data").message


def test_a_file_that_was_written_again_is_not_mistaken_for_the_listed_one(tmp_path):
    np.save(tmp_path / "a.npy", X)
    np.save(tmp_path / "b.npy", X)
    rec = gpudebug.load(tmp_path)
    np.save(tmp_path / "a.npy", X + 1)
    os.utime(tmp_path / "a.npy", (0, 0))
    with pytest.raises(FormatError, match="changed since it was loaded"):
        rec.tensor(0)
    assert "changed" in rec.tensors.loc[0, "note"] and rec.tensors.loc[1, "max"] == 6


@pytest.mark.parametrize("label", [-1, 1, "x", 0.0])
def test_an_unknown_label(tmp_path, label):
    np.save(tmp_path / "a.npy", X)
    with pytest.raises(UsageError, match=r"no tensor .*0 to 0"):
        gpudebug.load(tmp_path).tensor(label)


def test_a_loaded_dump_is_saved_whole(tmp_path):
    folder = write_iteration(tmp_path / "dump", network(BAD))
    packed = tensor(pack(X, "FRACTAL_NZ"), "FRACTAL_NZ", logical=X.shape)
    (folder / raw_name()).write_bytes(container("op", [packed], [X]))
    (folder / raw_name("Opdebug")).write_bytes(container(outputs=[overflow_record(0, 0, [5])]))
    np.savez_compressed(folder / "more.npz", **ARRAYS)
    rec = gpudebug.load(tmp_path / "dump")
    arrays = [np.array(rec.tensor(label)) for label in rec.tensors.index]
    rec.save(tmp_path / "saved.gpudebug")
    (tmp_path / "dump").rename(tmp_path / "moved")

    again = gpudebug.load(tmp_path / "saved.gpudebug")
    pd.testing.assert_frame_equal(again.tensors, rec.tensors)
    pd.testing.assert_frame_equal(again.overflows, rec.overflows)
    assert again.first_nonfinite()["op"] == "Log"
    for label, array in enumerate(arrays):
        assert_array_equal(again.tensor(label), array, strict=True)


def overflow_record(version, kind, last_words):
    """For task 1 on stream 2."""
    between = {0: [7, 0xA0, 0xB0, 4, 3], 1: [7, 0xA0, 0xB0, 4, 3], 2: [6, 7], 3: [7, 0xC0, 0xD0, 9]}
    words = [1, 2, 1, 0, 65535, *between[kind], *last_words]
    data = struct.pack(f"<6I{len(words)}Q", 0x5A5A5A5A, version, 1, kind, 0, 8 * len(words), *words)
    return np.frombuffer(data, np.uint8)


def test_overflow_records_name_the_operator_that_overflowed(tmp_path):
    old = np.zeros(256, np.uint64)
    old[[17, 18, 96]] = 2, 1, 8
    records = [old.view(np.uint8), overflow_record(1, 1, [0, 0, 16, 0])]
    records += [overflow_record(0, 2, [1]), overflow_record(0, 3, [2])]
    (tmp_path / f"Opdebug.Node_OpDebug.9.2.{STAMP}").write_bytes(container("", outputs=records))
    (tmp_path / raw_name()).write_bytes(container("Default/Add-op1", outputs=[X]))
    rec = gpudebug.load(tmp_path)
    found = rec.overflows
    assert found[["unit", "status"]].values.tolist() == [
        *[["L2 Atomic Add", 8], ["AIV", 16], ["AICPU", 1], ["SDMA", 2]]
    ]
    assert found["record"][1]["acc_list"]["data"]["status"] == [0, 0, 16, 0]
    assert found["record"][3]["acc_list"]["data"]["dst_addr"] == "0xd0"
    assert only(rec, "device_overflow", "4 overflows").op == "Default/Add-op1"
    assert len(eval(command_in(rec.report()))) == 4
    assert len(rec.tensors) == 1


def test_ascend_samples(samples):
    rec, expected = gpudebug.load(samples / "ascend/dumps"), samples / "ascend/expected"
    assert len(rec.tensors) == len(list(expected.glob("*.npy")))
    for label, row in rec.tensors.iterrows():
        array = np.load(expected / f"{row['file']}.{row['io']}.{row['slot']}.npy")
        assert_array_equal(rec.tensor(label), array, strict=True)
    records = [json.loads(path.read_text()) for path in sorted(expected.glob("Opdebug*.json"))]
    assert rec.overflows["record"].tolist() == records


def test_mindspore_samples(samples):
    rec = gpudebug.load(samples / "mindspore/dump_tinynet")
    assert rec.tensors.groupby("step").size().tolist() == [32, 32]
    first = rec.first_nonfinite()[["op", "io", "slot", "step", "nan_count", "neginf_count"]]
    assert first.tolist() == ["Log", "output", 0, 1, 1, 1]
    rec = gpudebug.load(samples / "mindspore/dump_bf16")
    assert rec.tensor(rec.tensors["dtype"].eq("bfloat16").idxmax()).tolist() == [1.5, -2, 3.25]
    table = gpudebug.load(samples / "mindspore/statistic.csv").tensors
    assert (len(table), table["call_id"].nunique()) == (15, 5)
