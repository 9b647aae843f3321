import itertools

import ml_dtypes
import numpy as np
import pytest

import gpudebug
from gpudebug.analysis.tensors.compare import compare_tensors, describe, differs
from gpudebug.analysis.tensors.statistics import host_statistics
from gpudebug.cli import main
from gpudebug.errors import UsageError
from gpudebug.store.tables.tensors import TENSORS
from gpudebug.store.tensors.payload import Payload
from gpudebug.store.trace import Trace
from gpudebug.views.diff import diff
from tests.support.dumps import write_iteration

RNG = np.random.default_rng(0)
X = RNG.standard_normal((40, 30))
both_bases = pytest.mark.parametrize("keep", [True, False], ids=["values", "statistics"])


def run(*calls, keep=True):
    """A capture of `calls`: (op, lineno, inputs, output)."""
    rows, blobs, steps = [], {}, {}
    for call_id, (op, lineno, inputs, output) in enumerate(calls):
        step = next(steps.setdefault((op, lineno), itertools.count()))
        call = {"op": op, "call_id": call_id, "filename": "In[1]", "lineno": lineno, "step": step}
        tensors = [*(("input", slot, a) for slot, a in enumerate(inputs)), ("output", 0, output)]
        for io, slot, values in tensors:
            array, blob = np.asarray(values), str(len(rows)) * keep
            blobs[blob] = lambda array=array: np.frombuffer(array.tobytes(), np.uint8)
            row = call | {"io": io, "slot": slot, "blob": blob}
            row |= Payload(array.dtype.name, array.shape, 0).columns()
            rows.append(row | host_statistics(array)._asdict())
    return Trace(tables={TENSORS.name: TENSORS.build(rows)}, blobs=blobs)


def compare_two(before, after, keep=True, **tolerances):
    runs = (run(("f", 1, [], array), keep=keep) for array in (before, after))
    return compare_tensors(*runs, **tolerances).iloc[0]


def pipeline(dtype, keep, scale=2.0):
    x, weights = X.astype(dtype), X.T.astype(dtype) / dtype(8)
    product = x @ weights
    scaled = product * dtype(scale)
    bent = np.tanh(scaled)
    wide = bent.astype(np.float64)
    return run(
        ("matmul", 1, [x, weights], product),
        ("multiply", 2, [product], scaled),
        ("tanh", 3, [scaled], bent),
        ("astype", 4, [bent], wide),
        ("sum", 5, [wide], wide.sum()),
        keep=keep,
    )


def test_the_measures_agree_with_their_definitions():
    before = RNG.standard_normal((3, 70_000))
    after = np.asfortranarray(before)
    after[1, 69_000] += 0.5
    after[2, 5] *= 3
    row = compare_two(before, after)
    error = abs(after - before)
    assert row["max_abs_error"] == error.max()
    assert row["max_rel_error"] == (error / abs(before)).max()
    cosine = (before * after).sum() / np.linalg.norm(before) / np.linalg.norm(after)
    assert row["cosine"] == pytest.approx(cosine, abs=1e-12) and cosine < 1 - 1e-8
    assert (row["verdict"], row["mismatches"], row["first_index"]) == ("different", 2, (1, 69_000))


@pytest.mark.parametrize("scale", [1e-200, 1e200, 1j])
def test_cosine_of_extreme_and_complex_values(scale):
    row = compare_two(np.array([1.0, 0.0]) * scale, np.array([1.0, 1.0]) * scale)
    assert row["cosine"] == pytest.approx(0.5**0.5)


@both_bases
@pytest.mark.parametrize(
    "dtype, rounding, bug",
    [("f8", 1e-14, 1e-9), ("f4", 1e-6, 1e-4), ("f2", 2e-3, 0.05), (ml_dtypes.bfloat16, 0.01, 0.2)],
)
def test_tolerances_suit_the_dtype_at_any_scale(dtype, rounding, bug, keep):
    for x in (X, X * 1e-3):
        for change, verdict in ((0, "same"), (rounding * 3, "rounding"), (bug, "different")):
            row = compare_two(x.astype(dtype), (x * (1 + change)).astype(dtype), keep)
            assert (row["verdict"], row["basis"]) == (verdict, "values" if keep else "statistics")


