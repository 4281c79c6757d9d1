"""What the built-in synthetic datasets share."""

from __future__ import annotations

import hashlib
import time

from ipubench.config import data_keys
from ipubench.config.fields import NonNegative

SYNTHETIC_KEYS = ("train_dataset.varied", "train_dataset.sample_cost_ms")
_BLOCK = bytes(32 * 1024)


class SyntheticKeys(data_keys.Dataset):
    varied: bool = False
    """Synthetic samples differ in content, labels and length."""
    sample_cost_ms: NonNegative = 0.0
    """Processor time that each synthetic sample takes to make, as decoding would."""

    @property
    def is_free(self) -> bool:
        """Samples take no work to make. Otherwise they are left to processes, which do not share the GIL."""
        return not (self.varied or self.sample_cost_ms)


def use_processor(milliseconds: float) -> None:
    """Keep a core busy as a decoder's native code would: hashing releases the GIL."""
    end = time.thread_time() + milliseconds / 1000
    while time.thread_time() < end:
        hashlib.sha256(_BLOCK)
