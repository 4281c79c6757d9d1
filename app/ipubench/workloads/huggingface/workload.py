"""The Hugging Face workload."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, Iterator

from ipubench.launch.rank import RankInfo
from ipubench.planning.model_info import ModelInfo
from ipubench.planning.plan import synthetic_length
from ipubench.results.result import Result
from ipubench.workloads.huggingface.architecture import Architecture, Head, resolve
from ipubench.workloads.huggingface.keys import HuggingFaceConfig
from ipubench.workloads.huggingface.model_config import check_params
from ipubench.workloads.protocol import Consumed, DataSpec, ModelSpec, OpenDataset, Spec, Workload
from ipubench.workloads.synthetic import SYNTHETIC_KEYS

if TYPE_CHECKING:
    import torch

_GENERATING = (Head.CAUSAL_LM, Head.SEQ_TO_SEQ_LM, Head.WHISPER)


class HuggingFaceWorkload(Workload[HuggingFaceConfig]):
    schema = HuggingFaceConfig

    def data(self, config: HuggingFaceConfig) -> DataSpec | None:
        return _SyntheticInputs(config) if config.workload.huggingface else None

    def model(self, config: HuggingFaceConfig) -> ModelSpec | None:
        return _Model(config) if config.workload.huggingface else None

    def result_rows(self, result: Result) -> Iterator[tuple[str, str]]:
        if inputs := (result.model_extra or {}).get("synthetic_inputs"):
            yield "inputs", str(inputs)


class _HuggingFaceSpec(Spec):
    keys: tuple[str, ...] = (
        "workload.huggingface",
        "workload.trust_remote_code",
        "workload.params",
        "workload.image_size",
    )

    def __init__(self, config: HuggingFaceConfig) -> None:
        self._config = config
        self.label = str(config.workload.huggingface)

    @cached_property
    def _architecture(self) -> Architecture:
        return resolve(self._config.workload)


class _SyntheticInputs(_HuggingFaceSpec, DataSpec):
    fixed_shapes = True

    def __init__(self, config: HuggingFaceConfig) -> None:
        super().__init__(config)
        self.kind = "varied" if config.train_dataset.varied else "synthetic"
        self.keys += ("workload.sequence_length", *SYNTHETIC_KEYS)

    def length(self, instances: int) -> int:
        return synthetic_length(self._config.train_iterator, self._config.ipu_options, instances)

    def open(self, rank: RankInfo) -> OpenDataset:
        from ipubench.workloads.huggingface.dataset import SyntheticSamples

        config, length = self._config, self.length(rank.world_size)
        dataset = SyntheticSamples(self._architecture, config.train_dataset, length, config.benchmark.trains)
        return OpenDataset(dataset, length)

    def figures(self, consumed: Consumed) -> dict[str, Any]:
        architecture = self._architecture
        size = f"{architecture.sequence_length:,} tokens"
        if architecture.head is Head.IMAGE_CLASSIFICATION:
            size = "images of {} x {}".format(*architecture.image_size)
        return {"synthetic_inputs": f"{size}, for {architecture.class_name}"}


class _Model(_HuggingFaceSpec, ModelSpec):
    can_be_rebuilt = True

    def check(self, data: DataSpec) -> None:
        model_config = self._architecture.config
        # The user's own dataset may read params that mean nothing to transformers.
        if not data.user_modules:
            check_params(self._config.workload, model_config)

    def notes(self) -> Iterator[str]:
        if not self._config.benchmark.trains and self._architecture.head in _GENERATING:
            yield "This is one forward pass over whole sequences; generating token by token is not measured."

    def info(self) -> ModelInfo:
        return ModelInfo(size_keys="a smaller model, or fewer layers in workload.params")

    def build(self, data: DataSpec, eager: bool) -> torch.nn.Module:
        from ipubench.workloads.huggingface.model import build_model

        config = self._config
        return build_model(
            self._architecture,
            trains=config.benchmark.trains,
            eager=eager,
            trust_remote_code=config.workload.trust_remote_code,
        )
