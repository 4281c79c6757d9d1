"""The last release, run from this checkout's history, and the files that it stored.

The fixtures are real output, with neutral paths and host names. `compile_v1.json` came from the stand-in SDK.
"""

import html
import json
import subprocess
import sys
from pathlib import Path

import pytest

from ipubench.analysis.records import BisectState, TuneState
from ipubench.config import flatten
from ipubench.report.page import KINDS
from ipubench.results.records import read_record
from ipubench.results.result import Compilation
from tests.analysis.repositories import CONFIG, commit, git, new_repository, work, write
from tests.support import IPUBENCH, ROOT, Processes

RELEASE = "71be8e8"
FIXTURES = ROOT / "tests/fixtures"
# These depend on the clock, on the machine's load or on the folder that the code is in.
VARYING = (
    *("started", "seconds", "samples_per_sec", "interval", "loader_", "step_", "phases", "instances."),
    *("compile_seconds", "first_batch", "warmup_seconds", "validation_seconds", "peak_", "notes"),
    *("audio_", "real_time", "tokens_per_sec", "padded_tokens_per_sec", "tflops", "matmul_"),
    *(
        "environment.commit",
        "config.train_dataset.data_list",
        "config.vocab.vocab_path",
        "config.normalizer.cmvn",
    ),
)
CONFORMERS = ("train", "speech", "conformer_medium", "pod16", "pod64")
# Each Hugging Face config with the keys that leave one narrow layer or stage of its model.
NARROW = {"num_hidden_layers": 1, "hidden_size": 24}
SHRUNK = {
    "bert_base": NARROW,
    "gpt2": {"n_layer": 1, "n_embd": 24},
    "vit_b16": NARROW,
    "resnet50": {"depths": [1], "hidden_sizes": [16], "embedding_size": 8},
}
SHORT = ("--benchmark.backend=cpu", "--benchmark.steps=2", "--benchmark.warmup_steps=1")
ONE_SAMPLE = (
    *("--train_iterator.batch_size=1", "--train_iterator.num_workers=0", "--ipu_options.pipeline=[]"),
    *("--ipu_options.gradient_accumulation=1", "--ipu_options.device_iterations=1"),
)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The variables under which Python imports the release."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder / "app")}


def case(*words, slow=False):
    return pytest.param(
        words, id=" ".join(words[:2]), marks=[pytest.mark.slow, pytest.mark.exhaustive] if slow else []
    )


def shrunk(name):
    params = (f"--workload.params.{key}={value}" for key, value in SHRUNK[name].items())
    return case("train", f"--config={name}", *SHORT, *ONE_SAMPLE, *params, slow=True)


@pytest.mark.parametrize(
    "words",
    [
        *(case("plan", f"--config={name}", "--benchmark.backend=cpu") for name in CONFORMERS),
        *(case("plan", f"--config={name}", "--benchmark.backend=cpu", slow=True) for name in SHRUNK),
        *(case("train", f"--config={name}", *SHORT) for name in ("train", "speech")),
        case("train", "--config=conformer_medium", *SHORT, *ONE_SAMPLE, slow=True),
        *map(shrunk, SHRUNK),
        case("check", "--config=conformer_medium", "--ipus=4", slow=True),
        case("check", "--config=bert_base", slow=True),
        # The measured steps cross the end of an epoch, with its short batch and its validation pass.
        case("watch", "--steps=70", "--", sys.executable, str(ROOT / "examples/train_digits.py")),
    ],
)
def test_stored_fields_are_unchanged(released, cli, tmp_path, words):
    if words[1].partition("=")[2] in SHRUNK:
        pytest.importorskip("transformers")
    with Processes(tmp_path) as processes:
        code, output = processes.run([*IPUBENCH, words[0], "--output=old.json", *words[1:]], **released)
    assert code == 0, output
    old, new = leaves(json.loads((tmp_path / "old.json").read_text())), leaves(cli(*words).json)
    stable = [key for key in old if not key.startswith(VARYING)]
    assert {key for key in old if not key.startswith(("notes", "environment.commit"))} <= new.keys()
    if old.get("data") == "script":
        stable.remove("flops_per_sample")  # the release did not count a script's
    if old.get("path") == "tuned":
        # Its products may go through another library, which rounds differently.
        new.update({key: pytest.approx(new[key], rel=1e-4) for key in new if key.startswith("losses")})
    assert {key: old[key] for key in stable} == {key: new[key] for key in stable}


