"""The Conformer and its losses, in plain PyTorch."""

from ipubench.model.conformer import build_conformer

__all__ = ["build_conformer"]
