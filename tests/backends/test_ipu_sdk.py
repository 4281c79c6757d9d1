"""Tests that need the real Poplar SDK. They are skipped where it is not enabled."""

import importlib.util
import os

import pytest

from tests.support import IPUBENCH, Processes

pytestmark = [
    pytest.mark.skipif(
        not (os.environ.get("POPLAR_SDK_ENABLED") and importlib.util.find_spec("poptorch")),
        reason="needs the Poplar SDK",
    ),
]


@pytest.mark.parametrize("is_async", ["true", "false"])
def test_poptorchs_loader_can_be_measured_alone(cli, is_async):
    flags = (
        "--benchmark.mode=loader",
        "--benchmark.loader=poptorch",
        f"--train_iterator.async_mode={is_async}",
    )
    assert cli("train", *flags, "--benchmark.steps=10").json["samples"] == 40


def test_a_pipeline_learns_on_the_simulator(cli, tiny):
    pipeline = "--ipu_options.pipeline=[[encoder.encoders__1, 1]]", "--ipu_options.gradient_accumulation=3"
    flags = "--benchmark.backend=ipu", "--ipu_options.use_ipu_model=true", *pipeline
    losses = cli("train", "--config", tiny, *flags).json["losses"]
    assert losses[-1] < losses[0]


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("config", ["train", "conformer_medium"])
def test_bundled_configs_compile(cli, config):
    assert cli("train", "--config", config, "--compile-only").json["compile_seconds"] > 0


@pytest.mark.timeout(3600)
def test_the_default_config_learns_on_an_ipu(cli):
    import poptorch

    if not poptorch.ipuHardwareIsAvailable():
        pytest.skip("needs an IPU")
    result = cli("train").json
    assert result["backend"] == "ipu" and result["losses"][-1] < result["losses"][0]


def test_two_instances_measure_the_loader_under_poprun(tmp_path):
    poprun = ["poprun", "--num-instances=2", "--num-replicas=2", "--offline-mode=yes"]
    with Processes(tmp_path) as processes:
        code, output = processes.run(
            [*poprun, *IPUBENCH, "train", "--benchmark.mode=loader", "--benchmark.loader=poptorch"]
        )
    assert code == 0 and output.count("throughput:") == 1, output


@pytest.mark.timeout(3600)
def test_two_instances_compile_offline_under_poprun(tiny, tmp_path):
    poprun = ["poprun", "--num-instances=2", "--num-replicas=2", "--offline-mode=yes"]
    with Processes(tmp_path) as processes:
        code, output = processes.run(
            [*poprun, *IPUBENCH, "train", "--config", tiny, "--benchmark.backend=ipu", "--compile-only"]
        )
    assert code == 0, output
