"""What PopDist knows about the launch."""

from __future__ import annotations


def popdist_variables() -> dict[str, str]:
    """PopDist's answers under the names of PopRun's variables; empty without PopDist or outside PopRun."""
    try:
        import popdist
    except ImportError:
        return {}
    if not popdist.isPopdistEnvSet():
        return {}
    local = popdist.getNumLocalReplicas()
    answers = {
        "POPDIST_NUM_TOTAL_REPLICAS": popdist.getNumTotalReplicas(),
        "POPDIST_NUM_LOCAL_REPLICAS": local,
        "POPDIST_REPLICA_INDEX_OFFSET": popdist.getInstanceIndex() * local,
        "POPDIST_NUM_IPUS_PER_REPLICA": popdist.getNumIpusPerReplica(),
    }
    return {name: str(value) for name, value in answers.items()}
