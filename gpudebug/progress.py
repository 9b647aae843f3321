"""A progress bar that shows only when the work takes a while."""

from typing import Any

from tqdm import tqdm

DELAY_S = 1.0


class Progress(tqdm):  # type: ignore[type-arg]
    """Shows on stderr once the work has taken a while, and goes away when it is done."""

    monitor_interval = 0  # tqdm would leave a thread behind

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.update(delay=DELAY_S, leave=False, unit_scale=options.get("unit") == "B")
        super().__init__(*arguments, **options)
