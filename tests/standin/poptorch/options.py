import enum
import os
from types import SimpleNamespace

import torch

AutoStage = enum.IntEnum("AutoStage", "SameAsIpu AutoIncrement")
OutputMode = enum.IntEnum("OutputMode", "Final EveryN All Sum Default")
ReductionType = enum.IntEnum("ReductionType", "Sum Mean NoReduction")


class Error(Exception):
    pass


class PipelinedExecution:
    def __init__(self, stage=AutoStage.SameAsIpu):
        assert isinstance(stage, AutoStage)
        self.stage = stage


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


class Options:
    """`values` holds what was set, by the setter's name."""

    def __init__(self):
        self.frozen = False
        self.values = {"replicationFactor": 1, "deviceIterations": 1, "gradientAccumulation": 1}
        self.process = (
            int(os.environ.get("OMPI_COMM_WORLD_RANK", 0)),
            int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)),
        )
        self._setters(
            self,
            replicationFactor=int,
            deviceIterations=int,
            randomSeed=int,
            autoRoundNumIPUs=bool,
            enableSyntheticData=bool,
            useIpuModel=bool,
            outputMode=OutputMode,
            setExecutionStrategy=PipelinedExecution,
            enableExecutableCaching=(str, type(None)),
            enableProfiling=str,
        )
        self.Training = self._setters(
            SimpleNamespace(), gradientAccumulation=int, accumulationAndReplicationReductionType=ReductionType
        )
        self.Precision = self._setters(
            SimpleNamespace(setPartialsType=self._partials), enableStochasticRounding=bool
        )
        self.TensorLocations = self._setters(
            SimpleNamespace(numIOTiles=self._io_tiles), setOptimizerLocation=TensorLocationSettings
        )
        self.Distributed = SimpleNamespace(configureProcessId=self._identity)

    def setAvailableMemoryProportion(self, shares):
        assert all(key.startswith("IPU") and isinstance(share, float) for key, share in shares.items())
        return self._set("setAvailableMemoryProportion", shares)

    def useOfflineIpuTarget(self, ipu_version=2):
        assert ipu_version in (1, 2, 21)
        return self._set("useOfflineIpuTarget", ipu_version)

    @property
    def micro_batches(self):
        return (
            self.values["replicationFactor"]
            * self.values["deviceIterations"]
            * self.values["gradientAccumulation"]
        )

    def _partials(self, dtype):
        if dtype not in (torch.half, torch.float):
            raise ValueError("parameter to setPartialsType should be either torch.float or torch.half")
        return self._set("setPartialsType", dtype)

    def _io_tiles(self, tiles):
        assert tiles in range(32, 193, 2)
        return self._set("numIOTiles", tiles)

    def _identity(self, process_id, num_processes):
        self._set("configureProcessId", (process_id, num_processes))
        self.process = process_id, num_processes

    def _setters(self, holder, **kinds):
        def setter(name, kind):
            def set_value(value):
                assert isinstance(value, kind), f"{name} takes {kind}"
                return self._set(name, value)

            return set_value

        vars(holder).update({name: setter(name, kind) for name, kind in kinds.items()})
        return holder

    def _set(self, name, value):
        if self.frozen:
            raise AttributeError("Can't modify frozen Options")
        self.values[name] = value
        assert not (self.values.get("useIpuModel") and self.values.get("useOfflineIpuTarget"))
        return self
