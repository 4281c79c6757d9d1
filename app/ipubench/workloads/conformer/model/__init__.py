"""The Conformer and its losses, in plain PyTorch."""

from ipubench.workloads.conformer.model.conformer import build_conformer

__all__ = ["build_conformer"]
