"""Programs that were not written with the tracer in mind must replay bit for bit."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from tests.support import docstrings, sameness
from tests.support.random_programs import HARD_NAMES, NAMES, random_program

# Each takes seconds. The benchmark replays them, and every other example.
SLOW = {f"numpy.{name}" for name in ("cumsum", "cumulative_sum", "einsum", "shares_memory")}
SLOW |= {"numpy.from_dlpack", "scipy.integrate.nquad", "scipy.integrate.tplquad"}
SLOW |= {"scipy.interpolate.griddata", "scipy.linalg.clarkson_woodruff_transform"}
SLOW |= {"scipy.linalg.get_lapack_funcs", "scipy.linalg.matmul_toeplitz"}


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(replay, seed):
    before, source = random_program(seed)
    done = replay(source, before)
    assert done.run.error is None
    assert done.written.snapshots == 0
    found, original = done.variables(), done.run.namespace
    finals = [final.name for final in done.run.log.finals if final.name in NAMES]
    for name in finals:
        assert found[name].tobytes() == original[name].tobytes()
        for other in finals:
            shared = np.shares_memory(original[name], original[other])
            assert np.shares_memory(found[name], found[other]) == shared


@pytest.mark.parametrize("seed", range(16))
def test_no_hard_program_is_wrongly_verified(replay, export, seed):
    before, source = random_program(seed, hard=True)
    done = replay(source, before, expect=None)
    original, names = done.run.namespace, NAMES + HARD_NAMES
    assert done.run.error is None and done.verdict.reproduced, f"{source}\n{done.written}"

    untouched = {}
    exec(before, untouched)
    # The replay may lack a variable only if the cell left it as it was.
    found = {name: untouched[name] for name in names if name in untouched} | done.variables()
    assert not sameness.mismatches(original, found, names), source

    finals = [final.name for final in done.run.log.finals if final.name in names]
    target = finals[seed % len(finals)]
    reduced = export(done.run.trace, "reduced.py", reduce=target)
    is_only_a_snapshot = reduced.verdict.status == "undecided" and reduced.verdict.unchecked
    assert reduced.verdict.reproduced or is_only_a_snapshot, f"{source}\n{reduced}"
    assert not sameness.mismatches(original, sameness.variables_of(reduced.path), [target]), source


@pytest.mark.examples
@pytest.mark.timeout(900)
def test_docstring_examples(tmp_path):
    # In a process of its own: the examples change NumPy's global settings.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        tally = fresh.submit(docstrings.replay_examples, tmp_path, every=3, skip=SLOW).result()
    assert not tally.wrong, "\n".join(f"{name}: {text}" for name, text in tally.wrong.items())
    assert len(tally.exact) >= 300
    assert len(tally.with_snapshots) <= 0.05 * len(tally.exact)
    assert len(tally.uninitialised) <= 0.01 * len(tally.exact)
