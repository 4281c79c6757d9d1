"""Seed the global random generators from a batch's position, whichever worker loads it."""

from __future__ import annotations

import ctypes
import random
from typing import Any, Callable, TypeVar

import numpy as np
import torch

T = TypeVar("T")

# Used in place of the rank in a seed's key, for randomness in samplers and in collation.
ORDER, COLLATION = -1, -2
# As NumPy documents MT19937's state: 624 words of 32 bits, and an index into them.
_TWISTER_BYTES = 4 * 625


def derive_seed(*key: int) -> int:
    """Hash a tuple of integers to a 62-bit seed."""
    entropy = np.random.SeedSequence([word for part in key for word in divmod(part % 2**64, 2**32)])
    return int(entropy.generate_state(1, np.uint64)[0]) >> 2


def seed_worker(base_seed: int, worker: int) -> None:
    """Give a worker process's generators the same seeds as torch's own workers get."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    high, low = divmod(base_seed, 2**32)
    np.random.seed(np.random.SeedSequence([worker, low, high, 0]).generate_state(4))


class SeededGenerators:
    """Seeds the global generators of `random`, NumPy and torch from a key and a batch number."""

    def __init__(self, *key: int) -> None:
        # All three are Mersenne Twisters, so one seed for all would give them the same bits.
        self._python, self._numpy, self._torch = (derive_seed(*key, library) for library in range(3))
        self._twister = np.random.MT19937(0)
        self._position_without_deviate: bytes | None = None

    def seed(self, number: int) -> None:
        random.seed(self._python + number)
        np.random.seed((self._numpy + number) % 2**32)
        torch.default_generator.manual_seed(self._torch + number)

    def call(self, number: int, function: Callable[..., T], *args: Any) -> T:
        """Call `function` with the generators seeded for batch `number`, then restore their state."""
        python_state, torch_state = random.getstate(), torch.default_generator.get_state()
        numpy: Any = np.random
        bits, deviate = numpy.get_bit_generator(), self._cached_deviate()
        try:
            numpy.set_bit_generator(self._twister)
            self.seed(number)
            return function(*args)
        finally:
            random.setstate(python_state)
            torch.default_generator.set_state(torch_state)
            numpy.set_bit_generator(bits)
            if deviate is not None:
                numpy.set_state({**bits.state, "has_gauss": 1, "gauss": deviate})

    def _cached_deviate(self) -> float | None:
        """The normal deviate that NumPy may hold for its next draw, which replacing the bit generator discards.

        Only `get_state` shows it, and that takes 43 microseconds: a quarter of the time of a small batch. So it is
        skipped while the generator has not moved since it was found to hold none.
        """
        numpy: Any = np.random
        bits, position = numpy.get_bit_generator(), None
        if type(bits) is np.random.MT19937:
            position = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
            if position == self._position_without_deviate:
                return None
        state = numpy.get_state(legacy=False)
        self._position_without_deviate = None if state["has_gauss"] else position
        return float(state["gauss"]) if state["has_gauss"] else None
