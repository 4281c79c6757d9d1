"""The optimizers, and the settings that work for any model."""

import shutil

import pytest
import torch

from ipubench.backends.eager import backend
from ipubench.backends.schedule import learning_rate
from tests.backends.training import OWN_MODEL, Regression, points, train
from tests.support import workload
from tests.user_code import Convolutional
from tests.workloads.conformer.model.tiny import relative_error, tiny_config

PICTURES = workload("Pictures", "Convolutional")
OPTIMIZERS = [
    ({"name": "adam", "weight_decay": 0.1}, torch.optim.Adam),
    ({"name": "adamw"}, torch.optim.AdamW),
    ({"name": "adamw", "weight_decay": 0.5}, torch.optim.AdamW),
    ({"name": "sgd", "momentum": 0.9, "weight_decay": 0.1}, torch.optim.SGD),
]


@pytest.mark.parametrize("path", ["plain", "tuned"])
@pytest.mark.parametrize(("keys", "reference"), OPTIMIZERS)
def test_each_optimizer_updates_as_torchs_does(keys, reference, path):
    settings = {f"optimizer.{key}": value for key, value in {**keys, "lr": 0.1, "max_grad_norm": 0.5}.items()}
    config = tiny_config({**OWN_MODEL, **settings, "benchmark.path": path, "train_iterator.batch_size": 4})
    _, model, _ = train(config, [points(4)] * 4, Regression())
    expected = Regression()
    optimizer = reference(expected.parameters(), lr=1, **{key: keys[key] for key in keys.keys() - {"name"}})
    for step in range(4):
        optimizer.param_groups[0]["lr"] = learning_rate(config.optimizer, config.scheduler, step)
        optimizer.zero_grad()
        expected(points(4)).backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        optimizer.step()
    assert relative_error(dict(model.named_parameters()), dict(expected.named_parameters())) < 1e-5


@pytest.mark.parametrize("keys", [keys for keys, _ in OPTIMIZERS])
def test_an_ipu_gets_the_same_optimizer(cli, tiny, sdk, keys):
    flags = "--config", tiny, *PICTURES, *(f"--optimizer.{key}={value}" for key, value in keys.items())
    on_cpu, on_ipu = (cli("train", *flags, f"--benchmark.backend={name}").json for name in ("cpu", "ipu"))
    assert type(sdk.executors[-1].optimizer).__name__.lower() == keys["name"]
    assert on_ipu["losses"] == pytest.approx(on_cpu["losses"], rel=1e-4)


def test_batch_statistics_on_several_ipu_replicas(cli, tiny, sdk):
    done = cli(
        "train", "--config", tiny, *PICTURES, "--benchmark.backend=ipu", "--ipu_options.num_replicas=2"
    )
    assert done.code == 0, done.err


def test_channels_last_keeps_the_arithmetic(cli, tiny):
    expected = cli("train", "--config", tiny, *PICTURES).json["losses"]
    Convolutional.seen.clear()
    losses = cli("train", "--config", tiny, *PICTURES, "--benchmark.channels_last=true").json["losses"]
    assert losses == pytest.approx(expected, rel=1e-4) and (torch.float32, True) in Convolutional.seen
    done = cli("train", "--config", tiny, *workload("Numbers", "Linear"), "--benchmark.channels_last=true")
    assert "channels_last had no effect" in done.out


@pytest.mark.parametrize("in_hardware", [False, True])
def test_bfloat16_on_a_cpu_says_when_it_is_emulated(cli, tiny, monkeypatch, in_hardware):
    monkeypatch.setattr(backend, "has_bfloat16", lambda: in_hardware)
    Convolutional.seen.clear()
    done = cli("train", "--config", tiny, *PICTURES, "--benchmark.bfloat16=true")
    assert done.json["compute_dtype"] == "BFLOAT16" and (torch.bfloat16, False) in Convolutional.seen
    assert ("is emulated" in done.out.partition("step 1/")[0]) != in_hardware


def test_the_conformer_in_bfloat16_and_channels_last(cli, tiny):
    expected = cli("train", "--config", tiny).json["losses"]
    found = cli("train", "--config", tiny, "--benchmark.bfloat16=true").json["losses"]
    assert found == pytest.approx(expected, rel=0.05) and found != expected
    assert cli("train", "--config", tiny, "--benchmark.channels_last=1").json["losses"] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.parametrize("task", ["train", "inference"])
def test_a_real_compilation_keeps_the_arithmetic(cli, tiny, task):
    flags = "--config", tiny, *workload("Numbers", "Plain"), f"--benchmark.task={task}"
    expected, found = cli("train", *flags).json, cli("train", *flags, "--benchmark.compile=true").json
    assert found["losses"] == pytest.approx(expected["losses"], rel=1e-4)
    assert found["flops_per_sample"] == expected["flops_per_sample"]
    assert found["compile_seconds"] > expected["compile_seconds"] and torch._dynamo.utils.counters["stats"]
