"""A stand-in for PopTorch 3.4 that computes on the CPU. It checks that calls are well formed, and says nothing
about an IPU's speed or memory. tests/backends/poptorch_contract/ holds it to PopTorch's behaviour.

STANDIN_IPUS sets how many IPUs are free. `executors` and `loaders` list the objects made, for tests to inspect.
"""

import os

from poptorch import optim
from poptorch.executor import executors, inferenceModel, trainingModel
from poptorch.loading import DataLoader, DataLoaderMode, SharingStrategy, loaders
from poptorch.ops import BeginBlock, custom_op, identity_loss, isRunningOnIpu
from poptorch.options import (
    AutoStage,
    Error,
    Options,
    OutputMode,
    PipelinedExecution,
    ReductionType,
    ShardedExecution,
    TensorLocationSettings,
    free_ipus,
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
    "ShardedExecution",
    "SharingStrategy",
    "TensorLocationSettings",
    "custom_op",
    "executors",
    "identity_loss",
    "inferenceModel",
    "isRunningOnIpu",
    "loaders",
    "optim",
    "trainingModel",
]


def ipuHardwareIsAvailable(num_ipus=1):
    return os.environ.get("POPTORCH_IPU_MODEL") != "1" and num_ipus <= free_ipus()
