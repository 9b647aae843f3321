"""How many of the examples in scikit-image's and scikit-learn's docstrings replay in full.

Each replay that is verified is run once more and compared with the original, array by array.
Arguments narrow the run to the examples whose names start with one of them.
"""

import pkgutil
import sys
import tempfile
from collections import defaultdict
from inspect import ismodule
from pathlib import Path

from benchmarks.harness import print_row
from gpudebug.replay.export import export_replay
from tests.support import docstrings, sameness
from tests.support.traced_calls import traced

SKIMAGE = """color draw exposure feature filters filters.rank graph measure metrics morphology
    registration restoration segmentation transform util"""
SKLEARN = """calibration cluster compose covariance cross_decomposition datasets decomposition
    discriminant_analysis dummy ensemble feature_extraction feature_extraction.text
    feature_selection gaussian_process impute inspection isotonic kernel_approximation kernel_ridge
    linear_model manifold metrics metrics.pairwise mixture model_selection multiclass multioutput
    naive_bayes neighbors neural_network pipeline preprocessing random_projection semi_supervised
    svm tree utils"""
MODULES = [f"skimage.{x}" for x in SKIMAGE.split()] + [f"sklearn.{x}" for x in SKLEARN.split()]

WHOLE, WRONG, UNUSABLE = "replayed in full", "wrongly verified", "not counted"


def judge(name: str, source: str, folder: Path) -> tuple[str, str]:
    """The outcome of one example, and why."""
    # A doctest can use what its module defines or imports.
    home = vars(sys.modules[pkgutil.resolve_name(name).__module__])
    given = {key: value for key, value in home.items() if callable(value) or ismodule(value)}
    run = traced(source, namespace=given)
    if run.error is not None:
        if docstrings.fails_untraced(source, given):
            return UNUSABLE, "it fails untraced"
        return "fails only when traced", repr(run.error)
    names = [k for k, v in run.namespace.items() if k[:2] != "__" and v is not given.get(k)]
    has_arrays = any(any(sameness.arrays_in(run.namespace[key])) for key in names)
    if not run.log.calls:
        return ("left out", "no call was traced") if has_arrays else (UNUSABLE, "no arrays")
    written = export_replay(run.trace, folder / f"{name.replace('.', '_')}.py", verify=True)
    verdict = written.verdict
    assert verdict is not None
    if verdict.status == "undecided" and not has_arrays:
        return UNUSABLE, "no arrays"
    if verdict.status != "same results":
        return verdict.status, verdict.text
    if wrong := sameness.mismatches(run.namespace, sameness.variables_of(written.path), names):
        return WRONG, ", ".join(wrong[:5])
    if written.snapshots or any(call.skipped for call in run.log.calls):
        return "left out", " ".join(written.summary.splitlines()[1:-1])
    return WHOLE, ""


def main(prefixes: tuple[str, ...]) -> None:
    outcomes = defaultdict(list)
    examples = [
        (name, source)
        for name, source in docstrings.examples(MODULES)
        if name.startswith(prefixes or "") and callable(pkgutil.resolve_name(name))
    ]
    with tempfile.TemporaryDirectory() as folder, docstrings.replaying(Path(folder), MODULES):
        for name, source in examples:
            outcome, why = judge(name, source, Path(folder))
            outcomes[outcome].append(name)
            if outcome != WHOLE:
                print(f"{name}: {outcome}: {why}", file=sys.stderr, flush=True)
    counted = len(examples) - len(outcomes[UNUSABLE])
    what = "Examples verified with no computation left out"
    print_row(what, len(outcomes[WHOLE]), "of", counted, "examples", at_least=0.85)
    print_row("Wrongly verified", len(outcomes[WRONG]), "of", counted, "examples", at_most=0)
    print(", ".join(f"{outcome}: {len(names)}" for outcome, names in outcomes.items()))


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))
