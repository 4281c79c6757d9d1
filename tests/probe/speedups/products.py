"""Sending the small products of tests through oneDNN."""

import pytest

from ipubench.probe.speedups import onednn_matmul

needs_onednn = pytest.mark.skipif(not onednn_matmul.is_available(), reason="torch lacks oneDNN's operator")


def record_small_products(monkeypatch):
    """Lift the limits on size, and return a list that gets the left shape of each product through oneDNN."""
    shapes, linear = [], onednn_matmul.linear

    def recorded(x, *arguments, **options):
        shapes.append(x.shape)
        return linear(x, *arguments, **options)

    monkeypatch.setattr(onednn_matmul, "linear", recorded)
    monkeypatch.setattr(onednn_matmul, "_FEWEST_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(onednn_matmul, "_MULTIPLY_ADDS_PER_COPY", 0)
    return shapes