def leaves(stored):
    """Dotted keys that also reach into lists, so that a row may gain a field."""
    fields = {}
    for key, value in flatten(stored).items():
        if isinstance(value, list):
            fields.update(
                leaves({key: {"length": len(value), **{str(n): item for n, item in enumerate(value)}}})
            )
        else:
            fields[key] = value
    return fields


# No command reads a stored plan.
@pytest.mark.parametrize(
    "path", sorted({*FIXTURES.glob("*_v1.json")} - {FIXTURES / "plan_v1.json"}), ids=lambda path: path.stem
)
def test_version_1_files_open_without_losing_a_field(path):
    record = read_record(path, *KINDS, BisectState, Compilation, TuneState)
    assert record.model_dump(mode="json", exclude_unset=True) == json.loads(path.read_text())


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("script_result", ["105.2", "python train_digits.py", "backward"]),
        ("script_diagnosis", ["155.7", "168.7", "The forward pass takes the longest"]),
        ("check", ["PopTorch cannot compile lerp", "model.py, line 14", "diagonal", "layers__2"]),
        ("bisection", ["104079e Normalise twice", "84f484a Add notes", "Model.forward (work.py:19)"]),
        ("self_test", ["can gate", "40.8%"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_version_1_files_are_shown_in_a_report(cli, tmp_path, name, shown):
    assert cli("report", FIXTURES / f"{name}_v1.json").code == 0
    page = html.unescape((tmp_path / "report.html").read_text())
    assert [text for text in shown if text not in page] == []


# Runs the release's `bisect` up to the point where it has chosen the file for its state.
STATE_PATH = """
import sys
from ipubench.analysis.bisect import run
from ipubench.cli import main
run._SavedGates = lambda *arguments: sys.exit(print(arguments[-1]))
main(sys.argv[1:])
"""


@pytest.mark.parametrize(
    "job", [["--config=bench.yaml"], ["--", sys.executable, "work.py"]], ids=["config", "script"]
)
def test_a_bisection_that_the_release_left_unfinished_resumes(released, cli, tmp_path, monkeypatch, job):
    repo = new_repository(tmp_path / "repo", {"bench.yaml": CONFIG, "work.py": work()})
    for subject in ("Add notes", "Normalise twice", "Extend the notes"):
        write(repo, {"NOTES": subject})
        commit(repo, subject)
    good, first, second, bad = git(repo, "rev-list", "--reverse", "HEAD").split()
    monkeypatch.chdir(repo)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # With no time for another gate, the outcome rests on the saved verdicts alone.
    words = ["bisect", f"--good={good}", "--threshold=20", "--max-seconds=0.01", *job]
    with Processes(repo) as processes:
        code, output = processes.run([sys.executable, "-c", STATE_PATH, *words], **released)
    assert code == 0, output

    state = json.loads((FIXTURES / "bisect_state_v1.json").read_text())
    for step, gated in zip(state["steps"], (bad, first)):
        step.update(base=good, commit=gated)
    path = Path(output.splitlines()[-1])
    write(path.parent, {path.name: json.dumps(state)})
    done = cli(*words)
    assert done.json, done.err
    assert (done.json["outcome"], done.json["candidates"]) == ("unconfirmed", [second, bad])
    assert [step["comparison"]["verdict"] for step in done.json["steps"]] == ["regression", "pass"]
