import copy
import enum
import os

import torch

AutoStage = enum.IntEnum("AutoStage", "SameAsIpu AutoIncrement", start=0)
OutputMode = enum.IntEnum("OutputMode", "Final EveryN All Sum Default", start=0)
ReductionType = enum.IntEnum("ReductionType", "Sum Mean NoReduction", start=0)
# PopTorch refuses an unknown name only when it compiles. Add one here after finding it in PopTorch's source.
_POPART_OPTIONS = {
    "disableGradAccumulationTensorStreams": bool,
    "scheduleNonWeightUpdateGradientConsumersEarly": bool,
}
_POPART_PATTERNS = {"UpdateInplacePrioritiesForIpu"}


class Error(Exception):
    pass


def free_ipus():
    return int(os.environ.get("STANDIN_IPUS", 64))


class _Strategy:
    def __init__(self, stage=AutoStage.SameAsIpu):
        assert isinstance(stage, AutoStage)
        self.stage = stage


class PipelinedExecution(_Strategy):
    pass


class ShardedExecution(_Strategy):
    pass


class TensorLocationSettings:
    on_chip, sharded = True, False

    def useOnChipStorage(self, use=True):
        assert isinstance(use, bool)
        self.on_chip = use
        return self

    def useReplicatedTensorSharding(self, use=True):
        assert isinstance(use, bool)
        self.sharded = use
        return self


class _Values(dict):
    """What has been set, by the name of the setter."""

    frozen = False


class _Group:
    """Some of the setters. All the groups of one Options object write to the same `values`."""

    def __init__(self, values):
        self.values = values

    def _set(self, name, value, kind=object):
        assert isinstance(value, kind), f"Unexpected type {type(value)} for {name}"
        if self.values.frozen:
            raise AttributeError("Can't modify frozen Options")
        self.values[name] = value
        return self


def _setter(name, kind):
    return lambda self, value: self._set(name, value, kind)


def _getter(name):
    return property(lambda self: self.values[name])


class _Training(_Group):
    gradientAccumulation = _setter("gradientAccumulation", int)
    gradient_accumulation = _getter("gradientAccumulation")

    def accumulationAndReplicationReductionType(self, reduction):
        if reduction is not ReductionType.Sum and reduction is not ReductionType.Mean:
            raise ValueError("the reduction must be ReductionType.Mean or ReductionType.Sum")
        return self._set("accumulationAndReplicationReductionType", reduction)


class _Precision(_Group):
    enableStochasticRounding = _setter("enableStochasticRounding", bool)

    def setPartialsType(self, dtype):
        if dtype not in (torch.half, torch.float):
            raise ValueError("setPartialsType takes torch.float or torch.half")
        return self._set("setPartialsType", dtype)


class _TensorLocations(_Group):
    setOptimizerLocation = _setter("setOptimizerLocation", TensorLocationSettings)

    def numIOTiles(self, tiles):
        assert tiles in range(32, 193, 2), "numIOTiles must be an even number between 32 and 192."
        return self._set("numIOTiles", tiles, int)


class _Distributed(_Group):
    processId = _getter("processId")
    numProcesses = _getter("numProcesses")

    def configureProcessId(self, process_id, num_processes):
        return self._set("processId", process_id, int)._set("numProcesses", num_processes, int)


class _Popart(_Group):
    def set(self, name, value):
        return self._set(name, value, _POPART_OPTIONS[name])

    def setPatterns(self, patterns):
        assert isinstance(patterns, dict) and set(patterns) <= _POPART_PATTERNS
        return self._set("setPatterns", patterns)


class Options(_Group):
    replicationFactor = _setter("replicationFactor", int)
    deviceIterations = _setter("deviceIterations", int)
    autoRoundNumIPUs = _setter("autoRoundNumIPUs", bool)
    enableSyntheticData = _setter("enableSyntheticData", bool)
    useIpuModel = _setter("useIpuModel", bool)
    useIpuId = _setter("useIpuId", int)
    outputMode = _setter("outputMode", OutputMode)
    setExecutionStrategy = _setter("setExecutionStrategy", _Strategy)
    broadcastBuffers = _setter("broadcastBuffers", bool)
    enableExecutableCaching = _setter("enableExecutableCaching", (str, type(None)))
    enableProfiling = _setter("enableProfiling", str)
    replication_factor = _getter("replicationFactor")
    device_iterations = _getter("deviceIterations")

    def __init__(self):
        super().__init__(_Values(replicationFactor=1, deviceIterations=1, gradientAccumulation=1))
        self.Training = _Training(self.values)
        self.Precision = _Precision(self.values)
        self.TensorLocations = _TensorLocations(self.values)
        self._Popart = _Popart(self.values)
        self.Distributed = _Distributed(self.values).configureProcessId(
            int(os.environ.get("OMPI_COMM_WORLD_RANK", 0)), int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
        )

    def randomSeed(self, seed):
        self._set("randomSeed", seed, int)
        torch.manual_seed(seed)
        return self

    def setAvailableMemoryProportion(self, proportions):
        for key, proportion in proportions.items():
            assert key.startswith("IPU") and key[3:].isdigit() and isinstance(proportion, float)
        return self._set("setAvailableMemoryProportion", proportions)

    def useOfflineIpuTarget(self, ipu_version=2):
        assert ipu_version in (1, 2, 21)
        return self._set("useOfflineIpuTarget", ipu_version)

    def clone(self):
        clone = copy.deepcopy(self)
        clone.values.frozen = False
        return clone

    def _micro_batches(self):
        """How many micro-batches one call of the model takes."""
        return self.replication_factor * self.device_iterations * self.Training.gradient_accumulation
