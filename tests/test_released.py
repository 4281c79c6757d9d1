"""The bundled configs give the plan, the seeded losses and the stored fields that the first release gave."""

import json
import subprocess

import pytest

from ipubench.config import flatten
from tests.support import IPUBENCH, ROOT, Processes

RELEASE = "ce6ce4c"
# These depend on the clock, on the machine's load or on the folder that the code is in.
VARYING = (
    *(
        "started",
        "seconds",
        "samples_per_sec",
        "interval",
        "loader_",
        "step_",
        "compile_seconds",
        "first_batch",
    ),
    *("warmup_seconds", "peak_", "audio_", "tflops", "matmul_", "instances", "notes", "environment.commit"),
    *("config.train_dataset.data_list", "config.vocab.vocab_path", "config.normalizer.cmvn"),
)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.mark.parametrize(
    "words",
    [
        *(["plan", f"--config={name}"] for name in ("train", "conformer_medium", "pod16", "pod64", "speech")),
        *(["train", f"--config={name}", "--benchmark.steps=2"] for name in ("train", "speech")),
    ],
    ids=" ".join,
)
def test_stored_fields_are_unchanged(released, cli, tmp_path, words):
    words = [*words, "--benchmark.backend=cpu"]
    with Processes(tmp_path) as processes:
        code, output = processes.run(
            [*IPUBENCH, *words, "--output=old.json"], PYTHONPATH=str(released / "app")
        )
    assert code == 0, output
    old, new = flatten(json.loads((tmp_path / "old.json").read_text())), flatten(cli(*words).json)
    assert old.keys() <= new.keys()
    stable = [key for key in old if not key.startswith(VARYING)]
    assert {key: new[key] for key in stable} == {key: old[key] for key in stable}
