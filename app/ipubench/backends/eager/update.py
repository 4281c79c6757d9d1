"""From accumulated gradients to new weights: loss scaling, clipping and Adam."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ipubench.config import model_keys

# Updates without an overflow after which a scale that has backed off doubles again.
_RECOVERY_UPDATES = 2000


class Updater:
    """Its state is tensors on the device, so that with a fused Adam the host never waits for it."""

    def __init__(
        self,
        model: nn.Module,
        keys: model_keys.Optimizer,
        device: torch.device,
        *,
        fused: bool,
        back_off: bool,
    ) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._adam = torch.optim.Adam(self._parameters, lr=keys.lr, fused=fused or None)
        self._fused = fused
        self._back_off = back_off
        self._norm_limit = keys.max_grad_norm
        self._full_scale = min(keys.loss_scaling, torch.finfo(torch.float32).max)
        self._clean_updates = torch.zeros((), device=device)
        self.scale = torch.tensor(self._full_scale, device=device)
        """What to multiply the loss by."""

    def update(self, learning_rate: float) -> Tensor:
        """Apply the gradients. The result is true if they overflowed, and the weights were left alone."""
        gradients = self._gradients()
        norm = _norm(gradients)
        overflowed = ~norm.isfinite()
        divisor = (
            self.scale if self._norm_limit is None else torch.maximum(self.scale, norm / self._norm_limit)
        )
        self._adam.param_groups[0]["lr"] = learning_rate
        if self._fused:
            # The attributes through which GradScaler has the kernel divide and skip.
            vars(self._adam).update(grad_scale=divisor, found_inf=overflowed.float())
            self._adam.step()
        elif not overflowed:
            torch._foreach_div_(gradients, float(divisor))
            self._adam.step()
        if self._back_off:
            self._adjust_scale(overflowed)
        return overflowed

    def try_scale(self) -> bool:
        """Whether the scale suits these gradients. If not, it backs off. The weights are left alone."""
        suits = bool(_norm(self._gradients()).isfinite()) or not self._back_off
        if not suits:
            self.scale = self.scale / 2
        return suits

    def _gradients(self) -> list[Tensor]:
        gradients = []
        for parameter in self._parameters:
            if parameter.grad is not None:
                if parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
                gradients.append(parameter.grad)
        return gradients

    def _adjust_scale(self, overflowed: Tensor) -> None:
        self._clean_updates = (self._clean_updates + 1) * ~overflowed
        recovered = self._clean_updates >= _RECOVERY_UPDATES
        self._clean_updates *= ~recovered
        raised = torch.where(recovered, (self.scale * 2).clamp(max=self._full_scale), self.scale)
        self.scale = torch.where(overflowed, self.scale / 2, raised)


def _norm(gradients: list[Tensor]) -> Tensor:
    """Of the scaled gradients: one whose squared norm leaves FLOAT32 counts as an overflow."""
    return torch.stack(torch._foreach_norm(gradients)).float().square().sum().sqrt()
