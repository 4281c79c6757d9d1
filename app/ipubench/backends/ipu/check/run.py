"""The whole check of one model: the SDK's rules, the operations, the memory and the cuts."""

from __future__ import annotations

from bisect import bisect_right
from typing import Any, Iterator, Sequence, TypedDict

import torch

from ipubench.backends.ipu.check import stages as staging
from ipubench.backends.ipu.check.cuts import Cutter
from ipubench.backends.ipu.check.graph import Finding, Graph
from ipubench.backends.ipu.check.meta_model import MetaModel
from ipubench.backends.ipu.check.record import Check, Ipu, Problem, Stage
from ipubench.backends.ipu.check.stages import Cut
from ipubench.backends.ipu.check.tracer import trace
from ipubench.backends.ipu.memory import IPU_BYTES, ParameterBytes, memory_is_enforced, parameter_shortfall
from ipubench.backends.ipu.pipeline import path_of, stage_starts
from ipubench.backends.ipu.rules import MAX_IPUS_PER_INSTANCE, broken_rules, ipus_per_replica
from ipubench.config import Config
from ipubench.errors import InputError
from ipubench.host.memory import size
from ipubench.launch.rank import RankInfo
from ipubench.planning.model_info import ModelInfo
from ipubench.results.formatting import counted

_PIPELINE = "ipu_options.pipeline"


class _Layout(TypedDict, total=False):
    """The fields of a `Check` that describe the stages and the proposal."""

    stages: list[Stage]
    ipus: list[Ipu]
    balance: float | None
    configured_balance: float | None
    fill_share: float
    proposed_pipeline: list[tuple[str, int]] | None
    proposed_options: dict[str, float]
    fewest_ipus: int | None
    notes: list[str]


class Checker:
    """It copies the model without storage at once, so that PopTorch may then wrap the original."""

    def __init__(self, model: torch.nn.Module, label: str, config: Config, rank: RankInfo) -> None:
        self._label, self._config, self._rank = label, config, rank
        self._starts, self._bad_paths = stage_starts(model, config.ipu_options.pipeline)
        weights = [one for one in model.parameters() if not torch.nn.parameter.is_lazy(one)]
        self._sizes = ModelInfo(
            parameters=sum(one.numel() for one in weights),
            frozen_parameters=sum(one.numel() for one in weights if not one.requires_grad),
        )
        self._model: MetaModel | Exception
        try:
            self._model = MetaModel.of(
                model, torch.float16 if config.trainer.dtype == "FLOAT16" else torch.float32
            )
        except Exception as error:
            self._model = error

    def check(self, micro_batch: Any, ipus: int | None = None, more: Sequence[Finding] = ()) -> Check:
        """Check the config's cuts, or the best ones for `ipus` IPUs. `more` are the caller's findings."""
        graph = self._trace(micro_batch)
        if graph.is_complete:
            layout, of_cuts = self._of_best_cuts(graph, ipus) if ipus else self._of_own_cuts(graph)
        else:
            layout, of_cuts = _Layout(), [*self._of_config(self._config), *self._of_parameter_count(ipus)]
        findings = [*more, *graph.findings, *of_cuts]
        return Check(
            model=self._label,
            problems=[one.problem for one in findings if one.is_certain],
            unconfirmed=[one.problem for one in findings if not one.is_certain],
            traced=graph.is_complete,
            ipu_bytes=IPU_BYTES,
            config=self._config.to_dict(),
            **layout,
        )

    def _of_own_cuts(self, graph: Graph) -> tuple[_Layout, list[Finding]]:
        findings = [*self._of_config(self._config), *self._of_uncalled_modules(graph)]
        if self._bad_paths:
            # Its stages would not be those that the user meant.
            return _Layout(), findings
        layout, of_memory = self._lay_out(graph, staging.cuts_of(graph, self._starts), self._config)
        return layout, findings + of_memory

    def _of_best_cuts(self, graph: Graph, ipus: int) -> tuple[_Layout, list[Finding]]:
        cuts = _best_cuts(Cutter(graph, self._config), ipus)
        config = _with_cuts(cuts, self._config)
        layout, findings = self._lay_out(graph, cuts, config)
        # Where these cuts cannot fit, the layout already has another proposal.
        layout = {**_proposal(cuts, self._config), **layout}
        layout["notes"] = [f"In the config, {problem}." for problem in self._bad_paths]
        if ipus == ipus_per_replica(self._config.ipu_options) and not self._bad_paths:
            own = staging.stages_of(graph, staging.cuts_of(graph, self._starts), self._config)
            layout["configured_balance"] = staging.balance(staging.ipus_of(own))
        return layout, [*self._of_config(config, with_paths=False), *findings]

    def _lay_out(self, graph: Graph, cuts: Sequence[Cut], config: Config) -> tuple[_Layout, list[Finding]]:
        stages = staging.stages_of(graph, cuts, config)
        ipus, share = staging.ipus_of(stages), staging.fill_share(len(stages), config)
        layout = _Layout(stages=stages, ipus=ipus, balance=staging.balance(ipus), fill_share=share)
        findings = list(_of_shared_weights(graph, cuts))
        if full := [ipu for ipu in ipus if ipu.cannot_fit]:
            fewest = _fewest(graph, config)
            findings += (_cannot_fit(ipu, graph, config, fewest) for ipu in full)
            layout.update(
                _proposal(fewest, self._config)
                if fewest
                else _Layout(proposed_pipeline=None, proposed_options={})
            )
            layout["fewest_ipus"] = _count(fewest) if fewest else None
        return layout, findings

    def _trace(self, micro_batch: Any) -> Graph:
        if isinstance(self._model, MetaModel):
            return trace(self._model, micro_batch, self._config.benchmark.trains)
        what = (
            f"The model cannot be copied, so it was not traced. {type(self._model).__name__}: {self._model}"
        )
        return Graph(
            [], 0, {}, findings=[Finding(Problem(what=what, where="the model"), False)], is_complete=False
        )

    def _of_config(self, config: Config, with_paths: bool = True) -> Iterator[Finding]:
        broken = broken_rules(config.ipu_options, config.benchmark.trains, self._rank)
        for sentence in (*(self._bad_paths if with_paths else ()), *broken):
            yield Finding(Problem(what=f"{sentence}.", where="the config"), True)

    def _of_uncalled_modules(self, graph: Graph) -> Iterator[Finding]:
        for name in self._starts:
            if name not in graph.calls and name:
                what = f"{path_of(name)} is never called, so it starts no stage."
                yield Finding(
                    Problem(what=what, where=_PIPELINE, fix="Name a module that `forward` calls."), False
                )

    def _of_parameter_count(self, ipus: int | None) -> Iterator[Finding]:
        """Without a whole trace, it is not known which parameters the model uses."""
        config = self._config
        each = ParameterBytes.of(config.ipu_options, config.trainer.dtype, config.optimizer_in_use)
        if shortfall := parameter_shortfall(each, self._sizes, ipus or ipus_per_replica(config.ipu_options)):
            what = f"The model cannot fit, if it uses all its parameters: {shortfall}."
            yield Finding(Problem(what=what, where=_PIPELINE), False)


