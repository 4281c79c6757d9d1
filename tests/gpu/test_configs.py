"""Configs on the CUDA backend, with a simulated GPU behind it."""

import pytest

from tests.gpu.work import KERNEL_SECONDS

FLAGS = (
    "--workload.dataset=tests.gpu.work:Data",
    "--trainer.dtype=FLOAT32",
    "--train_iterator.num_workers=0",
    "--benchmark.steps=4",
)


@pytest.fixture(autouse=True)
def small_peak(monkeypatch):
    monkeypatch.setattr("ipubench.probe.profiling.matmul._SIZES", {"cuda": (64,)})


def test_training_is_timed_to_the_end_of_the_queued_work(cli, gpu):
    done = cli("train", *FLAGS, "--workload.model=tests.gpu.work:Model", "--profile")
    assert done.code == 0, done.err
    result = done.json
    assert (result["backend"], result["environment"]["device"]) == ("cuda", gpu.NAME)
    assert result["seconds"] >= 4 * KERNEL_SECONDS and result["updates_applied"] == 4
    assert result["peak_device_memory_bytes"] == 10 * gpu.BLOCK_BYTES
    # The host leaves the forward pass at once, so only the device's clock can charge it for the kernel.
    assert result["phases"]["forward"] >= 0.99 * KERNEL_SECONDS
    shown = {row["name"]: row["ms"] for row in result["profile"] if row["kind"] == "phase"}
    assert shown["forward"] >= 990 * KERNEL_SECONDS and "device" not in shown


def test_inference_takes_a_model_output_and_waits_for_it(cli, gpu):
    pytest.importorskip("transformers")
    done = cli(
        "train", *FLAGS, "--workload.model=tests.gpu.work:WithModelOutput", "--benchmark.task=inference"
    )
    assert done.code == 0, done.err
    assert done.json["latency_percentiles"]["p50"] >= KERNEL_SECONDS


def test_running_out_of_memory_names_the_key_to_lower(cli, gpu):
    done = cli("train", *FLAGS, "--workload.model=tests.gpu.work:Model", "--workload.params.percent=101")
    assert done.code == 5 and "out of memory on Simulated GPU; lower train_iterator.batch_size" in done.err


def test_only_the_weights_of_a_model_count_against_the_host(cli):
    flags = (
        "--ipu_options.gradient_accumulation=1",
        "--train_iterator.num_workers=0",
        "--benchmark.backend=cuda",
    )
    shown = cli("plan", "--config=conformer_medium", *flags).out
    # It has 44.6 million parameters, which take 170 MiB.
    assert "at least 17" in shown and "680.6 MiB, on the device" in shown
