import numpy as np

import gpudebug
from gpudebug.analysis.tensors.nonfinite import answer
from tests.support.dumps import STAMP, container
from tests.support.findings import only

INF, NAN = np.inf, np.nan


def write(folder, *operators):
    """Each is its type, inputs and outputs."""
    for number, (op, *groups) in enumerate(operators):
        inputs, outputs = ([np.array(each, np.float16) for each in group] for group in groups)
        path = folder / f"{op}.Default_{op}-op{number}.{number}.1.{STAMP + number}"
        path.write_bytes(container(f"Default/{op}-op{number}", inputs, outputs))
    return gpudebug.load(folder)


def test_the_chain_from_an_overflow_to_a_nan(tmp_path):
    rec = write(
        tmp_path,
        ("Exp", [[0, 20]], [[1, INF]]),
        ("Mul", [[1, INF], [2]], [[2, INF]]),
        ("Sub", [[2, INF], [1, INF]], [[1, NAN]]),
        ("Abs", [[1, NAN]], [[1, NAN]]),
    )
    row = rec.first_nonfinite()
    assert (row.op, row.io, row.first_index, row.input_values) == ("Exp", "output", (1,), (20,))
    nan = only(rec, "nan", "First NaN: `Sub` in Default/Sub-op2, from inf - inf.")
    assert nan.op == "Sub" and "It was passed on by `Mul`" in nan.message
    assert set(rec.tensors["step"][rec.tensors["call_id"] == nan.call_id]) == {nan.step}
    assert gpudebug.load(rec.save(tmp_path / "saved")).first_nonfinite().name == row.name


def test_a_mask_raises_no_alarm(tmp_path):
    rec = write(
        tmp_path,
        ("Add", [[1, 2], [0, -INF]], [[1, -INF]]),
        ("Softmax", [[1, -INF]], [[1, 0]]),
    )
    assert rec.first_nonfinite() is None


def test_a_nan_that_came_in(tmp_path):
    rec = write(tmp_path, ("Add", [[1, 2], [0, NAN]], [[1, NAN]]), ("Neg", [[1, NAN]], [[-1, NAN]]))
    row = rec.first_nonfinite()
    assert (row.op, row.io, row.slot) == ("Add", "input", 1)
    assert only(rec, "nan", "NaN came in with an input").severity == "warning"


def test_outputs_only(tmp_path):
    rec = write(tmp_path, ("Abs", [], [[1]]), ("Exp", [], [[INF]]), ("Neg", [], [[-INF]]))
    assert rec.first_nonfinite().op == "Exp"
    assert "Its inputs were not dumped" in rec.report()


def test_a_plain_array_file(tmp_path):
    np.savez(tmp_path / "arrays.npz", clean=np.ones(2), weights=np.array([[1, 2], [NAN, 4]]))
    row = gpudebug.load(tmp_path / "arrays.npz").first_nonfinite()
    assert (row.op, row.first_index) == ("weights", (1, 0))


def test_a_report_reads_only_so_much(tmp_path, monkeypatch):
    monkeypatch.setattr(answer, "REPORT_TENSORS", 4)
    rec = write(tmp_path, *[("Abs", [[1]], [[1]])] * 5, ("Sqrt", [[-1]], [[NAN]]))
    assert (
        only(rec, "not_checked", "Only the first 4 of 12 tensors were searched").severity == "note"
    )
    assert rec.first_nonfinite().op == "Sqrt"


def test_mindspore_sample(samples):
    row = gpudebug.load(samples / "mindspore" / "dump_tinynet").first_nonfinite()
    assert (row.op, row.io, row.slot, row.step) == ("Log", "output", 0, 1)
    assert (row.nan_count, row.neginf_count) == (1, 1)
