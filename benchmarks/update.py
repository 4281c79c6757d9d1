"""The weight update, with loss scaling and clipping, beside torch's GradScaler and clip_grad_norm_.

Both update Conformer-medium's weights with fused Adam on the CPU. This needs torch 2.4 or later.
"""

from __future__ import annotations

import sys
import time

import torch

from benchmarks.turns import Targets, ratio, take_turns
from ipubench import load_config
from ipubench.backends.eager.update import Updater
from ipubench.workloads.conformer.model import build_conformer

ROUNDS = 15
OURS, THEIRS = "ipubench, updates/s", "GradScaler and clip_grad_norm_"


def main() -> int:
    config = load_config("conformer_medium")
    keys, model = config.optimizer, build_conformer(config, tuned=True)
    gradients = [torch.randn_like(parameter) for parameter in model.parameters()]
    updater = Updater(model, keys, torch.device("cpu"), fused=True, dynamic_scale=True)
    adam = torch.optim.Adam(model.parameters(), lr=keys.lr, fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=keys.loss_scaling)
    scaler.scale(torch.ones(()))

    def with_scaler() -> None:
        scaler.unscale_(adam)
        torch.nn.utils.clip_grad_norm_(model.parameters(), keys.max_grad_norm, foreach=True)
        scaler.step(adam)
        scaler.update()

    def rate(update) -> float:
        for parameter, gradient in zip(model.parameters(), gradients):
            parameter.grad = gradient.clone()
        start = time.perf_counter()
        update()
        return 1 / (time.perf_counter() - start)

    rates = take_turns(
        {OURS: lambda: rate(lambda: updater.update(keys.lr)), THEIRS: lambda: rate(with_scaler)}, ROUNDS
    )
    targets = Targets()
    targets.at_least("ipubench's update over GradScaler's", ratio(rates, OURS, THEIRS), 1.2)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
