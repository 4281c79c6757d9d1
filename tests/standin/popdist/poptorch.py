import poptorch

import popdist


class Options(poptorch.Options):
    def __init__(self, ipus_per_replica=None):
        assert popdist.initialised, "call popdist.init() first"
        assert ipus_per_replica in (None, popdist.getNumIpusPerReplica())
        super().__init__()
        self.replicationFactor(popdist.getNumLocalReplicas())
        self.process = popdist.getInstanceIndex(), popdist.getNumInstances()
        del self.replicationFactor  # its effect under PopRun is not documented
