import re
import shutil
import sys

import pytest

from tests.support import Processes


def test_graphcores_file(cli, graphcore):
    plan = cli("plan", "--config", graphcore, "--train_dataset.use_generated_data", "true").json
    assert (plan["dataset_length"], plan["samples_per_step"], plan["global_batch_size"]) == (9216, 288, 288)
    assert plan["parameters"] == 44_605_970
    assert {"val_dataset.*", "compute_cer.*", "encoder.zero_triu"} <= set(plan["no_effect"])
    assert "--train_dataset.use_generated_data true" in cli("plan", "--config", graphcore).err


@pytest.mark.parametrize(
    ("name", "batch"), [("conformer_medium", 288), ("pod16", 16128), ("pod64", 16128), ("train", 4)]
)
def test_bundled_configs_keep_the_sdks_rules(cli, name, batch):
    assert cli("plan", "--config", name, "--benchmark.backend", "ipu").json["global_batch_size"] == batch


def test_the_launchers_replicas_win(cli, tiny, monkeypatch):
    for name, value in {"NUM_TOTAL_REPLICAS": 4, "NUM_LOCAL_REPLICAS": 2, "REPLICA_INDEX_OFFSET": 0}.items():
        monkeypatch.setenv(f"POPDIST_{name}", str(value))
    done = cli(
        "plan", "--config", tiny, "--ipu_options.gradient_accumulation=3", "--ipu_options.device_iterations=2"
    )
    found = [
        done.json[key] for key in ("instances", "samples_per_step", "global_batch_size", "dataset_length")
    ]
    assert found == [2, 24, 24, 96]
    assert done.out.count("The launcher's 2 replicas") == 1


def test_a_warm_up_longer_than_the_run(cli):
    done = cli("train", "--benchmark.warmup_steps", "1000")
    assert done.code == 2 and "benchmark.warmup_steps is 1000" in done.err and done.json is None


def test_lengths_that_ctc_cannot_align(cli, tiny):
    done = cli("train", "--encoder.max_len", "84")
    assert done.code == 2 and "20 frames" in done.err and "decoder.max_len 48" in done.err
    assert cli("plan", "--config", tiny, "--encoder.max_len", "30").code == 2
    assert cli("train", "--config", tiny, "--encoder.max_len", "31").code == 0


def test_a_step_too_large_for_memory(cli):
    done = cli("train", "--ipu_options.gradient_accumulation", "100000000")
    assert done.code == 2
    assert all(
        part in done.err for part in ("needs", "bytes", "are free", "ipu_options.gradient_accumulation")
    )
    assert "would not fit" in cli("plan", "--ipu_options.gradient_accumulation", "100000000").out


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_a_step_too_large_for_shared_memory(cli, monkeypatch):
    usage = shutil.disk_usage("/dev/shm")._replace(free=64 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    done = cli(
        "train",
        "--benchmark.loader=torch",
        "--benchmark.mode=loader",
        "--ipu_options.gradient_accumulation=144",
    )
    assert done.code == 2 and "shared memory" in done.err and "67,108,864 bytes" in done.err


def test_commands_that_need_no_torch_do_not_import_it(tmp_path):
    script = """
import sys
from ipubench.cli import main
from tests.support import ROOT
result = str(ROOT / "tests/fixtures/result_v1.json")
assert main(["plan"]) == main(["plan", "--config", "speech"]) == 0
assert main(["compare", result, result]) == main(["report", result]) == 0
assert "torch" not in sys.modules
"""
    with Processes(tmp_path) as processes:
        code, output = processes.run([sys.executable, "-c", script])
    assert code == 0, output


def test_host_memory_is_a_lower_bound_that_says_what_it_leaves_out(cli, tiny):
    out = cli("plan", "--config", tiny).out
    assert re.search(r"host memory +at least", out) and re.search(r"not counted +Python, torch", out)
