"""Tell a script's training batches from its validation passes, by what was done with them."""

from __future__ import annotations

from typing import Sequence

from ipubench.probe.spans import LOADER_KINDS, Span


class ValidationFinder:
    """Give it one rank's steps in order. An epoch here is one iteration over any loader."""

    def __init__(self) -> None:
        self._training_epochs: set[int] = set()
        self._training_datasets: set[int] = set()
        self._previous_epochs: set[int] | None = None
        self._previous_evaluated = False

    def flags(self, spans: Sequence[Span]) -> list[bool]:
        """For each of a step's spans, whether it belongs to a validation pass."""
        datasets = {span.epoch: span.dataset for span in spans if span.kind in LOADER_KINDS}
        trained = _first_batch_was_trained_on(spans, self._training_datasets)
        ended = {span.epoch for span in spans if span.kind == "exhausted"}
        training = {epoch for epoch in datasets if self._is_training(epoch, datasets, trained, ended)}
        self._training_epochs |= training
        self._training_datasets |= {datasets[epoch] for epoch in training}
        self._previous_epochs = set(datasets)
        flags = _spans_of(set(datasets) - training, spans)
        # Validation without a loader. A model that runs in eval mode in every step is making targets instead.
        evaluating = [
            at for at, span in enumerate(spans) if span.evaluating and not (span.trained or flags[at])
        ]
        if not self._previous_evaluated and len(evaluating) > 1:
            for at in evaluating:
                flags[at] = True
        self._previous_evaluated = bool(evaluating)
        return flags

    def _is_training(
        self, epoch: int, datasets: dict[int, int], trained: dict[int, bool], ended: set[int]
    ) -> bool:
        if epoch in self._training_epochs:
            return True
        is_known = datasets[epoch] in self._training_datasets
        others = [other for other, was_trained in trained.items() if was_trained and other != epoch]
        if epoch in trained:
            # An evaluation that needs gradients, such as an adversarial one, ends before the step's own batch.
            return trained[epoch] and (is_known or epoch not in ended or not others)
        # Another loader's batch came before any work: either the step takes a batch from each, or this was a peek.
        if any(datasets[other] == datasets[epoch] and other in self._training_epochs for other in others):
            return False
        if self._previous_epochs is None:
            return epoch not in ended
        is_replaced = is_known and not any(datasets[other] == datasets[epoch] for other in others)
        return is_replaced or epoch in self._previous_epochs


def _first_batch_was_trained_on(spans: Sequence[Span], training_datasets: set[int]) -> dict[int, bool]:
    """For each epoch that work followed in this step, whether the first such work led to a gradient."""
    found: dict[int, bool] = {}
    known = set(training_datasets)
    latest: Span | None = None
    work: list[bool] = []
    for span in [*spans, None]:
        if span and span.kind not in LOADER_KINDS:
            work.append(span.trained or span.kind != "forward")
            continue
        if latest is not None and work:
            # A short validation pass may be read ahead whole, and so may the training batch that follows it.
            may_be_validation = latest.kind == "exhausted" and known and latest.dataset not in known
            if found.setdefault(latest.epoch, work[0] if may_be_validation else any(work)):
                known.add(latest.dataset)
        latest, work = span, []
    return found


def _spans_of(epochs: set[int], spans: Sequence[Span]) -> list[bool]:
    """These epochs' draws, all that lies between two of them, and the untrained forward passes after the last."""
    flags = [span.kind in LOADER_KINDS and span.epoch in epochs for span in spans]
    draws = [at for at, span in enumerate(spans) if span.kind in LOADER_KINDS]
    for at, following in zip(draws, [*draws[1:], len(spans)]):
        goes_on = following < len(spans) and spans[following].epoch == spans[at].epoch
        for between in range(at + 1, following) if flags[at] else ():
            if not goes_on and (spans[between].kind != "forward" or spans[between].trained):
                break
            flags[between] = True
    return flags
