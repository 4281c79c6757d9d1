"""The whole check of one model: the SDK's rules, the operations, the memory and the cuts."""

from __future__ import annotations

from bisect import bisect_right
from typing import Any, Sequence

import torch

from ipubench.backends.ipu.check import stages as staging
from ipubench.backends.ipu.check.cuts import Cutter
from ipubench.backends.ipu.check.graph import Graph
from ipubench.backends.ipu.check.meta_model import MetaModel
from ipubench.backends.ipu.check.record import Check, Ipu, Problem, Problems
from ipubench.backends.ipu.check.stages import Cut
from ipubench.backends.ipu.check.tracer import trace
from ipubench.backends.ipu.memory import IPU_BYTES, memory_is_enforced, parameter_shortfall
from ipubench.backends.ipu.pipeline import path_of, stage_starts
from ipubench.backends.ipu.rules import MAX_IPUS_PER_INSTANCE, broken_rules, ipus_per_replica
from ipubench.config import Config
from ipubench.errors import InputError
from ipubench.host.memory import size
from ipubench.launch.rank import RankInfo
from ipubench.planning.model_info import ModelInfo
from ipubench.results.formatting import counted

_PIPELINE = "ipu_options.pipeline"


class Checker:
    """Takes a copy of the model without storage when it is made, so that PopTorch may then wrap the original."""

    def __init__(self, model: torch.nn.Module, label: str, config: Config, rank: RankInfo) -> None:
        self._label, self._config, self._rank = label, config, rank
        self._starts, self._path_errors = stage_starts(model, config.ipu_options.pipeline)
        weights = [weight for weight in model.parameters() if not torch.nn.parameter.is_lazy(weight)]
        self._sizes = ModelInfo(
            parameters=sum(weight.numel() for weight in weights),
            frozen_parameters=sum(weight.numel() for weight in weights if not weight.requires_grad),
        )
        dtype = torch.float16 if config.trainer.dtype == "FLOAT16" else torch.float32
        self._model: MetaModel | Exception
        try:
            self._model = MetaModel.of(model, dtype)
        except Exception as error:
            self._model = error

    def check(self, micro_batch: Any, ipus: int | None = None, in_data: Sequence[Problem] = ()) -> Check:
        """Check the config's cuts, or the best ones for `ipus` IPUs. `in_data` are problems of the dataset."""
        config, problems = self._config, Problems(certain=list(in_data))
        graph = self._trace(micro_batch, problems)
        if graph and ipus:
            return self._check_best_cuts(graph, ipus, problems)
        self._check_rules(config, self._path_errors, problems)
        if graph is None:
            ipus = ipus or ipus_per_replica(config.ipu_options)
            # Without a whole trace, it is not known which parameters the model uses.
            if shortfall := parameter_shortfall(staging.parameter_bytes(config), self._sizes, ipus):
                problems.add(f"The model cannot fit, if it uses all its parameters: {shortfall}.", _PIPELINE)
            return self._record(problems, traced=False)
        for name in self._starts:
            if name and name not in graph.calls:
                what = f"{path_of(name)} is never called, so it starts no stage."
                problems.add(what, _PIPELINE, "Name a module that `forward` calls.")
        if self._path_errors:
            # The stages would not be those that the user meant, so none are reported.
            return self._record(problems)
        return self._check_cuts(graph, staging.cuts_of(graph, self._starts), config, problems)

    def _trace(self, micro_batch: Any, problems: Problems) -> Graph | None:
        if isinstance(self._model, MetaModel):
            return trace(self._model, micro_batch, self._config.benchmark.trains, problems)
        error = f"{type(self._model).__name__}: {self._model}"
        problems.add(f"The model cannot be copied, so it was not traced. {error}", "the model")
        return None

    def _check_rules(self, config: Config, path_errors: Sequence[str], problems: Problems) -> None:
        for sentence in (
            *path_errors,
            *broken_rules(config.ipu_options, config.benchmark.trains, self._rank),
        ):
            problems.add(f"{sentence}.", "the config", is_certain=True)

    def _check_best_cuts(self, graph: Graph, ipus: int, problems: Problems) -> Check:
        cutter = Cutter(graph, self._config)
        cuts = cutter.propose(ipus) or cutter.propose(ipus, within_memory=False)
        if not cuts:
            raise InputError(
                f"the model cannot be cut for {ipus} IPUs: a stage starts at a module that `forward` calls once, "
                "and too few of those have weights or matrix products; lower --ipus"
            )
        options = {"pipeline": _pipeline(cuts), **_options_to_change(cuts, self._config)}
        config = self._config.replace({f"ipu_options.{key}": value for key, value in options.items()})
        self._check_rules(config, (), problems)
        fields: dict[str, Any] = {"notes": [f"In the config, {error}." for error in self._path_errors]}
        if ipus == ipus_per_replica(self._config.ipu_options) and not self._path_errors:
            configured = staging.stages_of(graph, staging.cuts_of(graph, self._starts), self._config)
            fields["configured_balance"] = staging.balance(staging.ipus_of(configured))
        return self._check_cuts(graph, cuts, config, problems, proposal=cuts, **fields)

    def _check_cuts(
        self,
        graph: Graph,
        cuts: Sequence[Cut],
        config: Config,
        problems: Problems,
        proposal: Sequence[Cut] | None = None,
        **fields: Any,
    ) -> Check:
        """Check these cuts. If an IPU cannot fit, `proposal` is replaced by the cuts for the fewest IPUs."""
        stages = staging.stages_of(graph, cuts, config)
        ipus = staging.ipus_of(stages)
        _check_shared_weights(graph, cuts, problems)
        if overfull := [ipu for ipu in ipus if ipu.cannot_fit]:
            proposal = _cuts_for_fewest_ipus(graph, config)
            fields["fewest_ipus"] = fewest_ipus = _ipu_count(proposal) if proposal else None
            is_certain = memory_is_enforced(config.ipu_options) and not graph.uncertainty
            for ipu in overfull:
                needed = size(ipu.memory_bytes)
                what = f"IPU {ipu.index} cannot fit: it needs at least {needed}, and has {size(IPU_BYTES)}."
                if graph.uncertainty:
                    what += f" This is unconfirmed, because {graph.uncertainty}."
                problems.add(what, _PIPELINE, _memory_fix(ipu, config, fewest_ipus), is_certain=is_certain)
        if proposal:
            fields["proposed_pipeline"] = _pipeline(proposal)
            fields["proposed_options"] = _options_to_change(proposal, self._config)
        fields.update(balance=staging.balance(ipus), fill_share=staging.fill_share(len(stages), config))
        return self._record(problems, stages=stages, ipus=ipus, **fields)

    def _record(self, problems: Problems, traced: bool = True, **fields: Any) -> Check:
        fields.update(model=self._label, ipu_bytes=IPU_BYTES, config=self._config.to_dict())
        return Check(problems=problems.certain, unconfirmed=problems.unconfirmed, traced=traced, **fields)