def test_an_outlier_hides_no_error_and_integers_must_be_equal():
    assert compare_two(np.float32([1e9, 1, 1]), np.float32([1e9, 1, 1.01]))["mismatches"] == 1
    assert compare_two(np.array([2**62]), np.array([2**62 + 1]))["verdict"] == "different"
    assert compare_two(np.int32([1, 2]), np.int64([1, 2]))["verdict"] == "same"


@both_bases
def test_nan_agrees_only_with_nan(keep):
    odd = np.array([1, np.nan, np.inf])
    assert compare_two(odd, odd, keep)["verdict"] == "same"
    for other in ([1, 2, np.inf], [1, np.nan, -np.inf]):
        row = compare_two(odd, np.array(other), keep, rtol=1e9)
        assert (row["verdict"], row["max_abs_error"]) == ("different", np.inf)


def test_given_tolerances_replace_ours():
    before, after = np.float32([1, 2]), np.float32([1, 2.000001])
    assert compare_two(before, after, rtol=0)["verdict"] == "different"
    assert compare_two(before, after + 1, atol=1.1)["verdict"] == "rounding"
    assert compare_two(before, after * 1.05, rtol=0.1, atol=0)["verdict"] == "rounding"
    with pytest.raises(UsageError, match="rtol must be"):
        compare_two(before, after, rtol=-1)


@both_bases
def test_float16_against_float64(keep):
    table = compare_tensors(pipeline(np.float64, keep), pipeline(np.float16, keep))
    assert set(table["verdict"]) == {"rounding"}
    assert not differs(table)

    table = compare_tensors(pipeline(np.float64, keep), pipeline(np.float16, keep, scale=2.2))
    assert differs(table)
    text = describe(table)
    assert text.startswith("First divergence: output 0 of multiply on In[1] line 2, inputs within")
    assert ("by values" in text, "by statistics" in text) == (keep, not keep)


@pytest.mark.parametrize("axis, keep", [(None, False), (None, True), (0, True)])
def test_rounding_or_a_bug(axis, keep):
    x = RNG.random((200_000, 2), np.float32)
    in_turn = np.cumsum(x, axis)[-1]  # adds one by one, where the other adds pairwise
    pairwise = x.sum() if axis is None else np.ascontiguousarray(x.T).sum(1)

    def described(result):
        runs = (run(("sum", 5, [x], total), keep=keep) for total in (pairwise, result))
        return describe(compare_tensors(*runs))

    text = described(in_turn)
    assert "First difference: output 0 of sum on In[1] line 5, same inputs." in text
    assert "Against float64, both are within rounding" in text
    text = described(x[:-1000].sum(axis))
    assert "First divergence: output 0 of sum on In[1] line 5, same inputs." in text
    assert "Against float64, before is within rounding, and after is off by" in text


def test_a_sum_that_cancels_is_judged_by_its_terms():
    x = RNG.standard_normal(50_000).astype(np.float32)
    x -= x.mean()
    runs = (run(("sum", 1, [x], total)) for total in (x.sum(), np.cumsum(x)[-1]))
    row = compare_tensors(*runs).iloc[1]
    assert row["verdict"] == "rounding" and row["max_rel_error"] > 0.01


def test_runs_align_over_transfers_moved_lines_and_extra_steps():
    def program(prefix, shift, steps, transfers):
        calls = [(f"{prefix}.asarray", 1, [X], X)] * transfers
        for step in range(steps):
            calls += [(f"{prefix}.add", line + shift, [X], X + step * line) for line in (2, 3)]
            calls += [("ndarray.get", 4 + shift, [X], X)] * transfers
        return run(*calls)

    table = compare_tensors(program("numpy", 0, 3, 0), program("cupy", 2, 4, 1))
    outputs = table[table["io"] == "output"]
    extra = outputs[outputs["verdict"] != "same"]
    assert set(extra["verdict"]) == {"only after"}
    assert (len(outputs) - len(extra), len(extra)) == (6, 7)
    assert describe(table).startswith("The tensors that could be compared agree.")


