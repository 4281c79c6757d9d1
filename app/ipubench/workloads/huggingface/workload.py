"""The Hugging Face workload."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, Iterator

from ipubench.errors import InputError
from ipubench.launch.rank import RankInfo
from ipubench.planning.model_info import ModelInfo
from ipubench.planning.plan import synthetic_length
from ipubench.results.result import Result
from ipubench.workloads.huggingface.architecture import GENERATING, Architecture, Head, resolve
from ipubench.workloads.huggingface.keys import HuggingFaceConfig
from ipubench.workloads.huggingface.model_config import check_params
from ipubench.workloads.protocol import Consumed, DataSpec, ModelSpec, OpenDataset, Spec, Workload
from ipubench.workloads.synthetic import SYNTHETIC_KEYS

if TYPE_CHECKING:
    import torch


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
        return resolve(self._config.workload, self._config.benchmark.generates)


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
        dataset = SyntheticSamples(self._architecture, config.train_dataset, length, config.benchmark.task)
        return OpenDataset(dataset, length)

    def figures(self, consumed: Consumed) -> dict[str, Any]:
        architecture = self._architecture
        size = f"{architecture.sequence_length:,} tokens"
        if architecture.head is Head.IMAGE_CLASSIFICATION:
            size = "images of {} x {}".format(*architecture.image_size)
        elif self._config.benchmark.generates:
            size = "audio of full length" if architecture.head is Head.WHISPER else f"prompts of {size}"
        return {"synthetic_inputs": f"{size}, for {architecture.class_name}"}


class _Model(_HuggingFaceSpec, ModelSpec):
    can_be_rebuilt = True
    can_generate = True

    def __init__(self, config: HuggingFaceConfig) -> None:
        super().__init__(config)
        self.keys += ("workload.lora." if config.workload.lora.r else "workload.lora.r",)
        if config.benchmark.trains:
            self.keys += ("trainer.activation_checkpointing",)
        if config.benchmark.generates:
            self.keys += ("workload.new_tokens",)

    def check(self, data: DataSpec) -> None:
        model_config = self._architecture.config
        # The user's own dataset may read params that mean nothing to transformers.
        if not data.user_modules:
            check_params(self._config.workload, model_config)
            predicts_next = self._config.benchmark.trains and self._architecture.head is Head.CAUSAL_LM
            if predicts_next and self._architecture.sequence_length < 2:
                raise InputError(
                    "workload.sequence_length is 1, but a causal model learns to predict each token from those "
                    "before it, so it needs 2 or more"
                )

    def notes(self) -> Iterator[str]:
        benchmark = self._config.benchmark
        if benchmark.task == "inference" and self._architecture.head in GENERATING:
            yield "This is one forward pass over whole sequences; to generate, set benchmark.task to generate."
        if benchmark.generates:
            yield "This measures transformers' generate, greedy and with its cache, and not a serving engine."
        if self._config.workload.lora.r and not benchmark.trains:
            yield "The LoRA adapters are not merged into the weights; merged, they would cost nothing."

    def info(self) -> ModelInfo:
        return ModelInfo(size_keys="a smaller model, or fewer layers in workload.params")

    def build(self, data: DataSpec, eager: bool) -> torch.nn.Module:
        from ipubench.workloads.huggingface.model import build_model

        config = self._config
        return build_model(
            self._architecture,
            config.workload,
            task=config.benchmark.task,
            eager=eager,
            checkpoints=config.benchmark.trains and config.trainer.activation_checkpointing,
        )
