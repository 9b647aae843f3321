"""What is saved because a replay could not work it out: older arrays, snapshots, random state."""

import io
import pickle
import zlib

import numpy as np
import pytest

from gpudebug.capture.calls import borrowed, watch
from gpudebug.store.calls import ArrayView, Build, Call, Fill, Load, Overwrite
from gpudebug.store.calls.summary import summarize_calls
from tests.support.traced_calls import traced


def steps(run, kind):
    return [step for step in run.log.steps if type(step) is kind]


def snapshots(run):
    return [step.snapshot for step in run.log.steps if getattr(step, "snapshot", "")]


def test_an_older_buffer_is_saved_once_for_all_its_views():
    run = traced(
        "v + v; base[0] = 9; w * v[0, 0]",
        "base = np.arange(12.); v = base.reshape(3, 4).T; w = base[::-2]",
    )
    (load,) = steps(run, Load)
    assert (load.name, load.snapshot) == ("v", "")
    assert run.log.read(load.data).tobytes() == np.arange(12.0).tobytes()
    assert run.log.objects[load.object].layout.strides == (8, 32)
    assert [(view.name, view.delta) for view in steps(run, ArrayView)] == [("base", 0), ("w", 88)]


def test_only_the_used_part_of_a_large_buffer_is_saved():
    run = traced("one + 1; two + 1", "big = np.arange(1e6); one, two = big[500:510], big[505:520]")
    (load,), (fill,) = steps(run, Load), steps(run, Fill)
    assert (load.buffer_nbytes, load.start, load.data.nbytes) == (8_000_000, 4000, 80)
    assert list(run.log.read(fill.data).view(float)) == list(range(510, 520))
    assert [final.name for final in run.log.finals] == ["one", "two"]


@pytest.mark.parametrize(
    "write",
    [
        "memoryview(a)[0] = 7.0",
        "a.data[0] = 7.0",
        "ctypes.c_double.from_address(a.ctypes.data).value = 7",
        "io.BytesIO(struct.pack('d', 7)).readinto(a)",
        "struct.pack_into('d', a, 0, 7)",
        "exec('a[0] = 7')",
        "a.__setitem__(0, 7)",
        "view = memoryview(a); a += 0; view[0] = 7.0",
        "np.apply_along_axis(lambda v: v.put(0, 7), 0, a)",
        "t = threading.Thread(target=a.put, args=(0, 7)); t.start(); t.join()",
    ],
)
@pytest.mark.parametrize("use", ["b = a * 2", ""])
def test_writes_by_untraced_code(write, use):
    run = traced(f"a = np.zeros(2)\n{write}\n{use}", "import ctypes, io, struct, threading")
    (overwrite,) = steps(run, Overwrite)
    assert list(run.log.read(overwrite.data).view(float)) == [7, 0]
    assert summarize_calls(run.trace).snapshots["written by untraced code"] == 1


def test_a_write_between_two_callbacks():
    library = {}
    exec(
        compile(
            "def twice(f, x):\n y = f(x)\n y[0] = 5\n return f(y)", "/site-packages/l.py", "exec"
        ),
        library,
    )
    run = traced(
        "def f(x): return x + 1\nb = twice(f, np.zeros(1))", namespace={"twice": library["twice"]}
    )
    assert snapshots(run) == ["written by untraced code"]


def test_untraced_code_that_only_reads_costs_no_snapshot():
    run = traced(
        "a = np.zeros(9)\nfor i in range(3):\n    a += 1\n    zlib.crc32(a)", "import zlib"
    )
    assert snapshots(run) == []


def test_checking_large_arrays_is_rationed_and_says_so(monkeypatch):
    monkeypatch.setattr(watch, "FREE_BYTES", 2_000_000)
    monkeypatch.setattr(watch, "BYTES_PER_NS", 0)
    run = traced(
        "for i in range(9): big[i]; os.getpid()\nbig.data[0] = 1.",
        "import os; big = np.zeros(100_000)",
    )
    assert "Verify the replay" in run.notes[-1]
    assert snapshots(run) == ["written by untraced code"]


