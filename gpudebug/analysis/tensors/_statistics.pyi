from typing import Any

from numpy.typing import NDArray

def measure(
    array: NDArray[Any], kind: int, table: bytes, /
) -> tuple[float, float, float, float, int, int, int, int, int, int, float]: ...
