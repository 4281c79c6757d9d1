"""Small corpora on disk, and ways to read them."""

from __future__ import annotations

import io
import itertools
import json
import string
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

from ipubench import load_config
from ipubench.workloads.conformer.speech.dataset import SpeechDataset
from ipubench.workloads.conformer.speech.metadata import EPOCH, UTTERANCE_ID, Tally

ROOT = Path(__file__).resolve().parents[4]
BUNDLED = ROOT / "datasets" / "tiny_speech"
SAMPLES = ROOT.parent / "shared" / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs WeNet's and Graphcore's sample files")

TOKENS = ["<blank>", "<unk>", "\u2581", *string.ascii_lowercase, "<sos/eos>"]
PLAIN = {
    "train_conf.speed_perturb": False,
    "train_conf.spec_aug": False,
    "train_conf.shuffle": False,
    "train_conf.sort": False,
    "train_conf.fbank_conf.dither": 0,
}
PAIRS = {"train_iterator.batch_size": 2}
SKIP = {"train_dataset.skip_unreadable": True}


def noise(seconds, rate=16000, seed=0):
    return np.random.default_rng(seed).integers(-3000, 3000, round(seconds * rate), np.int16)


def encoded(wave, rate=16000, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, wave, rate, subtype, format=kind)
    return file.getvalue()


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


class Corpus:
    def __init__(self, folder):
        self.folder, self.lines, self.mode = folder, [], "raw"
        self.list, self.dictionary = folder / "data.list", folder / "dictionary.txt"
        self.dictionary.write_text("".join(f"{token} {i}\n" for i, token in enumerate(TOKENS)), "utf-8")

    def add(self, audio=0.3, txt="ab", name=None, **fields):
        """`audio` is a file's bytes, or seconds of noise, or None for no file."""
        name = name or f"{len(self.lines)}.wav"
        if audio is not None:
            data = audio if isinstance(audio, bytes) else encoded(noise(audio, seed=len(self.lines)))
            (self.folder / name).write_bytes(data)
        return self.line(json.dumps({"key": name, "wav": name, "txt": txt, **fields}, ensure_ascii=False))

    def add_shard(self, texts, mode="w", seconds=0.3):
        self.mode, name = "shard", f"{len(self.lines)}.tar"
        members = []
        for i, text in enumerate(texts):
            members += [(f"u{i}.txt", text.encode()), (f"u{i}.wav", encoded(noise(seconds, seed=i)))]
        write_tar(self.folder / name, members, mode)
        return self.line(name)

    def line(self, text):
        self.lines.append(text)
        self.list.write_text("".join(f"{line}\n" for line in self.lines), "utf-8")
        return self

    def settings(self):
        return {
            "train_dataset.use_generated_data": False,
            "train_dataset.data_mode": self.mode,
            "train_dataset.data_list": str(self.list),
            "train_dataset.dtype": "FLOAT32",
            "vocab.vocab_path": str(self.dictionary),
            "decoder.vocab_size": len(TOKENS),
            "decoder.max_len": 12,
            "encoder.max_len": 120,
            "train_iterator.batch_size": 1,
            "ipu_options.gradient_accumulation": 1,
        }

    def config(self, settings=()):
        return load_config({}, {**self.settings(), **dict(settings)})

    def read(self, count, settings=PLAIN):
        return take(SpeechDataset(self.config(settings)), count)


def take(items, count):
    return list(itertools.islice(items, count))


def ids(items):
    return [(int(item[0][EPOCH]), int(item[0][UTTERANCE_ID])) for item in items]


def totals(items):
    tally = Tally()
    for item in items:
        tally.add([field[None] for field in item])
    return tally.totals()


def dropped(items):
    return {reason: count for reason, count in totals(items).items() if "." in reason}


def same(first, second):
    return len(first) == len(second) and all(a.equal(b) for x, y in zip(first, second) for a, b in zip(x, y))
