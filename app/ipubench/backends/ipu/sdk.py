"""Importing PopTorch, and turning `ipu_options` into its options."""

from __future__ import annotations

import importlib
import platform
from typing import Any

import torch

from ipubench.backends.ipu.rules import ipus_per_replica
from ipubench.config import Config
from ipubench.errors import InputError
from ipubench.launch.rank import RankInfo


def import_poptorch() -> Any:
    try:
        import poptorch
    except ModuleNotFoundError as error:
        if error.name == "pkg_resources":
            raise InputError("PopTorch needs pkg_resources; run `pip install 'setuptools<81'`") from None
        missing = "is not installed" if error.name in ("poptorch", None) else f"lacks the module {error.name}"
        raise InputError(
            f"PopTorch {missing}; pip install the poptorch wheel from the Poplar SDK's folder, "
            "then `source <sdk>/enable`"
        ) from None
    except ImportError as error:
        raise InputError(
            f"PopTorch is installed, but the Poplar SDK is not enabled; run `source <sdk>/enable` ({error})"
        ) from None
    except AssertionError as error:
        raise InputError(
            f"PopTorch refuses torch {torch.__version__} on Python {platform.python_version()}; install the "
            f"torch version that it was built for, which is 2.0.1 for SDK 3.3 and 3.4 ({error})"
        ) from None
    return poptorch


def step_options(config: Config, rank: RankInfo) -> Any:
    """Options that set the size of a step and this instance's share. They need no IPU."""
    options = import_poptorch().Options()
    options.replicationFactor(config.ipu_options.num_replicas)
    # A new Options has taken its identity from Open MPI's variables, which torchrun does not set.
    options.Distributed.configureProcessId(rank.index, rank.world_size)
    return _sized(options, config)


def device_options(config: Config, rank: RankInfo) -> Any:
    poptorch, wanted = import_poptorch(), config.ipu_options
    if rank.launcher == "poprun":
        options = _sized(_popdist_options(rank.ipus_per_replica or ipus_per_replica(config)), config)
    else:
        options = step_options(config, rank)
    options.autoRoundNumIPUs(True)
    options.randomSeed(config.trainer.random_seed)
    options.outputMode(poptorch.OutputMode.Final)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    options.Precision.setPartialsType(torch.half if wanted.enable_half_partials else torch.float)
    options.Precision.enableStochasticRounding(wanted.enable_stochastic_rounding)
    options.enableSyntheticData(wanted.enable_synthetic_data)
    options.TensorLocations.setOptimizerLocation(
        poptorch.TensorLocationSettings()
        .useOnChipStorage(not wanted.optimizer_state_offchip)
        .useReplicatedTensorSharding(wanted.replicated_tensor_sharding and wanted.num_replicas > 1)
    )
    if shares := wanted.available_memory_proportion:
        ipus = range(ipus_per_replica(config))
        options.setAvailableMemoryProportion({f"IPU{ipu}": shares[ipu % len(shares)] for ipu in ipus})
    # Each of these is skipped rather than set to "off": 0 tiles is an error, and the others would overrule
    # PopTorch's own variables.
    if wanted.num_io_tiles:
        options.TensorLocations.numIOTiles(wanted.num_io_tiles)
    if wanted.use_ipu_model:
        options.useIpuModel(True)
    elif wanted.executable_cache_dir:
        options.enableExecutableCaching(wanted.executable_cache_dir)
    if wanted.compile_only:
        options.useOfflineIpuTarget()
    if wanted.enable_profiling:
        options.enableProfiling(wanted.profile_path)
    return options


def _sized(options: Any, config: Config) -> Any:
    options.deviceIterations(config.ipu_options.device_iterations)
    options.Training.gradientAccumulation(config.ipu_options.gradient_accumulation)
    return options


def _popdist_options(ipus: int) -> Any:
    try:
        import popdist

        importlib.import_module("popdist.poptorch")
    except ImportError as error:
        raise InputError(
            f"poprun needs PopDist, which did not load ({error}); run `source <sdk>/enable`"
        ) from None
    popdist.init()
    return popdist.poptorch.Options(ipus_per_replica=ipus)
