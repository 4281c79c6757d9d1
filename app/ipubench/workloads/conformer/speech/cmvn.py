"""Global mean and variance statistics, from WeNet's JSON or Kaldi's text."""

from __future__ import annotations

import json
import re

import numpy as np
from numpy.typing import NDArray

from ipubench.errors import InputError
from ipubench.workloads.conformer.keys import ConformerConfig
from ipubench.workloads.conformer.speech.textfile import read_text

_VARIANCE_FLOOR = 1e-20
_FIX = (
    "it should be WeNet's JSON (mean_stat, var_stat, frame_num) or Kaldi's text "
    "(compute-cmvn-stats --binary=false), or pass --normalizer.cmvn null"
)


def load_cmvn(config: ConformerConfig) -> tuple[NDArray[np.float32], NDArray[np.float32]] | None:
    """Each bin's mean and inverse standard deviation; None for synthetic data or where no file is named."""
    path = config.normalizer.cmvn
    if path is None or config.train_dataset.use_generated_data:
        return None
    text = read_text("normalizer.cmvn", path, _FIX)
    try:
        sums, squares, frames = _from_json(text) if text.lstrip().startswith("{") else _from_kaldi(text)
        if sums.ndim != 1 or sums.shape != squares.shape:
            raise ValueError("the sums and the sums of squares are not two rows of one length")
        if not (0 < frames < np.inf and np.isfinite([sums, squares]).all()):
            raise ValueError("the statistics must be finite, and the count of frames above 0")
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"normalizer.cmvn is {path}, which is not valid ({cause}); {_FIX}") from None
    if len(sums) != (bins := config.train_conf.fbank_conf.num_mel_bins):
        raise InputError(
            f"normalizer.cmvn is {path}, which has {len(sums)} bins, but "
            f"train_conf.fbank_conf.num_mel_bins is {bins}; make them equal or pass --normalizer.cmvn null"
        )
    mean = sums / frames
    variance = np.maximum(squares / frames - mean**2, _VARIANCE_FLOOR)
    return mean.astype(np.float32), (variance**-0.5).astype(np.float32)


def _from_json(text: str) -> tuple[NDArray[np.float64], NDArray[np.float64], float]:
    stats = json.loads(text)
    return np.array(stats["mean_stat"], float), np.array(stats["var_stat"], float), float(stats["frame_num"])


def _from_kaldi(text: str) -> tuple[NDArray[np.float64], NDArray[np.float64], float]:
    """A matrix of two rows: the sums, then the count of frames; the sums of squares, then 0."""
    matrix = re.fullmatch(r"[^\[]*\[([^\]]*)\]\s*", text)
    numbers = np.array(matrix[1].split() if matrix else [], float)
    if len(numbers) < 4 or len(numbers) % 2 or numbers[-1] != 0:
        raise ValueError("not a matrix of two rows in square brackets")
    first, second = numbers.reshape(2, -1)
    return first[:-1], second[:-1], float(first[-1])
