"""A drop-in replacement for torch's DataLoader that collates into reusable buffers."""

from __future__ import annotations

from ipubench.loader.accelerate_prepare import prepare
from ipubench.loader.builder import DataLoaderBuilder
from ipubench.loader.loader import DataLoader
from ipubench.loader.strategies import BatchStrategy, FixedSize, LengthBudget

__all__ = ["BatchStrategy", "DataLoader", "DataLoaderBuilder", "FixedSize", "LengthBudget", "prepare"]
