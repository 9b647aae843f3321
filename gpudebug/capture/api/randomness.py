"""Makes random numbers reproduce, without changing which numbers the cell gets."""

import os
import pickle
import secrets
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import bit_generator

from gpudebug.capture.api import _taps
from gpudebug.capture.api.writer import Writer
from gpudebug.store.calls import Call, Form, Target, Value

GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
UNKNOWN_DEVICE_STATE = "CuPy's random state, which cannot be saved"
_SET_STATE = Target(Form.FUNCTION, "set_state", "numpy.random")
_SEED_DEVICE = Target(Form.FUNCTION, "seed", "cupy.random")
_REPLACES_STATE = ("seed", "set_state", "set_bit_generator")


def global_generator() -> Any:
    return np.random.mtrand._rand  # type: ignore[attr-defined]


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def restoring_call(generator: Any, reference: Value, state: Value) -> Call:
    if isinstance(generator, np.random.RandomState):
        target = Target(Form.METHOD, "set_state")
    elif isinstance(generator, np.random.Generator):
        target = Target(Form.SETATTR, "bit_generator.state")
    else:
        target = Target(Form.SETATTR, "state")
    return Call(-1, target, (reference, state), writes=(reference.id,))


class Randomness:
    def __init__(self, writer: Writer, describe: Callable[[Any], Value]) -> None:
        self._writer = writer
        self._describe = describe
        self._replays_state = b""  # of NumPy's global generator, at this point of a replay
        self._seeded_devices: set[int] = set()
        self._randbits = bit_generator.randbits  # type: ignore[attr-defined]

    def start(self) -> None:
        bit_generator.randbits = self._logged_randbits  # type: ignore[attr-defined]

    def stop(self) -> None:
        bit_generator.randbits = self._randbits  # type: ignore[attr-defined]

    def _logged_randbits(self, count: int) -> int:
        """Every unseeded NumPy generator is seeded from here."""
        bits: int = self._randbits(count)
        if (call_id := _taps.current_call()) >= 0:
            self._writer.amend(call_id, "entropy", (bits,))
        return bits

    def before_host_call(self, call_id: int, target: Target, draws: bool) -> Any:
        """SciPy may use NumPy's global generator, which shows only afterwards."""
        state = state_of(global_generator())
        if not draws:
            return state
        self._writer.amend(call_id, "uses_global_random", True)
        if target.name not in _REPLACES_STATE:
            self._catch_up(call_id, state)
        return True

    def after_host_call(self, call_id: int, before: Any) -> None:
        after = pickle.dumps(state_of(global_generator()))
        if before is not True:
            if pickle.dumps(before) == after:
                return
            self._writer.amend(call_id, "uses_global_random", True)
            self._catch_up(call_id, before)
        self._replays_state = after

    def _catch_up(self, call_id: int, state: Any) -> None:
        if pickle.dumps(state) != self._replays_state:
            with self._writer.ahead_of(call_id):
                self._writer.step(
                    Call(-1, _SET_STATE, (self._describe(state),), uses_global_random=True)
                )

    def before_device_call(
        self, call_id: int, target: Target, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> str:
        """For a function of `cupy.random`. Returns why it cannot be replayed, if it cannot."""
        seed = args[0] if args else kwargs.get("seed")
        if target.name == "RandomState":
            return UNKNOWN_DEVICE_STATE if seed is None else ""
        if target.name == "default_rng" or target.name[0].isupper():
            return ""
        cupy = sys.modules["cupy"]
        device = cupy.cuda.runtime.getDevice()
        self._writer.amend(call_id, "uses_global_random", True)
        if target.name == "seed" and seed is not None:
            self._seeded_devices.add(device)
        elif target.name == "seed" or target.name.endswith(("_random_state", "_states")):
            self._seeded_devices.discard(device)
        elif device not in cupy.random._generator._random_states:
            self._seed_first_use(call_id, cupy, device)
        return "" if device in self._seeded_devices else UNKNOWN_DEVICE_STATE

    def _seed_first_use(self, call_id: int, cupy: Any, device: int) -> None:
        """The call is about to make the generator from such a seed, which would then be lost."""
        try:
            seed = int(os.environ.get("CUPY_SEED") or secrets.randbits(64))
            cupy.random.seed(seed)
        except Exception:  # the user's call will raise it
            return
        self._seeded_devices.add(device)
        with self._writer.ahead_of(call_id):
            self._writer.step(Call(-1, _SEED_DEVICE, (seed,), uses_global_random=True))
