"""A progress bar that shows only when the work takes a while."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
DELAY_S = 1.0


def progress(items: Iterable[T], what: str, unit: str) -> Iterable[T]:
    return tqdm(items, what, unit=f" {unit}", delay=DELAY_S, leave=False)