def test_arrays_that_untraced_code_made_or_changed_end_in_their_variables():
    run = traced(
        "new = pickle.loads(data); struct.pack_into('d', old, 0, 7); alias = other",
        "import pickle, struct; old, other, unused = np.zeros(3), np.ones(2), np.ones(2)\n"
        "data = pickle.dumps(np.ones(3))",
    )
    loads = {load.name: load.snapshot for load in steps(run, Load)}
    assert loads == {"old": "written by untraced code", "new": "made by untraced code", "other": ""}
    finals = {final.name: final.crc32 for final in run.log.finals}
    assert finals == {
        name: zlib.crc32(run.namespace[name]) for name in ("old", "new", "alias", "other")
    }


def test_files_are_neither_read_nor_written_again(tmp_path):
    run = traced(
        "np.save(path, np.ones(2)); a = np.load(path); a.tofile(path)\n"
        "m = np.memmap(path, float); m[0] = 3; m.flush()",
        namespace={"path": str(tmp_path / "a.npy")},
    )
    skipped = [call.skipped.split()[0] for call in run.log.calls if call.skipped]
    assert skipped == ["writes", "reads", "writes", "reads", "writes"]
    assert snapshots(run) == ["reads a file"] * 2
    assert {str(thing.type) for thing in run.log.objects.values()} == {"numpy.ndarray"}


def test_older_library_objects_keep_sharing_their_arrays():
    run = traced(
        "m @ x; data[0] = 5",
        "import scipy.sparse as s; m = s.csr_array(np.eye(2)); x = data = m.data",
    )
    (build,) = steps(run, Build)
    assert (build.name, build.snapshot) == ("m", "")
    assert run.log.calls[1].args[0] in build.value.parts


def test_objects_that_hold_the_users_code_are_never_pickled():
    run = traced("f = np.vectorize(lambda x: x + 1); b = f(np.ones(2))")
    assert [call.skipped for call in run.log.calls] == ["a callback", "", "a callback"]
    assert not steps(run, Build)


def test_unseeded_generators_log_their_entropy():
    run = traced("rng = np.random.default_rng(); x = rng.random()")
    (entropy,) = run.log.calls[0].entropy
    assert np.random.default_rng(entropy).random() == run.namespace["x"]


def test_the_global_random_state_is_saved_only_when_a_replay_would_lack_it():
    def saves(source):
        run = traced(source, "import scipy.stats, scipy.special")
        return [str(step.target).rpartition(".")[2] for step in steps(run, Call)]

    assert saves("np.random.seed(1); np.random.rand()") == ["seed", "rand"]
    assert saves("np.random.rand(); np.random.rand()") == ["set_state", "rand", "rand"]
    assert saves("np.random.seed(1); eval('np.random.rand()'); np.random.rand()") == [
        "seed",
        "set_state",
        "rand",
    ]
    assert saves("scipy.special.erf(1); scipy.stats.norm.rvs()") == ["erf", "set_state", "rvs"]


def test_a_generator_that_untraced_code_advanced_is_set_right():
    run = traced("rng = np.random.default_rng(0); eval('rng.random()'); rng.random()")
    names = [step.target.name for step in steps(run, Call)]
    assert names == ["default_rng", "bit_generator.state", "random"]


def test_error_handling_from_earlier_cells_is_logged():
    with np.errstate(divide="raise"):
        (setup,) = steps(traced("pass"), Call)
    assert dict(setup.kwargs)["divide"] == "raise"


def test_an_older_generator_is_saved_with_its_state():
    run = traced("x = rng.random()", "rng = np.random.default_rng()")
    (build,) = steps(run, Build)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, part):
            return np.zeros(4, np.uint32)  # the pool that seeded it

    assert (
        Unpickler(io.BytesIO(run.log.read(build.value.data))).load().random() == run.namespace["x"]
    )


def test_a_draw_that_only_uses_up_a_spare_normal_deviate_is_noticed():
    source = "np.random.seed(1); np.random.normal(); eval('np.random.normal()'); np.random.normal()"
    assert [step.target.name for step in steps(traced(source), Call)][-2:] == [
        "set_state",
        "normal",
    ]


def test_a_final_array_is_checked_a_chunk_at_a_time(monkeypatch):
    monkeypatch.setattr(borrowed, "CHUNK_BYTES", 1000)
    run = traced("b = np.arange(6000.0).reshape(60, 100).T")
    (final,), flat = run.log.finals, run.namespace["b"].ravel()
    assert final.crc32 == zlib.crc32(flat)
    assert list(run.log.read(final.sample).view(float)) == list(flat[:5120:5])
