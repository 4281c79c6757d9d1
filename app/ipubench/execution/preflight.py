"""What is settled about a run before torch is needed."""

from __future__ import annotations

from typing import Any, Sized

from ipubench.config import Config
from ipubench.errors import InputError
from ipubench.launch.rank import RankInfo
from ipubench.planning.plan import Plan, make_plan, samples_per_step, synthetic_length
from ipubench.workloads.conformer.corpus import count_utterances
from ipubench.workloads.custom import user_code as workload


def under_launcher(config: Config, rank: RankInfo) -> tuple[Config, list[str]]:
    """The config with PopRun's replica count, and a note if that changed it."""
    asked = config.ipu_options.num_replicas
    if rank.replicas in (None, asked):
        return config, []
    note = (
        f"The launcher's {rank.replicas} replicas in each instance override ipu_options.num_replicas {asked}."
    )
    return config.replace({"ipu_options.num_replicas": rank.replicas}), [note]


def data_kind(config: Config) -> str:
    if config.workload.dataset:
        return "workload"
    if not config.train_dataset.use_generated_data:
        return "speech"
    return "varied" if config.train_dataset.varied else "synthetic"


def own_dataset(config: Config) -> Any:
    """The user's dataset, or None if the config names none."""
    if not config.workload.dataset:
        return None
    dataset = workload.build(config, "workload.dataset")
    if not (_is_stream(dataset) or (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__"))):
        raise InputError(
            f"workload.dataset: {config.workload.dataset} returned a {type(dataset).__name__}, but should return "
            "something with __len__ and __getitem__, or a torch IterableDataset"
        )
    return dataset


def plan_for(config: Config, instances: int, own: Any) -> Plan:
    """`own` is what `own_dataset` gave."""
    if own is None:
        is_speech = data_kind(config) == "speech"
        length = count_utterances(config) if is_speech else synthetic_length(config, instances)
        return make_plan(config, instances, length)
    with workload.blamed(config, f"workload.dataset: len() of {config.workload.dataset}"):
        own_length = len(own) if isinstance(own, Sized) else None
    needed = samples_per_step(config) * instances
    if own_length is not None and own_length < needed:
        raise InputError(
            f"workload.dataset: {config.workload.dataset} has {own_length} samples, but one step takes {needed}; "
            "lower train_iterator.batch_size or ipu_options.gradient_accumulation"
        )
    return make_plan(config, instances, own_length)


def _is_stream(dataset: Any) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(dataset, IterableDataset)
