import pickle

import pytest
import torch


def test_setters_chain_and_their_values_can_be_read(poptorch):
    options = poptorch.Options()
    assert (
        options.replication_factor,
        options.device_iterations,
        options.Training.gradient_accumulation,
    ) == (1, 1, 1)
    assert options.replicationFactor(2).deviceIterations(3) is options
    assert options.Training.gradientAccumulation(4) is options.Training
    copy = pickle.loads(pickle.dumps(options))
    assert (copy.replication_factor, copy.device_iterations, copy.Training.gradient_accumulation) == (2, 3, 4)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda options: options.replicationFactor(2.0), AssertionError),
        (lambda options: options.deviceIterations("2"), AssertionError),
        (lambda options: options.Training.gradientAccumulation(None), AssertionError),
        (lambda options: options.randomSeed(1.5), AssertionError),
        (lambda options: options.autoRoundNumIPUs(1), AssertionError),
        (lambda options: options.outputMode("Final"), AssertionError),
        (lambda options: options.setExecutionStrategy("pipelined"), AssertionError),
        (lambda options: options.setAvailableMemoryProportion({"0": 0.3}), AssertionError),
        (lambda options: options.Distributed.configureProcessId("0", 2), AssertionError),
        (lambda options: options.TensorLocations.numIOTiles(0), AssertionError),
        (lambda options: options.TensorLocations.numIOTiles(33), AssertionError),
        (lambda options: options.TensorLocations.numIOTiles(194), AssertionError),
        (lambda options: options.TensorLocations.setOptimizerLocation({}), AssertionError),
        (lambda options: options._Popart.setPatterns(["UpdateInplacePrioritiesForIpu"]), AssertionError),
        (lambda options: options.Precision.setPartialsType(torch.bfloat16), ValueError),
        (lambda options: options.Training.accumulationAndReplicationReductionType("Mean"), ValueError),
        (lambda options: options.gradientAccumulation(2), AttributeError),
    ],
)
def test_bad_values_are_refused(poptorch, call, error):
    with pytest.raises(error):
        call(poptorch.Options())


def test_gradients_must_be_reduced(poptorch):
    with pytest.raises(ValueError, match="Mean"):
        poptorch.Options().Training.accumulationAndReplicationReductionType(
            poptorch.ReductionType.NoReduction
        )


@pytest.mark.parametrize("setter", ["useOnChipStorage", "useReplicatedTensorSharding"])
def test_tensor_locations_take_only_booleans(poptorch, setter):
    settings = poptorch.TensorLocationSettings()
    assert getattr(settings, setter)(False) is settings
    with pytest.raises(AssertionError):
        getattr(settings, setter)(0)


def test_the_random_seed_also_seeds_torch(poptorch):
    poptorch.Options().randomSeed(77)
    assert torch.initial_seed() == 77


def test_the_rank_comes_from_open_mpi_and_can_be_overridden(poptorch, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    distributed = poptorch.Options().Distributed
    assert (distributed.processId, distributed.numProcesses) == (2, 4)
    distributed.configureProcessId(0, 1)
    assert (distributed.processId, distributed.numProcesses) == (0, 1)


@pytest.mark.parametrize("user", ["DataLoader", "trainingModel", "inferenceModel"])
def test_options_freeze_once_they_are_used(poptorch, user):
    options = poptorch.Options()
    if user == "DataLoader":
        poptorch.DataLoader(options, [0, 1])
    else:
        getattr(poptorch, user)(torch.nn.Linear(1, 1), options)
    for change in (options.deviceIterations, options.Training.gradientAccumulation):
        with pytest.raises(AttributeError, match="frozen"):
            change(2)
    assert options.clone().deviceIterations(2).device_iterations == 2 and options.device_iterations == 1
