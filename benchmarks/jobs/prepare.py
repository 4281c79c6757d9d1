"""Sets up an ordinary job in a folder, and prints its command: python -m benchmarks.jobs.prepare JOB FOLDER

The data is generated from a fixed seed. Its labels depend on its content, so there is something to learn.
"""

from __future__ import annotations

import argparse
import csv
import shlex
import shutil
import string
import sys
from pathlib import Path

import numpy as np
from PIL import Image


def write_images(data: Path, rng: np.random.Generator) -> None:
    """JPEG files in ten class folders. A class is a coarse pattern of colours, under finer noise."""
    for label in range(10):
        pattern = rng.uniform(40, 215, (3, 4, 3)).repeat(10, axis=0).repeat(10, axis=1)
        for split, count in (("train", 160), ("val", 16)):
            folder = data / split / f"class_{label}"
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                pixels = (pattern + rng.normal(0, 50, pattern.shape)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).resize((320, 240), Image.BICUBIC).save(
                    folder / f"{number}.jpg", quality=90
                )


def sentences(rng: np.random.Generator, topics: np.ndarray) -> list[str]:
    """One text for each topic given. Words follow Zipf's law, and a fifth of them belong to the topic."""
    letters = list(string.ascii_lowercase)
    words = np.array(["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(4000)])
    texts = []
    for topic in topics:
        ranks = rng.zipf(1.2, 4 + int(rng.lognormal(3.2, 0.6)))
        ranks += 1000 * topic * (rng.random(len(ranks)) < 0.2)
        texts.append(" ".join(words[ranks % len(words)]).capitalize() + ".")
    return texts


def write_labelled_texts(data: Path, rng: np.random.Generator) -> None:
    labels = rng.integers(4, size=4200)
    rows = list(zip(sentences(rng, labels), labels))
    for name, part in (("train.csv", rows[:4000]), ("val.csv", rows[4000:])):
        with open(data / name, "w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *part])


def write_corpus(data: Path, rng: np.random.Generator) -> None:
    (data / "input.txt").write_text("\n".join(sentences(rng, rng.integers(4, size=5000))))


JOBS = {"image_classifier": write_images, "text_classifier": write_labelled_texts, "small_gpt": write_corpus}


def prepare(job: str, folder: Path) -> list[str]:
    """Writes `train.py` and `data/` into the folder. Returns the command, which is to be run there."""
    (folder / "data").mkdir(parents=True, exist_ok=True)
    JOBS[job](folder / "data", np.random.default_rng(0))
    shutil.copyfile(Path(__file__).with_name(f"{job}.py"), folder / "train.py")
    (folder / ".gitignore").write_text("/output/\n")
    return [sys.executable, "train.py"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.folder.exists() and any(args.folder.iterdir()):
        parser.error(f"{args.folder} is not empty")
    print(f"cd {shlex.quote(str(args.folder))} && {shlex.join(prepare(args.job, args.folder))}")
