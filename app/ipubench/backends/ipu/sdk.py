"""Importing PopTorch, and turning `ipu_options` into its options."""

from __future__ import annotations

import importlib
import platform
from typing import Any

import torch

from ipubench.backends.ipu.rules import ipus_per_replica, is_pipelined
from ipubench.config.run_keys import IpuOptions
from ipubench.errors import InputError
from ipubench.launch.rank import RankInfo


def import_poptorch() -> Any:
    """Return the `poptorch` module, or raise an InputError that says how to make it importable."""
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


def step_options(wanted: IpuOptions, rank: RankInfo) -> Any:
    """Options with only the step size and this instance's rank. They are enough for PopTorch's loader."""
    options = import_poptorch().Options()
    options.replicationFactor(wanted.num_replicas)
    # PopTorch reads its rank only from Open MPI's variables, which other launchers do not set.
    options.Distributed.configureProcessId(rank.index, rank.world_size)
    return _with_step_size(options, wanted)


def device_options(wanted: IpuOptions, rank: RankInfo, *, trains: bool, seed: int) -> Any:
    """Every option needed to compile and run the model."""
    poptorch = import_poptorch()
    # PopDist's options select a device by id, and PopTorch refuses to compile offline once an id is set.
    # Plain options with this instance's rank give the compiler the same replica counts without an id.
    if rank.launcher == "poprun" and not wanted.compile_only:
        popdist_options = _popdist_options(rank.ipus_per_replica or ipus_per_replica(wanted))
        options = _with_step_size(popdist_options, wanted)
    else:
        options = step_options(wanted, rank)
    options.autoRoundNumIPUs(True)
    options.randomSeed(seed)
    options.outputMode(poptorch.OutputMode.Final if trains else poptorch.OutputMode.All)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    strategy = poptorch.PipelinedExecution if is_pipelined(wanted, trains) else poptorch.ShardedExecution
    options.setExecutionStrategy(strategy(poptorch.AutoStage.AutoIncrement))
    options.Precision.setPartialsType(torch.half if wanted.enable_half_partials else torch.float)
    options.Precision.enableStochasticRounding(wanted.enable_stochastic_rounding)
    options.enableSyntheticData(wanted.enable_synthetic_data)
    options.TensorLocations.setOptimizerLocation(
        poptorch.TensorLocationSettings()
        .useOnChipStorage(not wanted.optimizer_state_offchip)
        .useReplicatedTensorSharding(wanted.replicated_tensor_sharding and wanted.num_replicas > 1)
    )
    if proportions := wanted.available_memory_proportion:
        options.setAvailableMemoryProportion(
            {f"IPU{ipu}": proportions[ipu % len(proportions)] for ipu in range(ipus_per_replica(wanted))}
        )
    _set_popart_memory_options(options)
    # These are left unset rather than set to "off": 0 tiles is an error, and the others would override
    # PopTorch's own environment variables.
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


def _set_popart_memory_options(options: Any) -> None:
    """The memory settings of Graphcore's applications. PopTorch documents `_Popart` as the way to set them."""
    # Compile no code for copying gradient accumulators to the host, where nothing reads them.
    options._Popart.set("disableGradAccumulationTensorStreams", True)
    # Accumulate each gradient as soon as it is ready, so that its memory can be reused.
    options._Popart.set("scheduleNonWeightUpdateGradientConsumersEarly", True)
    # Do an addition in place in the output of a matrix product or convolution, where there is a choice.
    options._Popart.setPatterns({"UpdateInplacePrioritiesForIpu": True})


def _with_step_size(options: Any, wanted: IpuOptions) -> Any:
    options.deviceIterations(wanted.device_iterations)
    options.Training.gradientAccumulation(wanted.gradient_accumulation)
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
