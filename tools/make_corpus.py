"""Remake datasets/tiny_speech with espeak-ng: python tools/make_corpus.py [FOLDER]"""

from __future__ import annotations

import io
import json
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "app"))

from ipubench.workloads.conformer.keys.data import FbankConf  # noqa: E402
from ipubench.workloads.conformer.speech.fbank import Fbank  # noqa: E402

RATE = 16000
VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb-scotland", "en-gb+f2")
WORDS_A_MINUTE = (140, 155, 170)
TOKENS = ("<blank>", "<unk>", "\u2581", "'", *string.ascii_lowercase, "<sos/eos>")
SENTENCES = (
    "good morning",
    "open the window",
    "the kettle is hot",
    "we missed the last train",
    "it's going to rain",
    "turn left at the bridge",
    "six boxes arrived today",
    "a quiet night at sea",
    "please call me back",
    "the jury has gone home",
    "bring your own cup",
    "snow fell on the hills",
    "that puzzle took a week",
    "who left the gate open",
    "bread and olive oil",
    "the clock struck nine",
    "don't wake the dog",
    "her garden faces south",
    "count to twenty",
    "the river froze in march",
    "thank you",
    "mix the flour and eggs",
    "our flight leaves at dawn",
    "keep the change",
)


def speak(text: str, voice: str, pace: int) -> np.ndarray:
    command = ["espeak-ng", "--stdout", "-a", "80", "-v", voice, "-s", str(pace), text]
    wave, rate = soundfile.read(io.BytesIO(subprocess.run(command, check=True, capture_output=True).stdout))
    return (soxr.resample(wave, rate, RATE) * 2**15).round().clip(-(2**15), 2**15 - 1).astype(np.int16)


def main(folder: Path) -> None:
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    fbank, random = Fbank(FbankConf(), RATE), np.random.default_rng(0)
    lines, features = [], []
    for number, text in enumerate(SENTENCES):
        wave = speak(text, VOICES[number % len(VOICES)], WORDS_A_MINUTE[number % len(WORDS_A_MINUTE)])
        name = f"audio/{number:02}.flac"
        soundfile.write(folder / name, wave, RATE)
        lines.append(json.dumps({"key": f"{number:02}", "wav": name, "txt": text}))
        features.append(fbank(wave.astype(np.float32), random))
    frames = np.concatenate(features).astype(float)
    stats = {
        "mean_stat": frames.sum(axis=0).round(2).tolist(),
        "var_stat": (frames**2).sum(axis=0).round(2).tolist(),
        "frame_num": len(frames),
    }
    for name, rows in {
        "data.list": lines,
        "dictionary.txt": [f"{token} {label}" for label, token in enumerate(TOKENS)],
        "global_cmvn": [json.dumps(stats)],
    }.items():
        (folder / name).write_text("".join(f"{row}\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "datasets" / "tiny_speech")