def test_shapes_and_uninitialised_memory():
    assert compare_two(X, X.T)["detail"] == "shape (40, 30) before, (30, 40) after"
    before, after = (run(("empty", 1, [], x)) for x in (X, X + 1))
    rows = after.table(TENSORS).assign(note="uninitialised")
    after = Trace(tables={TENSORS.name: TENSORS.build(rows)}, blobs=after.blobs)
    assert compare_tensors(before, after)["verdict"].tolist() == ["not compared"]
    assert describe(compare_tensors(Trace(), Trace())) == "Neither run has tensors."
    assert set(compare_tensors(before, Trace())["verdict"]) == {"only before"}


def compare_paths(before, after):
    return compare_tensors(gpudebug.load(before)._trace, gpudebug.load(after)._trace)


def test_dumps_match_by_name_then_by_sequence(tmp_path):
    left, right = ("A/ReLU-op0", [X], [X + 1]), ("B/ReLU-op1", [X], [X + 2])
    for step in (0, 1):
        write_iteration(tmp_path / "a", [left, right, ("Mul-op2", [X], [X])], step)
        write_iteration(tmp_path / "b", [right, left, ("Mul-op9", [X], [X + step])], step)
    table = compare_paths(tmp_path / "a", tmp_path / "b")
    assert table["verdict"].tolist() == ["same"] * 11 + ["different"]
    assert "output 0 of Mul (Mul-op2), step 1, same inputs" in describe(table)

    table = compare_paths(tmp_path / "a/rank_0/Net/0/0", tmp_path / "b/rank_0/Net/0/1")
    assert table["verdict"].tolist() == ["same"] * 5 + ["different"]


def test_plain_arrays_match_by_name_and_two_files_with_each_other(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=X + 1, text=np.array(["a"]), old=X)
    np.savez(tmp_path / "b.npz", y=X + 1, x=X, text=np.array(["b"]), new=X)
    table = compare_paths(tmp_path / "a.npz", tmp_path / "b.npz")
    assert dict(zip(table["op"], table["verdict"], strict=True)) == {
        "x": "same",
        "y": "same",
        "text": "different",
        "old": "only before",
        "new": "only after",
    }
    np.save(tmp_path / "cpu.npy", X)
    np.save(tmp_path / "gpu.npy", X.astype(np.float32))
    table = compare_paths(tmp_path / "cpu.npy", tmp_path / "gpu.npy")
    assert table["verdict"].tolist() == ["rounding"]


def test_a_call_that_magnifies_rounding_is_told_from_a_wrong_one():
    def reciprocal(x):
        return run(("reciprocal", 1, [x], 1 / x), ("gt", 2, [x], x > 1.1e-6))

    table = compare_tensors(
        reciprocal(np.float32([1, 2, 1e-6])), reciprocal(np.float32([1, 2, 2e-6]))
    )
    assert table["verdict"].tolist() == ["rounding", "different"] * 2
    assert "it magnifies its inputs' rounding" in describe(table)
    assert "enough to tip a comparison" in describe(table.iloc[2:])


def attention(x, scale):
    for _ in range(2):
        scores = x @ x.T / 30
        scores -= scores.max(axis=1, keepdims=True)
        weights = np.exp(scores)
        x = x + weights / weights.sum(axis=1, keepdims=True) @ x * scale
    return x.sum()


def recorded(x, scale, **options):
    with gpudebug.record(tensors=True, **options) as rec:
        attention(x, scale)
    return rec


@both_bases
def test_recordings_in_float16_and_float64_through_the_command(tmp_path, capsys, keep):
    for name, dtype, scale in (("wide", "f8", 0.5), ("half", "f2", 0.5), ("wrong", "f2", 0.55)):
        recorded(X.astype(dtype), scale, keep_all=keep).save(tmp_path / name)
    main(["diff", str(tmp_path / "wide"), str(tmp_path / "half")])
    assert "could be compared agree within rounding." in capsys.readouterr().out
    main(["diff", str(tmp_path / "wide"), str(tmp_path / "wrong")])
    assert "First divergence: output 0 of mul on test_compare.py" in capsys.readouterr().out


