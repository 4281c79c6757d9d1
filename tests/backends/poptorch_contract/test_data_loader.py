import collections
import itertools
import pickle

import pytest
import torch

from tests.backends.poptorch_contract.parts import IndexStream, Indices

MODES = ["Sync", "Async", "AsyncRebatched"]
EPOCH = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]]


@pytest.fixture
def loader(poptorch, options):
    """Makes loaders of 4 samples a step, and stops them afterwards. Fork is the quickest way to start one."""
    made = []

    def make(dataset, mode="Async", strategy="Fork", rank=(0, 1), settings=None, **arguments):
        step = options(accumulation=2)
        step.Distributed.configureProcessId(*rank)
        settings = {"sharing_strategy": getattr(poptorch.SharingStrategy, strategy), **(settings or {})}
        mode = getattr(poptorch.DataLoaderMode, mode)
        made.append(poptorch.DataLoader(step, dataset, 2, mode=mode, async_options=settings, **arguments))
        return made[-1]

    yield make
    for one in made:
        one.terminate()


def epoch(loader):
    return [batch.tolist() for batch in loader]


def test_a_batch_is_a_whole_step(poptorch, options):
    loader = poptorch.DataLoader(
        options(accumulation=3, iterations=5, replicas=2), Indices(130), batch_size=2
    )
    assert loader.combinedBatchSize == 60 and len(loader) == 2
    assert epoch(loader) == [list(range(60)), list(range(60, 120))]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("mode", MODES)
def test_every_epoch_is_whole_and_in_order(loader, mode, workers):
    made = loader(Indices(18), mode, num_workers=workers)
    assert len(made) == 4 and [epoch(made) for _ in range(3)] == [EPOCH] * 3


@pytest.mark.parametrize("length", [4, 16])
@pytest.mark.parametrize(
    "settings", [{"buffer_size": 1}, {"load_indefinitely": False}, {"early_preload": True}]
)
def test_async_options_do_not_change_the_samples(loader, settings, length):
    made = loader(Indices(length), settings=settings)
    assert [epoch(made) for _ in range(3)] == [EPOCH[: length // 4]] * 3


def test_small_worker_batches_are_joined_into_steps(loader):
    made = loader(Indices(18), "AsyncRebatched", rebatched_worker_size=3)
    assert [epoch(made), epoch(made)] == [EPOCH, EPOCH]
    with pytest.raises(AssertionError, match="rebatched_worker_size"):
        loader(Indices(18), "AsyncRebatched", rebatched_worker_size=5)


@pytest.mark.parametrize("mode", MODES)
def test_a_stream_is_batched_too(loader, mode):
    made = loader(IndexStream(), mode)
    assert [epoch(made), epoch(made)] == [EPOCH[:2]] * 2


@pytest.mark.parametrize(("mode", "second"), [("Sync", 4), ("Async", 0), ("AsyncRebatched", 0)])
def test_iter_on_an_async_iterator_restarts_the_epoch(loader, mode, second):
    batches = iter(iter(loader(Indices(16), mode)))
    assert next(batches)[0] == 0
    assert next(iter(batches))[0] == second


def test_an_async_loader_has_only_one_iterator(loader):
    made = loader(Indices(16))
    batches = iter(made)
    assert iter(made) is batches and len(list(itertools.islice(batches, 9))) == 4
    assert next(batches, None) is None


def test_a_mode_given_as_text_silently_means_sync(poptorch, options):
    made = poptorch.DataLoader(options(), Indices(4), mode="Async", async_options={"unknown": 1})
    assert iter(made) is not iter(made)


def test_an_async_batch_is_overwritten_by_later_ones(loader):
    kept = list(loader(Indices(16), settings={"buffer_size": 2}))
    assert len(kept) == 4 and [batch.tolist() for batch in kept] != EPOCH


@pytest.mark.parametrize("mode", MODES)
def test_instances_get_contiguous_runs_of_whole_steps(loader, mode):
    first, second = (loader(Indices(23), mode, rank=(index, 2)) for index in range(2))
    assert [epoch(first), epoch(second)] == [epoch(first), epoch(second)] == [EPOCH[:2], EPOCH[2:]]


def test_splitting_can_be_switched_off_and_must_be_for_a_stream(loader):
    assert epoch(loader(Indices(16), "Sync", rank=(1, 2), auto_distributed_partitioning=False)) == EPOCH
    with pytest.raises(AssertionError, match="IterableDataset"):
        loader(IndexStream(), "Sync", rank=(1, 2))


def test_a_dataset_shorter_than_a_step(poptorch, loader):
    assert epoch(loader(Indices(3), "Sync")) == []
    with pytest.raises(poptorch.Error, match="worker thread failed to start"):
        loader(Indices(3))
    with pytest.raises(ZeroDivisionError):
        loader(Indices(7), "Sync", rank=(0, 2))


def test_async_batches_come_back_as_lists_or_dicts(loader):
    pair = collections.namedtuple("pair", "left right")
    assert type(next(iter(loader(Indices(4, lambda index: pair(index, index)))))) is list
    batch = next(iter(loader(Indices(4, lambda index: {"index": index}))))
    assert list(batch) == ["index"] and batch["index"].tolist() == EPOCH[0]


def test_an_error_in_the_first_batch_fails_the_async_constructor(poptorch, loader):
    with pytest.raises(poptorch.Error, match="worker thread failed to start"):
        loader(Indices(4, lambda index: {}[index]))


@pytest.mark.parametrize("second_field", ["text", (1, 2)])
def test_async_batches_must_be_flat_tensors(poptorch, loader, second_field):
    # The process dies while it hands over its shared memory, so a race decides which error is raised.
    with pytest.raises((poptorch.Error, ConnectionError, FileNotFoundError)):
        loader(Indices(4, lambda index: (index, second_field)))


@pytest.mark.parametrize(
    "form",
    [lambda index: torch.zeros(2 + index // 8), lambda index: torch.tensor(1 / (index - 9))],
    ids=["another shape", "raises"],
)
def test_a_bad_later_batch_hides_its_cause(loader, form):
    with pytest.raises(AssertionError, match="in the data fetcher"):
        epoch(loader(Indices(16, form)))


@pytest.mark.parametrize("strategy", ["SharedMemory", "FileSystem", "ForkServer"])
def test_all_strategies_but_fork_pickle_the_dataset_and_collate_fn(loader, strategy):
    assert epoch(loader(Indices(16), strategy=strategy)) == EPOCH
    with pytest.raises((AttributeError, pickle.PicklingError)):
        loader(Indices(16, lambda index: index), strategy=strategy)
    with pytest.raises((AttributeError, pickle.PicklingError)):
        loader(Indices(16), strategy=strategy, collate_fn=lambda samples: torch.stack(samples))


def test_bad_arguments(loader):
    with pytest.raises(TypeError, match="buffers"):
        loader(Indices(16), settings={"buffers": 2})
    with pytest.raises(ValueError, match="persistent_workers"):
        loader(Indices(16), "Sync", persistent_workers=True)


def test_terminate_stops_only_an_async_loader(loader):
    in_sync, in_async = loader(Indices(16), "Sync", num_workers=1), loader(Indices(16))
    workers = iter(in_sync)._workers
    for made in (in_sync, in_async, in_async):
        made.terminate()
    assert all(worker.is_alive() for worker in workers) and epoch(in_sync) == EPOCH
    in_sync._iterator = None
    with pytest.raises(AssertionError):
        iter(in_async)
