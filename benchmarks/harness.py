"""Times two things in turn and prints their ratio beside its goal."""

import time
from collections.abc import Callable
from functools import partial


def best_of(*measures: Callable[[], float], rounds: int) -> list[float]:
    """Each one's least result. They take turns, so that other load slows them all."""
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [min(each) for each in zip(*results, strict=True)]


def best_seconds(*candidates: Callable[[], object], rounds: int = 5) -> list[float]:
    """Each candidate's shortest time."""
    return best_of(*(partial(_seconds, each) for each in candidates), rounds=rounds)


def _seconds(candidate: Callable[[], object]) -> float:
    start = time.perf_counter()
    candidate()
    return time.perf_counter() - start


def print_row(
    what: str,
    ours: float,
    peer_name: str,
    peer: float,
    unit: str,
    *,
    at_most: float | None = None,
    at_least: float | None = None,
) -> None:
    """The goal, if there is one, bounds `ours / peer`."""
    ratio, goal = ours / peer, ""
    if at_most is not None:
        goal = f"  (at most {at_most:.3g}x: {'met' if ratio <= at_most else 'MISSED'})"
    if at_least is not None:
        goal = f"  (at least {at_least:.3g}x: {'met' if ratio >= at_least else 'MISSED'})"
    print(
        f"{what}: {ours:,.4g} {unit}; {peer_name} {peer:,.4g} {unit}; {ratio:.3g}x{goal}",
        flush=True,
    )
