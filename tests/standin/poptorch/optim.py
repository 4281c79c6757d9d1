"""PopTorch's optimizers only describe an update: the executor makes it."""

import math
import numbers

import torch

from poptorch.options import Error

_SETTINGS = ("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov")


class _Optimizer:
    def __init__(self, params, settings, loss_scaling, max_grad_norm, accum_types):
        for dtype in accum_types:
            assert dtype in (None, torch.float16, torch.float32), (
                "Accumulation types must be float32 or float16"
            )
        given = {name: value for name, value in settings.items() if value is not None}
        super().__init__(params, **given)
        self.variable_settings = set(given)
        self.loss_scaling = 1.0 if loss_scaling is None else loss_scaling
        self.max_grad_norm = math.inf if max_grad_norm is None else max_grad_norm
        self.accum_type = accum_types[0] or torch.float32

    def step(self, closure=None):
        raise AssertionError("the executor makes the update; never call step()")


class _AdamFamily(_Optimizer):
    def __init__(
        self,
        params,
        lr=None,
        betas=None,
        eps=None,
        weight_decay=None,
        amsgrad=None,
        *,
        loss_scaling=None,
        accum_type=None,
        first_order_momentum_accum_type=None,
        second_order_momentum_accum_type=None,
        max_grad_norm=None,
    ):
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        accum_types = accum_type, first_order_momentum_accum_type, second_order_momentum_accum_type
        super().__init__(params, settings, loss_scaling, max_grad_norm, accum_types)


class Adam(_AdamFamily, torch.optim.Adam):
    pass


class AdamW(_AdamFamily, torch.optim.AdamW):
    pass


class SGD(_Optimizer, torch.optim.SGD):
    def __init__(
        self,
        params,
        lr,
        momentum=None,
        dampening=None,
        weight_decay=None,
        nesterov=None,
        *,
        loss_scaling=None,
        accum_type=None,
        velocity_accum_type=None,
        max_grad_norm=None,
    ):
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        settings["weight_decay"] = weight_decay
        super().__init__(params, settings, loss_scaling, max_grad_norm, (accum_type, velocity_accum_type))


class DeviceOptimizer:
    """The optimizer on the device. It keeps the settings that it was last sent, and FLOAT32 weights."""

    def __init__(self, optimizer):
        # AdamW comes first because it subclasses Adam in recent versions of torch.
        kinds = [
            kind
            for kind in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
            if isinstance(optimizer, kind)
        ]
        assert kinds, "Unsupported optimizer type"
        groups = [group["params"] for group in optimizer.param_groups]
        copies = [[weight.detach().float().clone() for weight in group] for group in groups]
        self.weights = [weight for group in groups for weight in group]
        self._copies = [weight for group in copies for weight in group]
        self._optimizer = kinds[0]([{"params": group} for group in copies], lr=1.0)
        self.receive(optimizer, is_compiled=False)

    @property
    def learning_rate(self):
        return self._optimizer.param_groups[0]["lr"]

    def receive(self, optimizer, is_compiled):
        # A setting that was left to its default is compiled in as a constant.
        variable = getattr(optimizer, "variable_settings", _SETTINGS)
        for ours, theirs in zip(self._optimizer.param_groups, optimizer.param_groups):
            if theirs.get("amsgrad"):
                raise ValueError("Only non-amsgrad Adam/AdamW optimizers are supported.")
            for name in filter(theirs.__contains__, _SETTINGS):
                value = theirs[name]
                assert isinstance(value, tuple if name == "betas" else numbers.Number), (
                    f"Expected a number: {name}"
                )
                if is_compiled and name not in variable and value != ours[name]:
                    raise Error(f"{name} was compiled as a constant and cannot change")
                ours[name] = value
        self._max_grad_norm = getattr(optimizer, "max_grad_norm", math.inf)

    def update(self, loss):
        for copy, gradient in zip(self._copies, torch.autograd.grad(loss, self.weights, allow_unused=True)):
            copy.grad = None if gradient is None else gradient.float()
        torch.nn.utils.clip_grad_norm_(self._copies, self._max_grad_norm)
        self._optimizer.step()
        for weight, copy in zip(self.weights, self._copies):
            weight.data.copy_(copy)