def _best_cuts(cutter: Cutter, ipus: int) -> list[Cut]:
    if cuts := cutter.propose(ipus) or cutter.propose(ipus, within_memory=False):
        return cuts
    raise InputError(
        f"the model cannot be cut for {ipus} IPUs: a stage starts at a module that `forward` calls once, and too "
        "few of those have weights or matrix products; lower --ipus"
    )


def _fewest(graph: Graph, config: Config) -> list[Cut] | None:
    each = ParameterBytes.of(config.ipu_options, config.trainer.dtype, config.optimizer_in_use)
    sizes = [
        each.total(one.values, one.values * (one in graph.trained)) for one in staging.weight_uses(graph)
    ]
    if max(sizes, default=0) > IPU_BYTES:
        return None
    counts = range(max(1, -(-sum(sizes) // IPU_BYTES)), MAX_IPUS_PER_INSTANCE + 1)
    return next(filter(None, map(Cutter(graph, config).propose, counts)), None)


def _count(cuts: Sequence[Cut]) -> int:
    return 1 + max(cut.ipu for cut in cuts)


def _proposal(cuts: Sequence[Cut], config: Config) -> _Layout:
    options = config.ipu_options
    changed: dict[str, float] = {}
    if config.benchmark.trains and options.gradient_accumulation < 2 * len(cuts) - 1:
        changed["gradient_accumulation"] = 2 * len(cuts) - 1
    if 1 < len(options.available_memory_proportion) < _count(cuts):
        changed["available_memory_proportion"] = min(options.available_memory_proportion)
    return {
        "proposed_pipeline": [(path_of(cut.module), cut.ipu) for cut in cuts[1:]],
        "proposed_options": changed,
    }


def _with_cuts(cuts: Sequence[Cut], config: Config) -> Config:
    proposal = _proposal(cuts, config)
    keys = {"pipeline": proposal["proposed_pipeline"], **proposal["proposed_options"]}
    return config.replace({f"ipu_options.{key}": value for key, value in keys.items()})


def _of_shared_weights(graph: Graph, cuts: Sequence[Cut]) -> Iterator[Finding]:
    starts = [cut.node for cut in cuts]
    shared = {}
    for weight, uses in staging.weight_uses(graph).items():
        ipus = sorted({cuts[bisect_right(starts, node) - 1].ipu for node in uses})
        if len(ipus) > 1 and weight in graph.trained:
            shared[weight.name] = " and ".join(map(str, ipus))
    if shared:
        name, others = next(iter(shared)), f", as are {len(shared) - 1} more" * (len(shared) > 1)
        what = (
            f"The weight {name} is used on IPUs {shared[name]}{others}; a pipeline may refuse to train that."
        )
        yield Finding(
            Problem(what=what, where=_PIPELINE, fix="Put the modules that share it on one IPU."), False
        )


def _cannot_fit(ipu: Ipu, graph: Graph, config: Config, fewest: Sequence[Cut] | None) -> Finding:
    options, memory = config.ipu_options, ipu.memory
    what = (
        f"IPU {ipu.index} cannot fit: it needs at least {size(ipu.memory_bytes)}, and has {size(IPU_BYTES)}."
    )
    if graph.doubt:
        what += f" This is unconfirmed, because {graph.doubt}."
    remedies = {
        f"use the cuts proposed for {counted(_count(fewest), 'IPU')}"
        if fewest
        else f"use a smaller model (no cuts fit, even for {MAX_IPUS_PER_INSTANCE} IPUs)": True,
        "set ipu_options.optimizer_state_offchip": memory.optimizer_state > 0,
        "set ipu_options.replicated_tensor_sharding": (
            memory.optimizer_state > 0 and options.num_replicas > 1 and not options.replicated_tensor_sharding
        ),
        "lower train_iterator.batch_size": memory.stash > ipu.memory_bytes - IPU_BYTES,
        "set trainer.dtype to FLOAT16": config.trainer.dtype != "FLOAT16",
    }
    fix = ", or ".join(remedy for remedy, helps in remedies.items() if helps)
    problem = Problem(what=what, where=_PIPELINE, fix=f"{fix[0].upper()}{fix[1:]}.")
    return Finding(problem, memory_is_enforced(options) and not graph.doubt)
