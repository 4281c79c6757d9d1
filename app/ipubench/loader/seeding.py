"""Random streams that depend on where a batch is in the run, and not on who loads it."""

from __future__ import annotations

import ctypes
import platform
import random
from typing import Any, Callable, TypeVar

import numpy as np
import torch

T = TypeVar("T")
_PYTHON: Any = vars(random)["_inst"]


def mix(*key: int) -> int:
    """A well-spread 62-bit number for a key."""
    entropy = np.random.SeedSequence([word for part in key for word in divmod(part % 2**64, 2**32)])
    return int(entropy.generate_state(1, np.uint64)[0]) >> 2


def seed_worker(seed: int) -> None:
    """`random` and torch get the very seed that torch's own workers would."""
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(mix(seed) % 2**32)


def _twister_memory() -> memoryview | None:
    """The position and 624 words of `random`'s generator, where CPython's layout is the known one.

    `getstate` makes an object of every word, which costs a seventh as much as loading a small batch.
    """
    if platform.python_implementation() != "CPython":
        return None
    address = id(_PYTHON) + object.__basicsize__
    size = ctypes.sizeof(ctypes.c_uint32) * 625
    if random.Random.__basicsize__ < object.__basicsize__ + size:
        return None
    memory = memoryview((ctypes.c_char * size).from_address(address)).cast("B")
    *words, position = random.getstate()[1]
    return memory if memory.cast("I").tolist() == [position, *words] else None


_TWISTER = _twister_memory()


def _save_python() -> Any:
    return random.getstate() if _TWISTER is None else (_TWISTER.tobytes(), _PYTHON.gauss_next)


def _restore_python(state: Any) -> None:
    if _TWISTER is None:
        random.setstate(state)
    else:
        _TWISTER[:], _PYTHON.gauss_next = state


class Streams:
    """Numbered states of the global generators of `random`, NumPy and torch."""

    def __init__(self, *key: int) -> None:
        # All three are Mersenne Twisters, so one seed for all would give them the same bits.
        self._python, self._numpy, self._torch = (mix(*key, library) for library in range(3))
        self._twister = np.random.MT19937(0)
        self._small_state = np.random.PCG64(0)

    def enter(self, number: int) -> None:
        random.seed(self._python + number)
        np.random.seed((self._numpy + number) % 2**32)
        torch.default_generator.manual_seed(self._torch + number)

    def call(self, number: int, function: Callable[..., T], *args: Any) -> T:
        """Run `function` in a stream, and leave the caller's generators exactly as they were."""
        python_state, torch_state = _save_python(), torch.default_generator.get_state()
        # Copying NumPy's state out and back takes as long as loading a small batch, so its bit generator
        # is swapped instead. A swap forgets the spare normal deviate, which only get_state reveals:
        # that is made to look at a generator whose state is cheap to copy.
        numpy: Any = np.random
        bits = numpy.get_bit_generator()
        numpy.mtrand._rand._bit_generator = self._small_state
        try:
            spare = numpy.get_state(legacy=False)
        finally:
            numpy.mtrand._rand._bit_generator = bits
        try:
            numpy.set_bit_generator(self._twister)
            self.enter(number)
            return function(*args)
        finally:
            _restore_python(python_state)
            torch.default_generator.set_state(torch_state)
            numpy.set_bit_generator(bits)
            if spare["has_gauss"]:
                numpy.set_state({**bits.state, "has_gauss": 1, "gauss": spare["gauss"]})
