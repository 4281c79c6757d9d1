"""Training on IPUs, through PopTorch."""

from __future__ import annotations

import os
from typing import Any, Callable

import torch

from ipubench.backends import batches
from ipubench.backends.ipu.rules import ipus_per_replica
from ipubench.backends.ipu.sdk import import_poptorch
from ipubench.backends.protocol import DeviceFacts, Setup, StepOutcome
from ipubench.backends.schedule import learning_rate
from ipubench.config import Config
from ipubench.errors import InputError


def is_simulated(config: Config) -> bool:
    switches = (os.environ.get(name) for name in ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"))
    return config.ipu_options.use_ipu_model or "1" in switches


class IpuExecutor:
    def __init__(self, setup: Setup, options: Any, meet: Callable[[], float]) -> None:
        """`meet` waits for the other instances, and returns how long that took."""
        poptorch = self._poptorch = import_poptorch()
        config = self._config = setup.config
        self._meet = meet
        self._steps = 0
        self._outcome = StepOutcome(None, 0, 0)
        self._dtype = torch.float16 if config.trainer.dtype == "FLOAT16" else torch.float32
        model = setup.model.train().to(self._dtype)
        for module, ipu in _cuts(model, config).items():
            poptorch.BeginBlock(module, ipu_id=ipu)
        limit = config.optimizer.max_grad_norm
        self._optimizer = poptorch.optim.Adam(
            [parameter for parameter in model.parameters() if parameter.requires_grad],
            lr=learning_rate(config, 0),
            loss_scaling=config.optimizer.loss_scaling,
            max_grad_norm=float("inf") if limit is None else limit,
            accum_type=self._dtype,
        )
        marked = _MarkedLoss(model, self._dtype, poptorch.identity_loss)
        self._executor = poptorch.trainingModel(marked, options=options, optimizer=self._optimizer)

    def compile(self, batch: Any) -> None:
        try:
            batches.call_with(self._executor.compile, batch)
        except self._poptorch.Error as error:
            if "Failed to acquire" not in str(error):
                raise
            raise InputError(
                f"no free IPU device of the size needed ({error}); see `gc-monitor`, or wait for one with "
                "POPTORCH_WAIT_FOR_IPU=1"
            ) from None

    def make_resident(self, batch: Any) -> Any:
        return batches.map_tensors(batch, torch.clone)

    def step(self, batch: Any) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(self._config, self._steps)
        self._executor.setOptimizer(self._optimizer)
        self._steps += 1
        # The SDK's exchange would wait for a lost instance without saying which.
        waited = self._meet()
        losses = batches.call_with(self._executor, batch)
        options = self._config.ipu_options
        loss = None if options.enable_synthetic_data else float(losses.float().mean())
        self._outcome = StepOutcome(loss, options.device_iterations, 0, waited)

    def finish(self) -> StepOutcome:
        return self._outcome

    def matmul_flops(self) -> None:
        return None

    def facts(self) -> DeviceFacts:
        config, options = self._config, self._config.ipu_options
        notes = {
            "The IPU Model ran on the host: this rate says nothing about an IPU's.": is_simulated(config),
            "The IPU invented its inputs: no data moved, and there is no loss.": options.enable_synthetic_data,
            f"Profiling slowed this run; its reports are in {options.profile_path}.": options.enable_profiling,
        }
        kind = "IPU Model" if is_simulated(config) else "IPU"
        return DeviceFacts(
            name=f"{ipus_per_replica(config) * options.num_replicas} x {kind}",
            compute_dtype=config.trainer.dtype,
            path="plain",
            notes=tuple(note for note, holds in notes.items() if holds),
        )

    def close(self) -> None:
        self._executor.destroy()


class _MarkedLoss(torch.nn.Module):
    """PopTorch needs exactly one final loss, marked as such; the model stays plain PyTorch."""

    def __init__(self, model: torch.nn.Module, dtype: torch.dtype, mark: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self._dtype, self._mark = model, dtype, mark

    def forward(self, *fields: Any, **named: Any) -> Any:
        fields, named = batches.map_tensors(
            (fields, named), lambda tensor: tensor.to(self._dtype) if tensor.is_floating_point() else tensor
        )
        return self._mark(self.model(*fields, **named), reduction="none")


def _cuts(model: torch.nn.Module, config: Config) -> dict[torch.nn.Module, int]:
    modules = dict(model.named_modules())
    cuts: dict[torch.nn.Module, int] = {}
    for path, ipu in config.ipu_options.pipeline:
        name = path.rstrip(".").replace("__", ".")
        if name not in modules:
            parent = name
            while parent not in modules:
                parent = parent.rpartition(".")[0]
            children = ", ".join(child for child, _ in modules[parent].named_children())
            problem = f"is not in the model; {parent or 'the model'} holds {children or 'no modules'}"
        elif isinstance(modules[name], (torch.nn.ModuleList, torch.nn.ModuleDict)):
            problem = (
                f"is a list, which is never called; name one of its items, such as {path.rstrip('.')}__0"
            )
        elif modules[name] in cuts:
            problem = "is named twice"
        else:
            cuts[modules[name]] = ipu
            continue
        raise InputError(f"ipu_options.pipeline: {path} {problem}")
    return cuts
