"""Mistakes in a job get their cause and the step that helps; notes concern only what the user chose."""

import sys
from importlib.util import find_spec

import pytest

from ipubench.cli import main
from tests.support import workload


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (workload("Numbers", "LeafLoss"), 5, "does not depend on any trainable parameter"),
        (workload("Numbers", "DetachedLoss"), 5, "does not depend on any trainable parameter"),
        (workload("CollatesNothing", "Linear"), 2, "a batch is empty"),
        (
            [*workload("OneShot", "Linear"), "--benchmark.steps=60"],
            2,
            "make its __iter__ start from the beginning",
        ),
        (["--encoder.num_blocks=2000000000"], 2, "lower num_blocks"),
        (
            ["--train_iterator.num_workers=100000"],
            2,
            "num_workers is '100000', but should be less than or equal",
        ),
    ],
)
def test_the_cause_is_named(cli, tiny, flags, code, words):
    done = cli("train", "--config", tiny, *flags)
    assert done.code == code and words in done.err and "batch_size" not in done.err, done.err


def test_a_stream_whose_len_is_wrong_gets_a_note(cli, tiny):
    flags = "--config", tiny, "--benchmark.steps=60"
    assert "len() is 400" in cli("train", *flags, *workload("Overstated", "Linear")).out
    assert (
        "len()"
        not in cli("train", *flags, *workload("Numbers", "Linear"), "--train_iterator.async_mode=0").out
    )


@pytest.mark.parametrize("loader", ["native", "torch", "poptorch"])
@pytest.mark.parametrize(
    ("dataset", "function"), [("BrokenCollate", "collate_fn"), ("Broken", "__getitem__")]
)
def test_an_error_in_a_worker_points_at_the_users_line(cli, tiny, sdk, loader, dataset, function):
    flags = "--train_iterator.num_workers=1", f"--benchmark.loader={loader}"
    done = cli("train", "--config", tiny, *workload(dataset, "Linear"), *flags)
    message, frame = done.err.splitlines()[-2:]
    assert (
        message == "ipubench: KeyError: 'label'"
        and "user_code.py, line" in frame
        and frame.endswith(function)
    )


def test_the_whole_traceback_on_request(tiny, monkeypatch, capsys):
    monkeypatch.setenv("IPUBENCH_TRACEBACK", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["train", "--config", str(tiny), *workload("fails")]) == 2
    assert 'raise KeyError("no such corpus")' in capsys.readouterr().err


def test_a_machine_without_poptorch_gets_one_short_line(cli, tmp_path):
    if find_spec("poptorch"):
        pytest.skip("PopTorch is installed")
    (tmp_path / "own.yaml").write_text("benchmark: {steps: 5}")
    done = cli("train", "--config", "own.yaml", *workload("Numbers", "Linear"))
    (note,) = [line for line in done.out.splitlines() if "PopTorch" in line]
    assert note.endswith("PopTorch is not installed.") and "FLOAT16" not in done.out
    chosen = cli("train", "--config", "own.yaml", *workload("Numbers", "Linear"), "--trainer.dtype=FLOAT16")
    assert "trainer.dtype is FLOAT16" in chosen.out or chosen.json["backend"] == "cuda"
    assert "pip install" in cli("train", "--benchmark.backend=ipu").err
