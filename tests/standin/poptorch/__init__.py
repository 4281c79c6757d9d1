"""A stand-in for PopTorch 3.4, written from its documented behaviour. It computes on the CPU and refuses what
the real one refuses. It shows that calls are well formed, and says nothing about an IPU."""

import os

from poptorch import optim
from poptorch.executor import BeginBlock, executors, identity_loss, trainingModel
from poptorch.loading import DataLoader, DataLoaderMode, SharingStrategy, loaders
from poptorch.options import (
    AutoStage,
    Error,
    Options,
    OutputMode,
    PipelinedExecution,
    ReductionType,
    TensorLocationSettings,
)

__version__ = "3.4.0+standin"
__all__ = [
    "AutoStage",
    "BeginBlock",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "Options",
    "OutputMode",
    "PipelinedExecution",
    "ReductionType",
    "SharingStrategy",
    "TensorLocationSettings",
    "executors",
    "identity_loss",
    "loaders",
    "optim",
    "trainingModel",
]


def ipuHardwareIsAvailable(num_ipus=1):
    return os.environ.get("POPTORCH_IPU_MODEL") != "1" and num_ipus <= int(os.environ.get("STANDIN_IPUS", 64))
