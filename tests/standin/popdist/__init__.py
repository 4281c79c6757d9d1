"""A stand-in for PopDist. It reports what poprun put in the environment, and does not all-reduce gradients."""

import os

initialised = False


def _number(name, default):
    return int(os.environ.get(f"POPDIST_{name}", default))


def isPopdistEnvSet():
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def getNumTotalReplicas():
    return _number("NUM_TOTAL_REPLICAS", 1)


def getNumLocalReplicas():
    return _number("NUM_LOCAL_REPLICAS", 1)


def getNumIpusPerReplica():
    return _number("NUM_IPUS_PER_REPLICA", 1)


def getNumInstances():
    return getNumTotalReplicas() // getNumLocalReplicas()


def getInstanceIndex():
    return _number("REPLICA_INDEX_OFFSET", 0) // getNumLocalReplicas()


def init():
    global initialised
    initialised = True