@pytest.mark.parametrize("format", ["npz", "dumpdata"])
def test_a_recording_agrees_with_its_own_export(tmp_path, format):
    rec = recorded(X, 0.5, keep_all=True)
    rec.export(tmp_path / "out.npz", format)
    table = gpudebug.diff(rec, tmp_path / "out.npz").tensors
    assert table["verdict"].tolist() == ["same"] * len(rec.tensors)


@both_bases
def test_cupy_against_numpy(cp, computing, keep):
    x = X.astype(np.float32)
    large = RNG.random((300_000, 4), np.float32)

    def program(xp, scale):
        attention(xp.asarray(x), scale)
        values = xp.asarray(large)
        return values.sum(axis=0), values.sum()

    def record(xp, scale=0.5):
        with gpudebug.record(tensors=True, keep_all=keep) as rec:
            program(xp, scale)
        return rec

    host = record(np)
    table = gpudebug.diff(host, record(cp)).tensors
    assert not differs(table), describe(table)
    computed = table[(table["op"] != "asarray") & (table["io"] == "output")]
    assert set(computed["verdict"]) <= {"same", "rounding"}, computed.to_string()
    assert "First divergence: output 0 of mul" in str(gpudebug.diff(host, record(cp, 0.501)))


def test_the_calls_of_cupy_and_numpy_pair_up(cp):
    def program(xp):
        x = xp.asarray(X)
        for _ in range(2):
            x = xp.exp(-x.T * x.T)
            x -= x.sum()

    runs = []
    for xp in (np, cp):
        with gpudebug.record(tensors=True) as rec:
            program(xp)
        runs.append(rec)
    table = gpudebug.diff(*runs).tensors.query("op != 'asarray'")
    assert len(table) > 20
    assert table[["label_before", "label_after"]].notna().all(axis=None), table.to_string()


def swapped(array):
    flat = array.ravel().copy()
    flat[[3, -5]] = flat[[-5, 3]]
    return flat.reshape(array.shape)


REORDERINGS = {
    "permutation": lambda a: np.random.default_rng(1).permutation(a.ravel()).reshape(a.shape),
    "rows rolled": lambda a: np.roll(a, 1, 0),
    "both axes rolled": lambda a: np.roll(a, (256, -256), (0, 1)),
    "reversed": lambda a: a[::-1, ::-1],
    "transposed": lambda a: a.T,
    "two swapped": swapped,
}


@pytest.mark.parametrize("dtype", ["f8", "f4", "c8", "i8", "u1", "?"])
@pytest.mark.parametrize("reorder", REORDERINGS.values(), ids=REORDERINGS)
def test_values_that_changed_places_differ_without_being_kept(reorder, dtype):
    values = np.random.default_rng(0).uniform(0, 3, (512, 512))
    values.flat[[3, -5]] = 0, 2
    values = (values > 1.5 if dtype == "?" else values).astype(dtype)
    row = compare_two(values, reorder(values), keep=False)
    assert (row.verdict, row.basis) == ("different", "statistics")
    assert 0 < row.max_abs_error <= 3


@pytest.mark.parametrize(
    ("before", "after"),
    [([0, np.nan], [np.nan, 0]), ([np.inf, 0], [0, np.inf]), ([1j, 2], [-1j, 2])],
)
def test_other_changes_that_keep_the_statistics(before, after):
    assert compare_two(np.array(before), np.array(after), keep=False).verdict == "different"


@pytest.mark.parametrize("shape", [(1,), (2,), (5, 7), (300, 400)])
def test_neither_layout_nor_rounding_is_taken_for_a_change_of_order(shape):
    for seed in range(20):
        random = np.random.default_rng(seed)
        values = random.normal(seed % 3, 1, shape)
        assert compare_two(values, np.asfortranarray(values), keep=False).verdict == "same"
        for dtype in ("f4", "f2", ml_dtypes.bfloat16):
            assert compare_two(values, values.astype(dtype), keep=False).verdict != "different"
        at_the_limit = values * (1 + 1e-11 * random.choice([-1, 1], shape))
        assert compare_two(values, at_the_limit, keep=False).verdict == "rounding"


