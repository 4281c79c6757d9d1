import sys

import pytest
import torch

from tests.analysis.conftest import few_pairs  # noqa: F401
from tests.gpu import simulator

if sys.platform != "linux" or torch.version.cuda or torch.version.hip:
    collect_ignore_glob = [
        "test_*.py"
    ]  # the simulator needs abstract sockets, and must not replace a real runtime


@pytest.fixture
def gpu(monkeypatch):
    """The simulator, in this process."""
    monkeypatch.setattr("ipubench.probe.device._peaks_before_reset", {})
    with simulator.install(monkeypatch.setattr):
        yield simulator
