"""The benchmarks' three ordinary jobs run to their end on their generated data."""

import re

import pytest

from benchmarks.jobs.prepare import prepare
from tests.support import Processes


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("job", "flags", "pattern", "limits", "saved"),
    [
        # Chance is an accuracy of 0.1 for the images, and a loss of about 4 for the characters.
        ("image_classifier", "--epochs=1 --image-size=16", r"validation accuracy (\S+)", (0.5, 1), "last.pt"),
        ("small_gpt", "--max-steps=100 --width=32", r"validation loss (\S+)", (0, 3.5), "best.pt"),
        # Learning would take minutes, so this one need only stay near chance, which is a loss of 1.39.
        (
            "text_classifier",
            "--epochs=0.02 --max-length=16",
            r"'eval_loss': '?([\d.]+)",
            (1, 2),
            "config.json",
        ),
    ],
    ids=["image_classifier", "small_gpt", "text_classifier"],
)
def test_a_job_validates_and_saves_its_model(tmp_path, job, flags, pattern, limits, saved):
    if job == "text_classifier":
        pytest.importorskip("transformers")
    with Processes(tmp_path) as processes:
        code, output = processes.run(
            [*prepare(job, tmp_path), *flags.split()], PYTHONPATH="", HF_HUB_OFFLINE="1"
        )
    assert code == 0, output
    assert limits[0] <= float(re.findall(pattern, output)[-1]) <= limits[1]
    assert (tmp_path / "output" / saved).exists()
