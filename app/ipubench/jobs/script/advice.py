"""Name a script's bottleneck, from its rate and that of a copy that replays batches instead of loading them."""

from __future__ import annotations

import shlex
from typing import Mapping, Sequence

from ipubench.host.cores import usable_cores
from ipubench.jobs.protocol import Reading
from ipubench.results.diagnosis import CLEARLY, Diagnosis
from ipubench.results.rank import mean_phases

_MODEL_ADVICE = {
    "forward": "The forward pass takes the longest. Try mixed precision, torch.compile or a larger batch.",
    "backward": "The backward pass takes the longest. Try mixed precision, torch.compile or a larger batch.",
    "optimizer": "The optimizer takes the longest. Try its fused=True, or more samples for each update.",
    "device": "The IPU sets the rate. Try more device iterations or a larger micro-batch.",
    "other": "Most of a step is spent outside the model, the optimizer and the loader. Look at what the loop "
    "does besides, such as logging, checkpoints or preparing batches by hand.",
}


def advise(command: Sequence[str], loading: Reading, replaying: Reading) -> Diagnosis:
    normal, replayed = loading.turn, replaying.turn
    phases = mean_phases(normal.phases, normal.steps)
    # Copying the replayed batches, and loading the first few, is work that a perfect loader would not do.
    rates = {"train": normal.rate, "device": replayed.samples / (replayed.seconds - replayed.loader_seconds)}
    gain = max(rates["device"] / rates["train"], 1.0) if "loader_wait" in phases else 1.0
    notes = []
    if "loader_wait" not in phases:
        notes.append(
            "The script uses no DataLoader, so there was nothing to replay; its loading counts as the rest."
        )
    waits = normal.loader_seconds / normal.seconds
    fights = gain >= CLEARLY and gain * (1 - waits) >= CLEARLY and bool(loading.info.workers)
    return Diagnosis(
        bottleneck="device" if gain < CLEARLY else "balanced" if fights and waits < 0.5 else "loader",
        rates=rates,
        perfect_loader_gain_percent=100 * (gain - 1),
        busy_cores={},
        usable_cores=usable_cores(),
        fight_over_cores=fights,
        loaders={},
        advice=_loader_advice(loading, fights) if gain >= CLEARLY else _model_advice(phases),
        try_next={},
        notes=notes,
        config={"script": {"command": shlex.join(command)}},
        phases=phases,
    )


def _model_advice(phases: Mapping[str, float]) -> str:
    return _MODEL_ADVICE[max(_MODEL_ADVICE, key=lambda name: phases.get(name, 0.0))]


def _loader_advice(loading: Reading, fights: bool) -> str:
    loader = loading.info
    starts, waits = (loading.turn.phases.get(name, 0.0) for name in ("epoch_start", "loader_wait"))
    if not loader.workers:
        return (
            "The loader runs in the training process. Give it num_workers, so that it loads during the steps."
        )
    if starts > waits:
        fix = (
            "Look at what is done as an epoch begins."
            if loader.persistent_workers
            else "Set persistent_workers=True."
        )
        return f"Most of the waiting comes at each epoch's start. {fix}"
    if fights:
        return "The workers slow the model down by taking its cores. Make a sample cheaper to load, or add cores."
    return f"The loader cannot keep up. Raise num_workers from {loader.workers}, or make a sample cheaper to load."
