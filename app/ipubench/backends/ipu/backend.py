"""The IPU backend, described without importing torch or the Poplar SDK."""

from __future__ import annotations

import hashlib
import time
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterable, Iterator, Sequence

from ipubench.backends.ipu.memory import memory_is_enforced, parameter_shortfall
from ipubench.backends.ipu.pipeline import missing_modules
from ipubench.backends.ipu.rules import check_rules, ipus_per_replica
from ipubench.backends.protocol import Backend, Executor, Setup, Unavailable
from ipubench.config import Config
from ipubench.config.run_keys import IpuOptions
from ipubench.errors import InputError
from ipubench.launch.rank import RankInfo
from ipubench.planning.model_info import ModelInfo

if TYPE_CHECKING:
    import torch

    from ipubench.launch.group import Group

# These set the size of a step on every backend.
_STEP_SIZE = ("num_replicas", "gradient_accumulation", "device_iterations")
_OVERRIDE = (
    "`ipubench check` shows more. To compile all the same, add --skip-check or set ipu_options.skip_check."
)


class IpuBackend(Backend):
    name = "ipu"
    default_loader = "poptorch"
    exclusive = True
    runs_eagerly = False
    own_keys = tuple(f"ipu_options.{key}" for key in IpuOptions.model_fields if key not in _STEP_SIZE)

    def build(self, setup: Setup, group: Group) -> Executor:
        from ipubench.backends.ipu.executor import IpuExecutor
        from ipubench.backends.ipu.sdk import device_options

        # DistributedDataParallel would broadcast instance 0's weights. The SDK assumes that they are equal.
        if setup.instances > 1:
            group.check_same("model", {"the digest of its starting weights": _digest(setup.model)})

        def barrier() -> float:
            start = time.perf_counter()
            group.gather("the next step")
            return time.perf_counter() - start

        options = device_options(setup.config, group.rank)
        if any(getattr(module, "track_running_stats", False) for module in setup.model.modules()):
            # Each replica updates its own running statistics, which PopTorch refuses while it broadcasts buffers.
            options.broadcastBuffers(False)
        return IpuExecutor(setup, options, barrier)

    def is_installed(self) -> bool:
        return find_spec("poptorch") is not None

    def is_required(self, config: Config) -> bool:
        return config.ipu_options.compile_only or config.ipu_options.use_ipu_model

    def why_unavailable(self, config: Config) -> Unavailable | None:
        from ipubench.backends.ipu.executor import is_simulated
        from ipubench.backends.ipu.sdk import import_poptorch

        try:
            poptorch = import_poptorch()
        except InputError as error:
            # Someone who installed PopTorch wants to know how to repair it; anyone else needs no advice.
            wants_advice = (
                self.is_installed() or self.is_required(config) or config.benchmark.backend == self.name
            )
            return Unavailable(str(error) if wants_advice else "PopTorch is not installed")
        if config.ipu_options.compile_only or is_simulated(config) or poptorch.ipuHardwareIsAvailable():
            return None
        return Unavailable(
            "PopTorch finds no IPU",
            "check `gc-monitor`, or set ipu_options.use_ipu_model or ipu_options.compile_only to do without one",
        )

    def check(self, config: Config, rank: RankInfo) -> None:
        check_rules(config, rank)

    def check_model(self, config: Config, model: ModelInfo) -> None:
        if missing := list(missing_modules(model.modules, config.ipu_options.pipeline, is_outline=True)):
            raise InputError("\n".join(missing))
        shortfall = parameter_shortfall(config, model, ipus_per_replica(config))
        is_certain = model.uses_every_parameter and memory_is_enforced(config)
        if shortfall and is_certain and not config.ipu_options.skip_check:
            raise InputError(f"the model cannot fit: {shortfall}. {_OVERRIDE}")

    def compile_check(self, setup: Setup, rank: RankInfo) -> Callable[[Any], Sequence[str]] | None:
        if setup.config.ipu_options.skip_check:
            return None
        from ipubench.backends.ipu.check.run import Checker

        checker = Checker(setup.model, "the model", setup.config, rank)

        def check(micro_batch: Any) -> list[str]:
            found = checker.check(micro_batch)
            if found.problems:
                problems = (f"  {problem}" for problem in found.problems)
                raise InputError("\n".join(["the model cannot run on an IPU:", *problems, _OVERRIDE]))
            return [f"  {problem}" for problem in found.unconfirmed]

        return check

    def plan_notes(self, config: Config, model: ModelInfo, is_chosen: bool) -> Iterator[str]:
        if not (is_chosen or config.ipu_options.pipeline):
            return
        for problem in missing_modules(model.modules, config.ipu_options.pipeline, is_outline=True):
            yield f"It would not run on IPUs: {problem}."
        if shortfall := parameter_shortfall(config, model, ipus_per_replica(config)):
            condition = "" if model.uses_every_parameter else ", if it uses all its parameters"
            yield f"It cannot fit{condition}: {shortfall}."
        yield "`ipubench check` says whether PopTorch can compile the model, and what each IPU must hold."

    def ignored_keys(self, config: Config) -> Iterator[str]:
        options = config.ipu_options
        if not options.enable_profiling:
            yield "ipu_options.profile_path"
        if options.replicated_tensor_sharding and options.num_replicas == 1:
            yield "ipu_options.replicated_tensor_sharding"
        if options.use_ipu_model:
            yield "ipu_options.executable_cache_dir"

    def plan_rows(self, config: Config, instances: int) -> Iterator[tuple[str, str]]:
        ipus = ipus_per_replica(config)
        yield "IPUs", f"{ipus * config.ipu_options.num_replicas * instances}, {ipus} in each replica"

    def only_compiles(self, config: Config) -> bool:
        return config.ipu_options.compile_only

    def with_profiling(self, config: Config) -> Config:
        return config.replace({"ipu_options.enable_profiling": True})

    def open_loader(
        self, config: Config, dataset: Any, rank: RankInfo, splits_itself: bool
    ) -> ContextManager[Iterable[Any]]:
        from ipubench.backends.ipu.loader import open_poptorch_loader

        return open_poptorch_loader(config, dataset, rank, splits_itself)


def _digest(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().float().numpy().tobytes())
    return digest.hexdigest()[:16]
