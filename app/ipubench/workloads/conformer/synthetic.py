"""Synthetic speech samples, sized from the config."""

from __future__ import annotations

from typing import Any, Mapping, Tuple

import numpy as np
import torch
from torch.utils.data import Dataset

from ipubench.config import Config, flatten, nest
from ipubench.config.load import read_settings
from ipubench.config.problems import validate
from ipubench.errors import InputError
from ipubench.launch.rank import find_rank
from ipubench.planning.plan import synthetic_length
from ipubench.workloads.conformer import costs
from ipubench.workloads.conformer.keys import ConformerConfig
from ipubench.workloads.synthetic import use_processor

Sample = Tuple[int, torch.Tensor, int, torch.Tensor, torch.Tensor, int]

_KEYS = (
    "benchmark.task",
    "decoder.max_len",
    "decoder.vocab_size",
    "encoder.input_size",
    "encoder.max_len",
    "extends",
    "ipu_options.device_iterations",
    "ipu_options.gradient_accumulation",
    "ipu_options.num_replicas",
    "train_dataset.dtype",
    "train_dataset.random_seed",
    "train_dataset.sample_cost_ms",
    "train_dataset.varied",
    "train_iterator.batch_size",
    "train_iterator.num_workers",
)


class GenerateDataset(Dataset[Sample]):
    """Items are `(0, features, feature length, decoder input, decoder target, target length)`.

    `config` is a dict as `yaml.safe_load` gives it, or what `load_config` returns. Keys that do not affect
    the dataset are ignored.
    """

    uses_worker_info = False

    def __init__(self, config: Mapping[str, Any] | Config) -> None:
        given = config.given() if isinstance(config, Config) else flatten(config)
        relevant = nest({key: given[key] for key in _KEYS if key in given})
        checked = validate(ConformerConfig, read_settings(ConformerConfig, relevant))
        for problem in checked.vocabulary_problems():
            raise InputError(problem)
        self._length = synthetic_length(checked.train_iterator, checked.ipu_options, _instances(given))
        self._data = data = checked.train_dataset
        self._vocabulary = checked.decoder.vocab_size
        generator = torch.Generator().manual_seed(data.random_seed)
        shape = (checked.encoder.max_len, checked.encoder.input_size)
        features = torch.randn(shape, generator=generator, dtype=torch.float32)
        self._features = features.half() if data.dtype == "FLOAT16" else features
        self._target = torch.ones(checked.decoder.max_len, dtype=torch.int64)
        self.thread_safe = data.is_free

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        if not -self._length <= index < self._length:
            raise IndexError(f"index {index} is out of range for a dataset of {self._length} samples")
        if self._data.sample_cost_ms:
            use_processor(self._data.sample_cost_ms)
        if self._data.varied:
            return self._varied(int(index) % self._length)
        features, target = self._features, self._target
        return 0, features, features.shape[0], target, target, target.shape[0]

    def _varied(self, index: int) -> Sample:
        random = np.random.default_rng([self._data.random_seed, index])
        most_frames, bins = self._features.shape
        frames = int(random.integers((most_frames + 1) // 2, most_frames + 1))
        features = torch.zeros_like(self._features)
        generator = torch.Generator().manual_seed(int(random.integers(2**63)))
        features[:frames] = torch.randn(frames, bins, generator=generator, dtype=torch.float32)

        # Few enough labels that CTC can align them even if all are equal.
        most_labels = min(len(self._target) - 1, max(costs.subsampled(frames) + 1, 0) // 2)
        count = int(random.integers((most_labels + 1) // 2, most_labels + 1))
        labels = torch.from_numpy(random.integers(1, self._vocabulary - 1, count))
        target_in, target_out = torch.zeros_like(self._target), torch.zeros_like(self._target)
        target_in[0] = target_out[count] = self._vocabulary - 1
        target_in[1 : count + 1] = target_out[:count] = labels
        return 0, features, frames, target_in, target_out, count + 1


def _instances(given: Mapping[str, Any]) -> int:
    rank = find_rank()
    count = given.get("NumInstances", rank.world_size) if rank.launcher else 1
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise InputError(f"NumInstances is {count!r}, but should be a whole number, 1 or more")
    return count
