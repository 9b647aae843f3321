"""The files of a job's ranks. Here one process plays each rank in turn."""

import contextlib
import shutil
import signal

import numpy as np
import pytest

import gpudebug
from gpudebug.analysis.ranks import name_ranks
from gpudebug.cli import main
from gpudebug.errors import FormatError, UsageError
from gpudebug.store import archive
from gpudebug.store.tables.endings import DEATHS
from gpudebug.store.tables.training import BAD_STEPS
from tests.support.findings import alarms, only
from tests.support.subprocesses import run_cli, start_python
from tests.support.traces import make_trace

pytestmark = pytest.mark.examples


@pytest.fixture
def play(monkeypatch, tmp_path):
    def play_(rank, work, size=3, name="run.gpudebug", environment=(), **options):
        for variable, value in {"RANK": rank, "WORLD_SIZE": size, **dict(environment)}.items():
            monkeypatch.setenv(variable, str(value))
        with (
            contextlib.suppress(ValueError),
            gpudebug.record(save=tmp_path / name, training=True, **options),
        ):
            work(rank)
        return tmp_path / name

    return play_


def allocate(rank):
    gpudebug.set_vital("Job", "rank", rank)
    return np.empty(1000 * (rank + 1), "u1")


def names_in(folder):
    return sorted(file.name for file in folder.glob("*.gpudebug"))


def test_each_rank_writes_a_file_and_they_open_as_one(play, tmp_path):
    [path] = {play(rank, allocate) for rank in (2, 0, 1)}
    assert names_in(tmp_path) == ["run.gpudebug", "run.rank1.gpudebug", "run.rank2.gpudebug"]
    (tmp_path / "copy").mkdir()
    copy = gpudebug.load(path).save(tmp_path / "copy/all.gpudebug")
    for rec in map(gpudebug.load, (path, tmp_path, copy)):
        peaks = rec.summary().set_index("worker")["peak_bytes"].to_dict()
        assert peaks == {"rank 0": 1000, "rank 1": 2000, "rank 2": 3000}
        assert rec.vitals.query("name == 'Job'")["worker"].tolist() == [
            f"rank {rank}" for rank in (2, 0, 1)
        ]
        assert alarms(rec) == [] and "all 3 ranks" in rec.report()
    assert "only rank 2 of" in gpudebug.load(tmp_path / "run.rank2.gpudebug").report()
    with pytest.raises(UsageError, match="would overwrite"):
        gpudebug.load(path).save(tmp_path / "run.rank1.gpudebug")
    path.unlink()
    assert "only ranks 1, 2 of" in gpudebug.load(path).report()


def test_calls_and_tensors_are_those_of_the_rank_that_went_wrong_first(play, tmp_path, capsys):
    def divide(rank):
        with np.errstate(all="ignore"):
            ratio = np.zeros(rank + 1) / np.full(rank + 1, float(rank == 0))
        gpudebug.set_vital("Job", "ratio", float(ratio.sum()))

    [path] = {play(rank, divide, tensors=True, keep="divide") for rank in (0, 2, 1)}
    for rec in (gpudebug.load(path), gpudebug.load(gpudebug.load(path).save(tmp_path / "all"))):
        first = rec.findings.iloc[0]
        assert first["message"].startswith("Rank 2 went wrong first.") and first["kind"] == "nan"
        assert "Rank 1 followed." in first["message"]
        assert alarms(rec).count(("error", "nan")) == 1
        assert np.isnan(rec.tensor(rec.first_nonfinite().name)).tolist() == [True] * 3
    assert main(["report", str(path), "--fail-on", "error"]) == 3
    assert "Rank 2 went wrong first" in capsys.readouterr().err
    assert main(["replay", str(path), str(tmp_path / "replay.py")]) == 0
    for name in ("trace.json", "log.csv"):
        assert main(["export", str(path), str(tmp_path / name)]) == 0


def test_a_rank_whose_nan_only_came_in_is_not_the_first_whatever_its_clock_says(play):
    received = np.full(3, np.nan)

    def work(rank):
        with np.errstate(all="ignore"):
            loss = np.zeros(3) / 0 if rank else received * 2
        gpudebug.set_vital("Job", "loss", float(loss.sum()))

    [path] = {play(rank, work, size=2, tensors=True) for rank in (0, 1)}
    assert gpudebug.load(path).findings["message"][0].startswith("Rank 1 went wrong first.")


def test_files_of_another_job_or_attempt_stay_apart(play, tmp_path):
    for rank in range(3):
        play(rank, allocate, environment={"TORCHELASTIC_RUN_ID": "earlier"})
    for rank in range(2):
        path = play(rank, allocate, environment={"TORCHELASTIC_RUN_ID": "later"})
    assert "only ranks 0, 1 of" in gpudebug.load(path).report()
    play(1, allocate, environment={"TORCHELASTIC_RESTART_COUNT": 1})
    assert "run.restart1.rank1.gpudebug" in names_in(tmp_path)
    with pytest.raises(FormatError, match="several jobs"):
        gpudebug.load(tmp_path)
    play(0, allocate, size=1)
    assert gpudebug.load(path).summary()["worker"].tolist() == [""]


