"""The workload that runs the user's own dataset, model, or both."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, Optional, Sized

from ipubench.config import Config, run_keys
from ipubench.config.fields import Reference
from ipubench.errors import InputError
from ipubench.launch.rank import RankInfo
from ipubench.planning.plan import samples_per_step
from ipubench.workloads.custom.user_code import Factory
from ipubench.workloads.protocol import DataSpec, ModelSpec, OpenDataset, Spec, Workload

if TYPE_CHECKING:
    import torch


class CustomKeys(run_keys.WorkloadKeys):
    dataset: Optional[Reference] = None
    """`module:callable` that takes the config as a dict and returns your dataset."""
    model: Optional[Reference] = None
    """`module:callable` that returns your model. Its `forward` takes a batch's fields and gives the loss."""


class CustomConfig(Config):
    workload: CustomKeys = CustomKeys()


class CustomWorkload(Workload[CustomConfig]):
    schema = CustomConfig

    def data(self, config: CustomConfig) -> DataSpec | None:
        return _UserData(config, "workload.dataset") if config.workload.dataset else None

    def model(self, config: CustomConfig) -> ModelSpec | None:
        return _UserModel(config, "workload.model") if config.workload.model else None


class _UserSpec(Spec):
    # The user's code gets the whole config, and may read any key.
    keys = ("",)

    def __init__(self, config: CustomConfig, key: str) -> None:
        self._config = config
        self._factory = Factory(key, config.value(key))
        self.label = self._factory.reference
        self.user_modules = (self._factory.module_name,)


class _UserData(_UserSpec, DataSpec):
    kind = "workload"

    @cached_property
    def _dataset(self) -> Any:
        return self._factory.call(self._config)

    def open(self, rank: RankInfo) -> OpenDataset:
        from torch.utils.data import IterableDataset

        factory = self._factory
        dataset = self._dataset
        is_map_style = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if not (is_map_style or isinstance(dataset, IterableDataset)):
            raise InputError(
                f"{factory} returned a {type(dataset).__name__}, but should return something with __len__ and "
                "__getitem__, or a torch IterableDataset"
            )
        with factory.reporting_errors(f"{factory.key}: len() of {factory.reference}"):
            length = len(dataset) if isinstance(dataset, Sized) else None
        needed = samples_per_step(self._config.train_iterator, self._config.ipu_options) * rank.world_size
        if length is not None and length < needed:
            raise InputError(
                f"{factory} has {length} samples, but one step takes {needed}; "
                "lower train_iterator.batch_size or ipu_options.gradient_accumulation"
            )
        return OpenDataset(dataset, length)


class _UserModel(_UserSpec, ModelSpec):
    def build(self, data: DataSpec, eager: bool) -> torch.nn.Module:
        from ipubench.workloads.custom.model import build_model

        return build_model(self._factory, self._config)

    def check(self, data: DataSpec) -> None:
        self._factory.find()
