"""Gives CuPy's cached memory back, without making a context on a device that has none.

Any CUDA call that frees makes a context on the calling thread's device, and so does setting a
device, even to go back to it. Work for another device therefore gets a thread of its own.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from gpudebug.heap import cuda_driver, inert
from gpudebug.libraries.cupy import pools


def clear_plan_caches(plan_caches: list[Any]) -> None:
    """Empties the list too, so that it keeps no cache alive."""
    while plan_caches:
        cache = plan_caches.pop()
        _run_on(_devices_of_plans(cache), cache.clear)


def return_idle_blocks(memory_pools: list[Any]) -> None:
    device_pools = pools.cupy_pools(memory_pools)
    in_use = {pool.device for pool in device_pools if pool.reserved_bytes}
    in_use |= cuda_driver.devices_with_context()
    for pool in device_pools:
        if pool.reserved_bytes > pool.used_bytes:
            _run_on({pool.device}, pool.pool.free_all_blocks)
    for get_pinned_pool in inert.loaded("cupy", "get_default_pinned_memory_pool"):
        if get_pinned_pool().n_free_blocks():
            _run_on(in_use, get_pinned_pool().free_all_blocks)
    with suppress(RuntimeError):  # a pool that stays full is reported as such
        # Making an async pool gives every device a context.
        if (async_pool := pools.current_async_pool()) is not None:
            async_pool.free_all_blocks()


def _devices_of_plans(cache: Any) -> set[str]:
    """A plan for several devices has a list of work areas, and an empty plan has none."""
    areas = [node.plan.work_area for _, node in cache]
    pointers = [each for area in areas for each in (area if isinstance(area, list) else [area])]
    return {f"cuda:{pointer.device_id}" for pointer in pointers if pointer is not None}


def _run_on(devices: set[str], work: Callable[[], None]) -> None:
    """On any one of `devices`. With none to choose from, on the current one."""
    if not devices or pools.current_device() in devices:
        work()
        return

    def run_there() -> None:
        with suppress(RuntimeError):  # after a sticky error, nothing can be returned
            sys.modules["cupy"].cuda.runtime.setDevice(int(min(devices).partition(":")[2]))
            work()

    with ThreadPoolExecutor(1, "gpudebug-release") as thread:
        thread.submit(run_there).result()
