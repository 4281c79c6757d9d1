"""Filterbanks with dither on one core, in audio seconds a second: python -m benchmarks.fbank

Needs torchaudio and kaldi-native-fbank.
"""

from __future__ import annotations

import sys
import time
from functools import partial

import kaldi_native_fbank
import numpy as np
import soundfile
import torch
from torchaudio.compliance import kaldi

from benchmarks import ROOT
from benchmarks.turns import Targets, ratio, take_turns
from ipubench.workloads.conformer.keys.data import FbankConf
from ipubench.workloads.conformer.speech.fbank import Fbank

RATE = 16000
CONF = FbankConf(num_mel_bins=80, dither=0.1)
TURN_SECONDS = 0.3


def with_torchaudio(wave):
    with torch.inference_mode():
        return kaldi.fbank(wave, num_mel_bins=CONF.num_mel_bins, dither=CONF.dither, energy_floor=0.0)


def with_kaldi_native(wave):
    options = kaldi_native_fbank.FbankOptions()
    options.mel_opts.num_bins = CONF.num_mel_bins
    options.frame_opts.dither = CONF.dither
    fbank = kaldi_native_fbank.OnlineFbank(options)
    fbank.accept_waveform(RATE, wave)
    fbank.input_finished()
    return [fbank.get_frame(frame) for frame in range(fbank.num_frames_ready)]


def rate(compute, wave, seconds: int) -> float:
    compute(wave)
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
        compute(wave)
        calls += 1
    return calls * seconds / elapsed


def main() -> int:
    torch.set_num_threads(1)
    files = sorted((ROOT / "datasets" / "tiny_speech" / "audio").glob("*.flac"))
    speech = np.concatenate([soundfile.read(file, dtype="int16")[0] for file in files]).astype(np.float32)
    ours = partial(Fbank(CONF, RATE), random=np.random.default_rng(0))
    targets = Targets()
    for seconds in (1, 4, 12):
        print(f"Utterances of {seconds} s")
        wave = speech[: seconds * RATE]
        # Each gets its input in the form that it takes fastest.
        contenders = {
            "ipubench": partial(rate, ours, wave, seconds),
            "torchaudio": partial(rate, with_torchaudio, torch.from_numpy(wave)[None], seconds),
            "kaldi-native-fbank": partial(rate, with_kaldi_native, wave.tolist(), seconds),
        }
        rates = take_turns(contenders, rounds=7)
        for peer in ("torchaudio", "kaldi-native-fbank"):
            targets.at_least(f"{seconds} s, against {peer}", ratio(rates, "ipubench", peer), 1.5)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
