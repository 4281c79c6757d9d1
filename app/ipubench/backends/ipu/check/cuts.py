"""Choosing the pipeline cuts that leave the busiest IPU the fewest FLOPs, within each IPU's memory."""

from __future__ import annotations

from bisect import bisect_right
from functools import lru_cache
from typing import Callable, Iterator, Sequence

import numpy as np

from ipubench.backends.ipu.check.graph import Graph
from ipubench.backends.ipu.check.stages import Costs, Cut, weight_uses
from ipubench.backends.ipu.memory import IPU_BYTES
from ipubench.config import Config

# A cut inside a repeated block is harder to read and usually carries more tensors, so it must gain this much.
_MIN_DEEPER_GAIN = 0.05
_MAX_DEPTH = 3
# A place is a node at which a stage can start. The search's time grows with the square of their number;
# at 600 it is milliseconds for each IPU.
_MAX_PLACES = 600
# How many of the modules before a tied output layer are tried as the start of its stage.
_MAX_HEAD_STARTS = 4


class Cutter:
    def __init__(self, graph: Graph, config: Config) -> None:
        # A training pipeline always accumulates gradients, even if the config does not yet.
        config = config.replace({"ipu_options.gradient_accumulation": 2})
        self._partitioners = [_Partitioner(graph, places, config) for places in _places_by_depth(graph)]

    def propose(self, ipus: int, within_memory: bool = True) -> list[Cut] | None:
        """None if no cuts at the starts of modules give that many IPUs."""
        # A weight that two IPUs would have to share is the last resort.
        for may_share in (False, True):
            best: tuple[float, list[Cut]] | None = None
            for partitioner in self._partitioners:
                partition = partitioner.best(ipus, within_memory, may_share)
                if partition and (not best or partition[0] < (1 - _MIN_DEEPER_GAIN) * best[0]):
                    best = partition
            if best:
                return best[1]
        return None


def _places_by_depth(graph: Graph) -> Iterator[dict[int, str]]:
    """The modules at which a stage can start, by their first node: between repeated blocks, then within them."""
    # PopTorch would start a stage at every call of a module. The config's spelling reserves "__" and "|".
    names = [
        name for name, calls in graph.calls.items() if len(calls) == 1 and not ("__" in name or "|" in name)
    ]
    # Of several modules that start at one node, a list's item makes the clearest name, and then the outermost.
    names.sort(key=lambda name: (_depth(name), not _is_item(name), name.count(".")))
    previous_count = -1
    for depth in range(_MAX_DEPTH + 1):
        places: dict[int, str] = {}
        for name in names:
            if _depth(name) <= depth and graph.inputs < graph.calls[name][0] < len(graph.nodes):
                places.setdefault(graph.calls[name][0], name)
        if len(places) > previous_count:
            thinned = sorted(places)[:: len(places) // _MAX_PLACES + 1]
            yield {node: places[node] for node in thinned}
        previous_count = len(places)


def _is_item(name: str) -> bool:
    return name.rpartition(".")[2].isdecimal()


def _depth(name: str) -> int:
    """How far a module lies inside an item of a list."""
    parts = name.split(".")
    return next((len(parts) - 1 - index for index, part in enumerate(parts) if part.isdecimal()), 0)


class _Partitioner:
    """Dynamic programming over the places where a stage can start."""

    def __init__(self, graph: Graph, places: dict[int, str], config: Config) -> None:
        self._nodes, self._names = [graph.inputs, *places, len(graph.nodes)], ["", *places.values()]
        self._costs = costs = Costs(graph, self._nodes, config)
        self._bytes = lru_cache(maxsize=None)(costs.total_bytes)
        self._end = end = len(self._nodes) - 1
        self._has_work = (costs.flops > 0) | (costs.values > 0)
        self._splits_a_weight = np.zeros(end + 1, bool)
        self._embedding = 0
        self._head_starts: list[int] = []
        for uses in weight_uses(graph).values():
            first, last = (bisect_right(self._nodes, node) - 1 for node in (uses[0], uses[-1]))
            is_lookup = not any(graph.nodes[node].flops for node in uses if node < self._nodes[first + 1])
            if first < last and is_lookup and graph.nodes[uses[-1]].flops and not self._head_starts:
                # An embedding that is also the output layer's matrix.
                self._embedding = first
                self._head_starts = list(range(last, first, -1))[:_MAX_HEAD_STARTS]
            elif not (self._head_starts and last == self._head_starts[0]):
                self._splits_a_weight[first + 1 : last + 1] = True

    def best(self, ipus: int, within_memory: bool, may_share: bool) -> tuple[float, list[Cut]] | None:
        """The busiest IPU's FLOPs, and the cuts."""
        ends = self._head_starts if ipus > 1 else []
        if may_share or not ends:
            ends = [*ends, self._end]
        partitions = (self._solve(ipus, end, within_memory, may_share) for end in ends)
        return min(filter(None, partitions), key=lambda partition: partition[0], default=None)

    def _solve(
        self, ipus: int, end: int, within_memory: bool, may_share: bool
    ) -> tuple[float, list[Cut]] | None:
        """Whatever follows the place `end` is one more stage, which returns to IPU 0."""
        has_tail = end < self._end
        loads = []
        for ipu in range(ipus):
            flops, memory = self._costs.flops.astype(float), self._bytes(ipus - 1 - ipu + has_tail)
            allowed = self._has_work | (ipus == 1)
            if ipu == 0 and has_tail:
                flops, memory = flops + flops[end, -1], memory + self._bytes(0)[end, -1]
                allowed[:, : self._embedding + 1] = False
            if within_memory:
                allowed &= memory <= IPU_BYTES
            if not may_share:
                allowed[:, self._splits_a_weight] = False
            loads.append(np.where(np.triu(allowed, 1), flops, np.inf))
        busiest, _ = _cheapest(loads, end, np.maximum)
        if busiest == np.inf:
            return None
        # Among the cuts that reach this, the most even ones have the smallest sum of squares.
        # The small penalty breaks ties in favour of a list's items, which are the usual places to cut.
        is_not_item = np.array([not _is_item(name) for name in [*self._names, ""]])
        penalty = is_not_item[:, None] * (1 + 1e-6 * busiest**2)
        squares = [np.where(load <= busiest, load**2 + penalty, np.inf) for load in loads]
        _, starts = _cheapest(squares, end, np.add)
        pairs = [*zip(starts, range(ipus)), *([(end, 0)] if has_tail else [])]
        return busiest, [Cut(self._nodes[place], self._names[place], ipu) for place, ipu in pairs]


def _cheapest(
    costs: Sequence[np.ndarray], end: int, combine: Callable[..., np.ndarray]
) -> tuple[float, list[int]]:
    """The least combined cost of consecutive stages from place 0 to place `end`, and where each one starts."""
    best = np.full(len(costs[0]), np.inf)
    best[0] = 0
    choices = []
    for cost in costs:
        options = combine(best[:, None], cost)
        choices.append(options.argmin(axis=0))
        best = options.min(axis=0)
    starts = [end]
    for choice in reversed(choices):
        starts.insert(0, int(choice[starts[0]]))
    return float(best[end]), starts[:-1]