def test_two_shuffles_of_a_real_run_differ(cp, computing):
    def program(xp, axis):
        return xp.roll(xp.asarray(X), 1, axis)

    def record(xp, axis):
        with gpudebug.record(tensors=True) as rec:
            program(xp, axis)
        return rec

    assert set(gpudebug.diff(record(np, 0), record(cp, 0)).tensors["verdict"]) == {"same"}
    assert str(gpudebug.diff(record(np, 0), record(cp, 1))).startswith(
        "First divergence: output 0 of roll"
    )


def test_without_a_checksum_only_the_statistics_are_said_to_agree():
    old, new = (run(("f", 1, [], array), keep=False) for array in (X, X[::-1]))
    old.tables["tensors"] = old.stored_table("tensors").drop_columns("checksum")
    said = describe(compare_tensors(old, new))
    assert said.startswith("The statistics of the tensors agree. Only statistics were compared")


def test_statistics_do_not_vouch_for_values_beside_an_outlier():
    masked = (np.append(values, -1e9).astype("f4") for values in (X, X[::-1]))
    said = describe(compare_tensors(*(run(("f", 1, [], a), keep=False) for a in masked)))
    assert said.startswith("The statistics of the tensors agree within rounding. The values of 1")


def test_the_order_of_integers_that_are_too_large_for_the_checksum_is_not_vouched_for():
    ids = np.arange(1000) + 2**60
    said = describe(compare_tensors(*(run(("f", 1, [], a), keep=False) for a in (ids, ids[::-1]))))
    assert "values may have changed places" in said


def diff_of(program, *arguments, **options):
    recordings = []
    for argument in arguments:
        with gpudebug.record(tensors=True, **options) as rec:
            program(argument)
        recordings.append(rec)
    return gpudebug.diff(*recordings)


@pytest.mark.parametrize(
    ("keys", "detail"),
    [
        (((1, 2), (2, 1)), "written to [1, 2] before, [2, 1] after"),
        ((np.int64(0), -1), "written to [0, 0:4] before, [3, 0:4] after"),
        ((np.s_[..., ::2], np.s_[:, 1::2]), "written to [0:4, 0:4:2] before, [0:4, 1:4:2] after"),
        ((np.s_[-1, None], np.s_[3:, ...]), None),
        (([0, 1], [1, 0]), None),
    ],
)
def test_the_same_values_written_to_another_place_differ(keys, detail):
    def program(key):
        np.zeros((4, 4))[key] = 1

    last = diff_of(program, *keys).tensors.iloc[-1]
    assert (last.verdict, last.detail) == (("different", detail) if detail else ("same", ""))


def test_an_agreement_names_the_results_that_have_no_statistics():
    import scipy.sparse

    def program(shift):
        with np.errstate(all="ignore"):
            np.random.default_rng(0).random(2)
        np.roll(np.arange(5).astype("M8[D]"), shift)
        scipy.sparse.eye_array(3)
        scipy.sparse.dok_array((3, shift))

    text = str(diff_of(program, 1, 2))
    assert text.startswith("The tensors that could be compared agree.")
    assert "have no statistics: dtype datetime64[D], dok_array." in text


def test_runs_are_compared_past_the_cap_on_calls():
    def program(shift):
        for step in range(8):
            np.roll(X, shift * (step > 5))

    text = str(diff_of(program, 1, 2, max_calls=4))
    assert text.startswith("First divergence: output 0 of roll") and "step 6" in text


def test_a_gap_in_one_run_is_named_with_its_side():
    whole, cut = run(("f", 1, [], X)), run(("f", 1, [], X))
    assert str(diff(whole, whole)).startswith("The tensors agree.")
    assert "Not compared" not in str(diff(whole, whole))
    cut.meta["dropped_events"] = 7
    assert "After: The recording lacks 7 events" in str(diff(whole, cut))
