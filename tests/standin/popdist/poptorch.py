"""PopDist's options. They use only PopTorch's public calls, so they work on the stand-in and on PopTorch."""

import poptorch

import popdist


def _blocked(name):
    def refuse(self, *args, **kwargs):
        raise RuntimeError(f"Cannot call `{name}` with popdist.poptorch.Options")

    return refuse


class _Distributed(type(poptorch.Options().Distributed)):
    configureProcessId = _blocked("Distributed.configureProcessId")


class Options(poptorch.Options):
    useIpuId = _blocked("useIpuId")
    replicationFactor = _blocked("replicationFactor")

    def __init__(self, ipus_per_replica=None):
        assert popdist.initialised, "call popdist.init() first"
        assert ipus_per_replica in (None, popdist.getNumIpusPerReplica())
        super().__init__()
        super().replicationFactor(popdist.getNumLocalReplicas())
        super().useIpuId(popdist.getInstanceIndex())
        self.Distributed.configureProcessId(popdist.getInstanceIndex(), popdist.getNumInstances())
        self.Distributed.__class__ = _Distributed
