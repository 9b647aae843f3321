"""The state outside a call's arguments that its result depends on: randomness and autocast."""

import ctypes
import functools
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from gpudebug.libraries.torch.objects import user_variables

Autocast = tuple[tuple[str, Any], ...]  # the types of device that have it on, with their dtypes
_MT_BYTES = 625 * 4  # the words of a Mersenne Twister, and its position
_DEVICE_TYPES = ("cpu", "cuda")


def random_state(gpus: Iterable[int], with_pythons: bool = True) -> dict[str, Any]:
    """The `gpus` must be in use already. A GPU's generator is on the host, so nothing waits."""
    state = {"torch": torch.get_rng_state()}
    state |= {f"cuda:{gpu}": torch.cuda.default_generators[gpu].get_state() for gpu in gpus}
    if with_pythons:
        state["python"] = random.getstate()
        numpys = sys.modules.get("numpy.random")
        if numpys and type(generator := numpys.get_bit_generator()) is numpys.MT19937:
            state["numpy"] = _numpys_state(
                ctypes.string_at(generator.ctypes.state_address, _MT_BYTES)
            )
    return state


@functools.lru_cache(maxsize=1)
def _numpys_state(fingerprint: bytes) -> Any:
    """Asking takes long, and most steps draw nothing from NumPy."""
    return sys.modules["numpy.random"].get_state()


@contextmanager
def random_state_kept(gpus: Iterable[int]) -> Iterator[None]:
    _numpys_state.cache_clear()  # the fingerprint leaves out a spare normal deviate
    with ExitStack() as stack:
        stack.callback(set_random_state, random_state(gpus))
        for _, each in user_variables():
            if type(each) is random.Random:
                stack.callback(each.setstate, each.getstate())
            elif type(each) is np.random.RandomState:
                stack.callback(each.set_state, each.get_state(legacy=False))
            elif type(each) is np.random.Generator:
                stack.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
        yield


def set_random_state(state: dict[str, Any]) -> None:
    for name, value in state.items():
        if name == "torch":
            torch.set_rng_state(value)
        elif name == "python":
            random.setstate(value)
        elif name == "numpy":
            sys.modules["numpy.random"].set_state(value)
        else:
            torch.cuda.default_generators[torch.device(name).index].set_state(value)


def autocast_state() -> Autocast:
    on = filter(torch.is_autocast_enabled, _DEVICE_TYPES)
    return tuple((device, torch.get_autocast_dtype(device)) for device in on)


@contextmanager
def autocast_as(state: Autocast) -> Iterator[None]:
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, _DEVICE_TYPES):
            stack.enter_context(torch.autocast(device, enabled=False))
        for device, dtype in state:
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield
