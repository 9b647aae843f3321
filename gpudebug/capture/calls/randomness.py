"""Makes random numbers reproduce, without changing which numbers the cell gets."""

import os
import pickle
import secrets
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import bit_generator

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.writer import Writer
from gpudebug.capture.interrupts import uninterrupted
from gpudebug.store.calls import Call, Form, Target, Value

GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
UNKNOWN_DEVICE_STATE = "CuPy's random state, which cannot be saved"
_SET_STATE = Target(Form.FUNCTION, "set_state", "numpy.random")
_SEED_DEVICE = Target(Form.FUNCTION, "seed", "cupy.random")
_MT19937_BYTES = 624 * 4 + 4
_REPLACES_STATE = ("seed", "set_state", "set_bit_generator")


def global_generator() -> Any:
    return np.random.mtrand._rand


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def _global_fingerprint() -> bytes:
    """A value that changes whenever NumPy's global generator does.

    It reads the usual generator's memory, because `get_state` takes as long as a hundred draws.
    """
    generator = global_generator()
    source = generator._bit_generator
    if type(source) is not np.random.MT19937:
        return pickle.dumps(state_of(generator))
    words, fields = source.ctypes.state_address, id(generator)
    # The object's own fields hold the second of a pair of normal deviates.
    return b"".join(
        [
            _taps.memory(words, words + _MT19937_BYTES),
            _taps.memory(fields + object.__basicsize__, fields + type(generator).__basicsize__),
        ]
    )


def restoring_call(generator: Any, reference: Value, state: Value, snapshot: str) -> Call:
    if isinstance(generator, np.random.RandomState):
        target = Target(Form.METHOD, "set_state")
    elif isinstance(generator, np.random.Generator):
        target = Target(Form.SETATTR, "bit_generator.state")
    else:
        target = Target(Form.SETATTR, "state")
    return Call(-1, target, (reference, state), writes=(reference.id,), snapshot=snapshot)


class Randomness:
    """Logs the seeds and generator states that a replay needs to draw the same numbers."""

    def __init__(self, writer: Writer, describe: Callable[[Any], Value]) -> None:
        self._writer = writer
        self._describe = describe
        self._replays_fingerprint = b""  # of NumPy's global generator, at this point of a replay
        self._read: tuple[bytes, Any] = b"", None  # a fingerprint, and the state that it is of
        self._seeded_devices: set[int] = set()
        self._randbits = bit_generator.randbits  # type: ignore[attr-defined]

    def start(self) -> None:
        bit_generator.randbits = self._logged_randbits  # type: ignore[attr-defined]

    def stop(self) -> None:
        bit_generator.randbits = self._randbits  # type: ignore[attr-defined]

    @uninterrupted
    def _logged_randbits(self, count: int) -> int:
        """Every unseeded NumPy generator is seeded from here."""
        bits: int = self._randbits(count)
        if (call_id := _taps.current_call()) >= 0:
            self._writer.amend(call_id, "entropy", (bits,))
        return bits

    def before_host_call(
        self, call_id: int, target: Target, draws: bool, given: Sequence[Any]
    ) -> object:
        """Returns what `after_host_call` needs.

        Whether a SciPy function drew random numbers is known only afterwards.
        """
        fingerprint = _global_fingerprint()
        if fingerprint != self._replays_fingerprint and fingerprint != self._read[0]:
            self._read = fingerprint, state_of(global_generator())
        if not draws:
            return fingerprint
        self._writer.amend(call_id, "uses_global_random", True)
        # Without a seed, `seed()` refills the generator but keeps its position in it.
        if target.name not in _REPLACES_STATE or all(value is None for value in given):
            self._catch_up(call_id, fingerprint)
        return True

    def after_host_call(self, call_id: int, before: object) -> None:
        if (after := _global_fingerprint()) == before:
            return
        if before is not True:
            self._writer.amend(call_id, "uses_global_random", True)
            self._catch_up(call_id, before)
        self._replays_fingerprint = after

    def _catch_up(self, call_id: int, fingerprint: object) -> None:
        if fingerprint != self._replays_fingerprint:
            with self._writer.ahead_of(call_id):
                state = self._describe(self._read[1])
                self._writer.step(Call(-1, _SET_STATE, (state,), uses_global_random=True))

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
        """Logs a seed for CuPy's generator, which this call would otherwise seed unseen."""
        try:
            seed = int(os.environ.get("CUPY_SEED") or secrets.randbits(63))
            cupy.random.seed(seed)
        except Exception:  # the user's call will raise it
            return
        self._seeded_devices.add(device)
        with self._writer.ahead_of(call_id):
            self._writer.step(Call(-1, _SEED_DEVICE, (seed,), uses_global_random=True))
