"""What a workload supplies: its config sections, a `DataSpec` and a `ModelSpec`.

The dataset and the model of one job may come from different workloads. `plan`, `compare` and `report` use
these descriptions too, so torch is imported only inside the methods that need it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Iterable, Mapping, Protocol, Sequence, TypeVar

from ipubench.config import Config
from ipubench.launch.rank import RankInfo
from ipubench.planning.model_info import ModelInfo
from ipubench.results.result import Result

if TYPE_CHECKING:
    import torch

C = TypeVar("C", bound=Config)
Totals = Mapping[str, float]


@dataclass(frozen=True)
class OpenDataset:
    dataset: Any
    """Map-style, or a torch IterableDataset. It may have `collate_fn` and `thread_safe` attributes."""
    length: int | None
    """Samples in an epoch, over all instances; None if that is unknown."""
    splits_itself: bool = False
    """A stream that already shards itself among instances and workers."""
    notes: Sequence[str] = ()

    @property
    def has_own_collate(self) -> bool:
        return getattr(self.dataset, "collate_fn", None) is not None


class BatchCounter(Protocol):
    """Adds up what a run's batches held. It runs inside the measured window, so it must be cheap."""

    def add(self, batch: Any) -> None: ...

    def totals(self) -> Totals:
        """Figures that can be summed over instances."""


@dataclass(frozen=True)
class Consumed:
    """What the whole job consumed."""

    samples_per_sec: float
    seconds: float
    measured: Totals = field(default_factory=dict)
    """The batch counters' totals in the measured steps."""
    whole_run: Totals = field(default_factory=dict)
    """The same with the warm-up included."""


class Spec(ABC):
    """What the descriptions of a dataset and of a model have in common."""

    label: str
    """How a message refers to it."""
    keys: tuple[str, ...] = ()
    """Prefixes of the workloads' config keys that it reads. The others are reported as having no effect."""
    user_modules: tuple[str, ...] = ()
    """Modules of the user's own code, at which error messages should point."""

    def problems(self) -> Iterable[str]:
        """What is wrong with its keys, in sentences. Every config is checked with this as it loads."""
        return ()


class DataSpec(Spec):
    kind: str
    """The `data` field of a result."""
    dtype: str | None = None
    """The type of its floating-point fields, if the config decides it."""
    sample_bytes: int | None = None
    fixed_shapes = False
    """Its samples have one shape and the default collation, so a whole step can be collated at once."""

    @abstractmethod
    def open(self, rank: RankInfo) -> OpenDataset:
        """Build the dataset. The global random generators have just been seeded."""

    def length(self, instances: int) -> int | None:
        """For `plan`. Override this where the length can be found without building the dataset."""
        return self.open(RankInfo(world_size=instances)).length

    def counter(self) -> BatchCounter | None:
        return None

    def figures(self, consumed: Consumed) -> Mapping[str, Any]:
        """Extra fields for the result."""
        return {}

    def caveats(self, result: Result) -> Iterable[str]:
        """What a reader should know before trusting this result."""
        return ()


class ModelSpec(Spec):
    has_tuned_path = False
    """It has a faster implementation for `benchmark.path: tuned`, which may also change the allocator."""
    can_be_rebuilt = False
    """Building it has no side effects, so a run may first build it without storage to see whether it fits."""
    can_generate = False
    """For `benchmark.task: generate` it builds a model whose `forward` returns a `Generated`."""

    @abstractmethod
    def build(self, data: DataSpec, eager: bool) -> torch.nn.Module:
        """The model, in FLOAT32 on the host. Its `forward` takes a batch's fields.

        It returns the mean loss in training, and the model's output in inference. The global random generators
        have just been seeded. `eager` is false where the backend compiles the model to a static graph.
        """

    def notes(self) -> Iterable[str]:
        """What the user should know about how this model is run."""
        return ()

    def info(self) -> ModelInfo:
        """What is known without building the model. ipubench finds out the rest by building it."""
        return ModelInfo()

    def check(self, data: DataSpec) -> None:
        """Raise an InputError if the model cannot be trained on this data. `plan` calls this too."""
        return


class Workload(ABC, Generic[C]):
    """A new workload sets `schema`, and returns its dataset or model where the config selects it."""

    schema: type[C]
    """A subclass of `Config` with the workload's own sections and keys."""

    def data(self, config: C) -> DataSpec | None:
        return None

    def model(self, config: C) -> ModelSpec | None:
        return None

    def identity(self, result: Result) -> Mapping[str, Any]:
        """Values that must be equal for two results to be comparable. Every workload sees every result."""
        return {}

    def result_rows(self, result: Result) -> Iterable[tuple[str, str]]:
        """The extra fields of a result, as labels and values for the terminal and the report."""
        return ()
