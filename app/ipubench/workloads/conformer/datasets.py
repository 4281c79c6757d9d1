"""The Conformer's two datasets, described without torch: synthetic samples, and a real speech corpus."""

from __future__ import annotations

from typing import Any, Iterator

from ipubench.launch.rank import RankInfo
from ipubench.planning.plan import synthetic_length
from ipubench.results.result import Result, Speech
from ipubench.workloads.conformer.corpus.listing import Listing
from ipubench.workloads.conformer.corpus.shards import count_utterances
from ipubench.workloads.conformer.keys import ConformerConfig
from ipubench.workloads.protocol import BatchCounter, Consumed, DataSpec, OpenDataset
from ipubench.workloads.synthetic import SYNTHETIC_KEYS

# The usual shift between filterbank frames, which gives a synthetic sample its length in seconds.
_FRAME_SECONDS = 0.01


class _PaddedFeatures(DataSpec):
    label = "the built-in dataset"
    fixed_shapes = True

    def __init__(self, config: ConformerConfig) -> None:
        self._config = config
        self.dtype = config.train_dataset.dtype
        features = config.encoder.max_len * config.encoder.input_size * (2 if self.dtype == "FLOAT16" else 4)
        self.sample_bytes = features + 8 * (2 * config.decoder.max_len + 3)
        self.keys = ("encoder.max_len", "encoder.input_size", "decoder.max_len", "decoder.vocab_size")
        self.keys += ("train_dataset.use_generated_data",)

    def problems(self) -> Iterator[str]:
        return self._config.vocabulary_problems()

    def _audio_figures(self, audio_seconds_per_sec: float) -> dict[str, Any]:
        real_time_factor = None if self._config.benchmark.trains else 1 / audio_seconds_per_sec
        return {"audio_seconds_per_sec": audio_seconds_per_sec, "real_time_factor": real_time_factor}


class SyntheticData(_PaddedFeatures):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__(config)
        self.kind = "varied" if config.train_dataset.varied else "synthetic"
        self.keys += SYNTHETIC_KEYS

    def length(self, instances: int) -> int:
        return synthetic_length(self._config.train_iterator, self._config.ipu_options, instances)

    def open(self, rank: RankInfo) -> OpenDataset:
        from ipubench.workloads.conformer.synthetic import GenerateDataset

        return OpenDataset(GenerateDataset(self._config), self.length(rank.world_size))

    def figures(self, consumed: Consumed) -> dict[str, Any]:
        return self._audio_figures(consumed.samples_per_sec * self._config.encoder.max_len * _FRAME_SECONDS)


class SpeechData(_PaddedFeatures):
    kind = "speech"

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__(config)
        conf = config.train_conf
        stages = {"spec_aug_conf": conf.spec_aug, "shuffle_conf": conf.shuffle, "sort_conf": conf.sort}
        self.keys += tuple(
            f"train_conf.{name}." for name in type(conf).model_fields if stages.get(name, True)
        )
        self.keys += (
            "vocab.",
            *(f"train_dataset.{key}" for key in ("data_mode", "data_list", "skip_unreadable")),
        )

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from self._config.must_be_equal("train_conf.fbank_conf.num_mel_bins", "encoder.input_size")

    def length(self, instances: int) -> int:
        return count_utterances(Listing(self._config))

    def open(self, rank: RankInfo) -> OpenDataset:
        from ipubench.workloads.conformer.speech.dataset import SpeechDataset

        dataset = SpeechDataset(self._config, rank.index, rank.world_size)
        return OpenDataset(dataset, dataset.listed, splits_itself=True, notes=dataset.notes)

    def counter(self) -> BatchCounter:
        from ipubench.workloads.conformer.speech.metadata import Tally

        return Tally()

    def figures(self, consumed: Consumed) -> dict[str, Any]:
        def dropped(prefix: str) -> dict[str, int]:
            """Counted from the start of the run."""
            counts = consumed.whole_run.items()
            return {key[len(prefix) :]: int(count) for key, count in counts if key.startswith(prefix)}

        totals = consumed.measured
        speech = Speech(
            padding_share=1 - totals["frames"] / totals["padded_frames"],
            served_from_cache=totals["repeated"] > 0,
            filtered=dropped("filtered."),
            unreadable=dropped("unreadable."),
        )
        return {"speech": speech, **self._audio_figures(totals["audio_seconds"] / consumed.seconds)}

    def caveats(self, result: Result) -> Iterator[str]:
        conf, plan = self._config.train_conf, result.plan
        if result.speech and result.speech.served_from_cache:
            yield "The corpus is smaller than the run, so it was repeated and served from cache, not from disk."
        elif conf.sort:
            sorted_at_once = conf.sort_conf.sort_size * max(self._config.train_iterator.num_workers, 1)
            if plan.steps * plan.samples_per_step < min(sorted_at_once, (plan.dataset_length or 0) / 2):
                yield "Sorting puts short utterances first, and this run saw few others; run longer or turn it off."
