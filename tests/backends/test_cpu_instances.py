"""Two real processes that exchange gradients over gloo."""

from __future__ import annotations

import multiprocessing
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ipubench.backends.eager import all_reduce
from tests.backends.training import OWN_MODEL, Regression, losses, points, rows, train
from tests.workloads.conformer.model.tiny import relative_error, tiny_config, varied_batch

ACCUMULATION = "ipu_options.gradient_accumulation"
BATCHES = [varied_batch(tiny_config(), 8, seed) for seed in range(4)]
DELAY = 0.2


def instance(rank, folder, waiting):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 2, rank)
    place = {"instances": 2, "local_index": rank, "local_instances": 2}
    found, buckets, send = {}, [], all_reduce.allreduce_hook
    all_reduce.allreduce_hook = lambda group, bucket: buckets.append(bucket.is_last()) or send(group, bucket)

    config = tiny_config({ACCUMULATION: 2, "benchmark.micro_batches_per_pass": 1})
    outcomes, model, _ = train(config, [rows(batch, 4 * rank, 4 * rank + 4) for batch in BATCHES], **place)
    found.update(losses=losses(outcomes), weights=model.state_dict(), exchanges=sum(buckets))
    found["draw"] = torch.rand(()).item()

    config = tiny_config({**OWN_MODEL, ACCUMULATION: 2})
    model = Regression()

    def send_and_tell(group, bucket):
        if rank == 0 and len(model.calls) == 6:
            waiting.set()
        return send(group, bucket)

    def lag(*_):
        if rank == 1 and len(model.calls) == 6:
            assert waiting.wait(120)
            time.sleep(DELAY)

    all_reduce.allreduce_hook = send_and_tell
    model.register_forward_hook(lag)
    outcomes, *_ = train(config, [points(8)[4 * rank : 4 * rank + 4]] * 3, model, **place)
    found.update(own_weights=dict(model.named_parameters()), peer_wait=outcomes[-1].peer_wait)

    poisoned = points(4) * (float("nan") if rank else 1)
    found["skipped"] = train(config, [poisoned], Regression(), **place)[0][0].skipped
    torch.save(found, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("instances")
    torch.multiprocessing.spawn(instance, (folder, multiprocessing.get_context("spawn").Event()), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_two_instances_train_as_one_with_twice_the_accumulation(pair):
    outcomes, model, _ = train(tiny_config({ACCUMULATION: 4}), BATCHES)
    means = [(a + b) / 2 for a, b in zip(pair[0]["losses"], pair[1]["losses"])]
    assert means == pytest.approx(losses(outcomes), rel=1e-4)
    assert relative_error(pair[0]["weights"], pair[1]["weights"]) == 0
    assert relative_error(pair[0]["weights"], model.state_dict()) < 1e-4


def test_so_does_a_model_with_frozen_and_unused_parameters(pair):
    _, model, _ = train(tiny_config({**OWN_MODEL, ACCUMULATION: 4}), [points(8)] * 3, Regression())
    torch.testing.assert_close(pair[1]["own_weights"], dict(model.named_parameters()))


def test_gradients_are_exchanged_once_an_update(pair):
    assert [found["exchanges"] for found in pair] == [len(BATCHES)] * 2


def test_instances_draw_different_dropout(pair):
    assert pair[0]["draw"] != pair[1]["draw"]


def test_waiting_for_a_slow_instance_is_reported(pair):
    assert pair[0]["peer_wait"] >= DELAY


def test_an_overflow_in_one_instance_skips_the_update_in_both(pair):
    assert [found["skipped"] for found in pair] == [1, 1]