def _cuts_for_fewest_ipus(graph: Graph, config: Config) -> list[Cut] | None:
    total_bytes = staging.parameter_bytes(config).total
    weights = staging.weight_uses(graph)
    sizes = [
        total_bytes(weight.values, weight.values if weight in graph.trained else 0) for weight in weights
    ]
    if max(sizes, default=0) > IPU_BYTES:
        return None
    counts = range(max(1, -(-sum(sizes) // IPU_BYTES)), MAX_IPUS_PER_INSTANCE + 1)
    return next(filter(None, map(Cutter(graph, config).propose, counts)), None)


def _ipu_count(cuts: Sequence[Cut]) -> int:
    return 1 + max(cut.ipu for cut in cuts)


def _pipeline(cuts: Sequence[Cut]) -> list[tuple[str, int]]:
    return [(path_of(cut.module), cut.ipu) for cut in cuts[1:]]


def _options_to_change(cuts: Sequence[Cut], config: Config) -> dict[str, float]:
    """The other keys of `ipu_options` that need new values for a pipeline with these cuts."""
    options = config.ipu_options
    changed: dict[str, float] = {}
    if config.benchmark.trains and options.gradient_accumulation < 2 * len(cuts) - 1:
        changed["gradient_accumulation"] = 2 * len(cuts) - 1
    if 1 < len(options.available_memory_proportion) < _ipu_count(cuts):
        changed["available_memory_proportion"] = min(options.available_memory_proportion)
    return changed


def _check_shared_weights(graph: Graph, cuts: Sequence[Cut], problems: Problems) -> None:
    starts = [cut.node for cut in cuts]
    shared = []
    for weight, uses in staging.weight_uses(graph).items():
        ipus = sorted({cuts[bisect_right(starts, node) - 1].ipu for node in uses})
        if len(ipus) > 1 and weight in graph.trained:
            shared.append(f"The weight {weight.name} is used on IPUs {' and '.join(map(str, ipus))}")
    if shared:
        others = f", as are {len(shared) - 1} more" if len(shared) > 1 else ""
        what = f"{shared[0]}{others}; a pipeline may refuse to train that."
        problems.add(what, _PIPELINE, "Put the modules that share it on one IPU.")


def _memory_fix(ipu: Ipu, config: Config, fewest_ipus: int | None) -> str:
    options, memory = config.ipu_options, ipu.memory
    if fewest_ipus:
        fix = f"Use the cuts proposed for {counted(fewest_ipus, 'IPU')}"
    else:
        fix = f"Use a smaller model (no cuts fit, even for {MAX_IPUS_PER_INSTANCE} IPUs)"
    can_shard = options.num_replicas > 1 and not options.replicated_tensor_sharding
    alternatives = {
        "set ipu_options.optimizer_state_offchip": memory.optimizer_state > 0,
        "set ipu_options.replicated_tensor_sharding": memory.optimizer_state > 0 and can_shard,
        "lower train_iterator.batch_size": memory.stash > ipu.memory_bytes - IPU_BYTES,
        "set trainer.dtype to FLOAT16": config.trainer.dtype != "FLOAT16",
    }
    return ", or ".join([fix, *(alternative for alternative, helps in alternatives.items() if helps)]) + "."