@pytest.mark.parametrize(
    ("rank", "size", "name"),
    [(1, 2, "rank1.gpudebug"), (5, 2, "a.gpudebug"), ("x", "", "a.gpudebug")],
)
def test_a_name_stays_if_it_has_the_rank_or_there_is_none(play, tmp_path, rank, size, name):
    play(rank, lambda _: None, size, name)
    assert names_in(tmp_path) == [name]


def test_a_damaged_rank_leaves_the_others_readable(play, tmp_path):
    [path] = {play(rank, allocate) for rank in range(3)}
    (tmp_path / "run.rank1.gpudebug").write_bytes(b"PK")
    rec = gpudebug.load(path)
    assert "run.rank1.gpudebug is damaged" in only(rec, "lost_data")["message"]
    assert rec.summary()["worker"].tolist() == ["rank 0", "rank 2"]


def test_a_killed_rank_is_read_from_the_cache(play, tmp_path, monkeypatch):
    def fail(rank):
        raise ValueError("a bad shard")

    path = play(1, fail, size=2)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("GPUDEBUG_CACHE_DIR", str(tmp_path / "elsewhere"))
    killed = start_python(f"""
        import gpudebug, numpy, signal
        with gpudebug.record(save={str(path)!r}, training=True):
            kept = numpy.empty(7000, "u1")
            signal.raise_signal(signal.SIGTERM)""")
    assert killed.returncode == -signal.SIGTERM
    rec = gpudebug.load(path)
    message = only(rec, "exception")["message"]
    assert message.startswith("Rank 1 went wrong first. Ended by ValueError")
    assert "Rank 0 then got a signal to stop, at script.py line 5" in message
    assert alarms(rec) == [("error", "exception")] and 7000 in set(rec.summary()["end_bytes"])
    shutil.rmtree(tmp_path / "elsewhere")
    assert only(gpudebug.load(path), "lost_data")["message"].startswith("Rank 0: Its recording")


def test_a_rank_that_is_told_to_stop_while_it_saves_does_so_afterwards(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    (tmp_path / "job.py").write_text(
        "import signal; from gpudebug.store import archive; save = archive.save\n"
        "archive.save = lambda *given: signal.raise_signal(signal.SIGTERM) or save(*given)"
    )
    assert run_cli("run", "job.py", cwd=tmp_path).returncode == -15
    assert archive.read(tmp_path / "job.rank1.gpudebug").meta["status"] == "ok"


def ending(rank, how, at_ns):
    meta = {"rank": rank, "world_size": 3, "started_ns": 0, "duration_ns": at_ns}
    if how.startswith("SIG"):
        deaths = {DEATHS.name: DEATHS.build([{"cause": how, "at_death": True}])}
        return make_trace([], tables=deaths, status="unfinished", **meta)
    kind, _, message = how.partition(": ")
    return make_trace([], status="error", error={"type": kind, "message": message}, **meta)


@pytest.mark.parametrize(
    ("endings", "opening", "count"),
    [
        (
            ["RuntimeError: gloo/pair.cc: Connection closed", "SIGTERM", "KeyError: 1"],
            "Rank 2 w",
            1,
        ),
        (["DistBackendError: timeout", "SIGSEGV", "SIGTERM"], "Rank 1 went", 1),
        (["KeyError: 1", "SIGSEGV", "SIGTERM"], "Rank 0 went", 2),
        (["SIGTERM"] * 3, "All ranks: In[1] did not finish", 1),
    ],
)
def test_a_rank_that_was_stopped_or_lost_its_peer_is_not_blamed(tmp_path, endings, opening, count):
    for rank, how in enumerate(endings):
        name = f"run.rank{rank}.gpudebug" if rank else "run.gpudebug"
        archive.save(ending(rank, how, at_ns=rank + 1), tmp_path / name)
    rec = gpudebug.load(tmp_path / "run.gpudebug")
    assert rec.findings["message"][0].startswith(opening) and len(alarms(rec)) == count


def test_no_rank_is_blamed_for_a_gradient_that_none_can_make_again(tmp_path):
    def save(rank, step=5, rerun="It did not fit."):
        bad = {"step": step, "phase": "backward", "kind": "NaN", "rerun": rerun}
        trace = make_trace([], tables={BAD_STEPS.name: BAD_STEPS.build([bad])}, rank=rank)
        archive.save(trace, tmp_path / f"run{f'.rank{rank}' * bool(rank)}.gpudebug")
        return gpudebug.load(tmp_path / "run.gpudebug").findings["message"][0]

    save(0)
    assert save(1).startswith("All ranks went wrong in the same step, and none is known")
    assert save(2, rerun="reproduced").startswith("Rank 2 went wrong first.")
    assert save(3, step=4).startswith("Rank 3 went wrong first.")


def test_many_ranks_are_named_briefly():
    assert name_ranks([7, 0, 1, 3, 4, 5]) == "ranks 0, 1, 3-5, 7"
    assert name_ranks(range(0, 1000, 2)).endswith("14, ...")


def test_without_training_a_rank_saves_to_the_very_path_that_it_is_given(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    (tmp_path / "job.py").write_text("")
    with gpudebug.record(save=tmp_path / "a.gpudebug"):
        pass
    assert run_cli("run", "-o", "b.gpudebug", "job.py", cwd=tmp_path).returncode == 0
    assert sorted(path.name for path in tmp_path.glob("*.gpudebug")) == ["a.gpudebug", "b.gpudebug"]
