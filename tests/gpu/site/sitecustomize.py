"""With this folder on PYTHONPATH, every process of a config's run sees the simulated GPUs."""

from tests.gpu import simulator

simulator.install()
