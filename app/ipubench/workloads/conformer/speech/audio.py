"""Read an utterance's length from the audio header, and decode its samples at a given rate."""

from __future__ import annotations

import io
import os
import re
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Iterator

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from ipubench.workloads.conformer.corpus.listing import read_span
from ipubench.workloads.conformer.corpus.utterance import Unreadable, Utterance

# libsndfile reads a WAV file that was cut off as a shorter one, and says so only in its log.
_SHORT_DATA = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
# A program that writes a WAV file to a pipe cannot know its size, and claims about 2 or 4 GiB.
_UNKNOWN_BYTES = 0x7F00_0000
_UNKNOWN_SAMPLES = 2**63 - 1
_FULL_SCALE = np.float32(2**15)


@dataclass(frozen=True)
class Segment:
    """The part of a file that an utterance covers."""

    first: int
    samples: int
    rate: int

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def samples_at(self, rate: int, speed: float) -> int:
        return round(self.samples * rate / (self.rate * speed))


def read_header(utterance: Utterance) -> Segment:
    with _opened(utterance) as file:
        rate, length, short = file.samplerate, file.frames, _SHORT_DATA.search(file.extra_info)
    if short and int(short[2]) < int(short[1]) < _UNKNOWN_BYTES:
        raise Unreadable(
            f"{utterance.where} is damaged: cut off after {short[2]} of {short[1]} bytes of audio"
        )
    if length == _UNKNOWN_SAMPLES:
        raise Unreadable(f"{utterance.where} is damaged: its header gives no length; encode it again")
    first = round(utterance.start * rate)
    if first > length:
        raise Unreadable(
            f"{utterance.where} lasts {length / rate:.2f} s, but start is {utterance.start:g}", "bad_line"
        )
    last = length if utterance.end is None else min(length, round(utterance.end * rate))
    return Segment(first, last - first, rate)


def decode(utterance: Utterance, segment: Segment, rate: int, speed: float) -> NDArray[np.float32]:
    """The first channel on the 16-bit scale, with exactly `segment.samples_at(rate, speed)` samples."""
    with _opened(utterance) as file:
        if segment.first:
            file.seek(segment.first)
        # libsndfile's own conversion to float is several times slower than NumPy's.
        is_int16 = file.subtype == "PCM_16"
        read = file.read(segment.samples, "int16" if is_int16 else "float32", always_2d=True)[:, 0]
    if len(read) < segment.samples:
        raise Unreadable(
            f"{utterance.where} is damaged: cut off after {len(read)} of {segment.samples} samples"
        )
    if not is_int16 and not np.abs(read).max() < 1e6:
        raise Unreadable(f"{utterance.where} is damaged: it has samples that are not finite or are enormous")
    wave: NDArray[np.float32] = read.astype(np.float32) if is_int16 else read * _FULL_SCALE
    if segment.rate * speed != rate:
        # Speed perturbation equals resampling from a scaled rate, so one pass changes both speed and rate.
        wave = soxr.resample(wave, segment.rate * speed, rate)
    wanted = segment.samples_at(rate, speed)
    return wave[:wanted] if len(wave) >= wanted else np.pad(wave, (0, wanted - len(wave)))


@contextmanager
def _opened(utterance: Utterance) -> Iterator[soundfile.SoundFile]:
    try:
        data = read_span(utterance.path, *utterance.member) if utterance.member else utterance.data
        # Given a path, soundfile would guess the format from its suffix and hide the cause of an OSError.
        source = os.open(utterance.path, os.O_RDONLY) if data is None else io.BytesIO(data)
        with soundfile.SoundFile(source) as file:
            yield file
    except OSError as error:
        raise Unreadable(f"{utterance.where} cannot be read: {error.strerror}", "missing") from None
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise Unreadable(f"{utterance.where} is damaged, or is not WAV or FLAC: {cause}") from None
