"""The training step that CPUs and GPUs share."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ipubench.backends import batches
from ipubench.backends.eager import passes
from ipubench.backends.eager.exchange import Exchange
from ipubench.backends.eager.update import Updater
from ipubench.backends.protocol import DeviceFacts, Setup, StepOutcome
from ipubench.backends.schedule import learning_rate
from ipubench.errors import RunError

_MOST_REHEARSALS = 8
_DTYPE_NAMES = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}
# torch has a class only for a GPU's memory, and CUDA's libraries do not use it.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")


@dataclass(frozen=True)
class Method:
    """How a backend wants the step to run."""

    device: torch.device
    device_name: str
    micro_batches_per_pass: int
    compute_dtype: torch.dtype = torch.float32
    fused_optimizer: bool = False
    compile_mode: str | None = None
    """A mode of `torch.compile`."""
    group: Any = None
    """The process group for gradients, if not the default one."""
    notes: tuple[str, ...] = ()


class EagerExecutor:
    """All of the `Executor` protocol but `matmul_flops` and `close`."""

    def __init__(self, setup: Setup, method: Method) -> None:
        self._config = config = setup.config
        self._method = method
        self._steps = 0
        self._loss = torch.zeros(())
        self._overflows: list[Tensor] = []
        with self._memory_errors():
            self._model = setup.model.to(method.device).train()
            self._updater = Updater(
                self._model,
                config.optimizer,
                method.device,
                fused=method.fused_optimizer,
                back_off=method.compute_dtype == torch.float16,
            )
            self._forward: nn.Module = self._model
            if method.compile_mode:
                self._forward = torch.compile(self._model, mode=method.compile_mode, dynamic=False)  # type: ignore[assignment]
            self._exchange = None
            if setup.instances > 1:
                find_unused = config.workload.model is not None
                self._exchange = Exchange(self._forward, method.device, method.group, find_unused=find_unused)
                self._forward = self._exchange.model
                # Instances were seeded alike for their weights, but must not drop the same units.
                torch.manual_seed(config.trainer.random_seed + 1 + dist.get_rank())

    def compile(self, batch: Any) -> None:
        """Rehearse the first update, to compile the model and to find a loss scale that FLOAT16 can bear."""
        if not self._method.compile_mode and self._method.compute_dtype != torch.float16:
            return
        with self._memory_errors():
            batch = self._on_device(batch)
            buffers = [buffer.clone() for buffer in self._model.buffers()]
            if self._replays_graphs:
                for parameter in self._model.parameters():
                    parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
            # CUDA graphs warm up in one call, record in the next, and replay from the third.
            fewest = 3 if self._replays_graphs else 1
            for rehearsal in range(1, _MOST_REHEARSALS + 1):
                self._accumulate(batch, next(self._updates(batches.sample_count(batch))))
                suits = self._updater.try_scale()
                self._clear_gradients()
                if suits and rehearsal >= fewest:
                    break
            for buffer, before in zip(self._model.buffers(), buffers):
                buffer.detach().copy_(before)
        if self._exchange:
            self._exchange.take_seconds()

    def make_resident(self, batch: Any) -> Any:
        with self._memory_errors():
            return batches.map_tensors(batch, lambda tensor: tensor.to(self._method.device, copy=True))

    def step(self, batch: Any) -> None:
        samples = batches.sample_count(batch)
        rate = learning_rate(self._config, self._steps)
        self._steps += 1
        self._loss = torch.zeros((), device=self._method.device)
        self._overflows = []
        with self._memory_errors():
            batch = self._on_device(batch)
            for spans in self._updates(samples):
                self._loss += self._accumulate(batch, spans) / samples
                self._overflows.append(self._updater.update(rate))
                self._clear_gradients()

    def finish(self) -> StepOutcome:
        # Reading this waits for everything that the step queued.
        skipped = int(torch.stack(self._overflows).sum())
        peer_wait = self._exchange.take_seconds() if self._exchange else 0.0
        return StepOutcome(float(self._loss), len(self._overflows) - skipped, skipped, peer_wait)

    def facts(self) -> DeviceFacts:
        method, replicas = self._method, self._config.ipu_options.num_replicas
        in_turn = (
            (f"The {replicas} replicas of an instance ran in turn on one device.",) if replicas > 1 else ()
        )
        return DeviceFacts(
            name=method.device_name,
            compute_dtype=_DTYPE_NAMES[method.compute_dtype],
            path=self._config.benchmark.path,
            micro_batches_per_pass=method.micro_batches_per_pass,
            notes=method.notes + in_turn,
        )

    def _on_device(self, batch: Any) -> Any:
        # A blocking copy, because the loader may refill the batch's memory once the step has returned.
        return batches.map_tensors(batch, lambda tensor: tensor.to(self._method.device))

    def _updates(self, samples: int) -> Iterator[list[tuple[int, int]]]:
        """The rows of each pass of each update."""
        micro_batch, options = self._config.train_iterator.batch_size, self._config.ipu_options
        size = micro_batch * options.gradient_accumulation * options.num_replicas
        for start in range(0, samples, size):
            stop = min(start + size, samples)
            yield list(passes.spans(start, stop, micro_batch, self._method.micro_batches_per_pass))

    def _accumulate(self, batch: Any, spans: list[tuple[int, int]]) -> Tensor:
        """Leave one update's gradient in the model, and return the sum of its samples' losses."""
        first, end = spans[0][0], spans[-1][1]
        total = torch.zeros((), device=self._method.device)
        for start, stop in spans:
            loss = self._pass(
                batches.rows(batch, start, stop), (stop - start) / (end - first), last=stop == end
            )
            total.add_(loss, alpha=stop - start)
        return total

    def _pass(self, batch: Any, share: float, *, last: bool) -> Tensor:
        """Add `share` of this batch's gradient to the update's, and return its loss."""
        method = self._method
        batch = batches.map_tensors(batch, lambda x: x.float() if x.is_floating_point() else x)
        if self._replays_graphs and hasattr(torch, "compiler"):
            torch.compiler.cudagraph_mark_step_begin()
        reduced = method.compute_dtype != torch.float32
        with self._exchange.model.no_sync() if self._exchange and not last else nullcontext():
            with torch.autocast(method.device.type, method.compute_dtype) if reduced else nullcontext():
                loss: Tensor = batches.call_with(self._forward, batch).float().reshape(())
            if not loss.requires_grad:
                raise RunError("the loss does not depend on any trainable parameter; check workload.model")
            loss.backward(self._updater.scale * share)
        if self._exchange and last:
            self._exchange.arrived()
        return loss.detach()

    @property
    def _replays_graphs(self) -> bool:
        return self._method.compile_mode == "reduce-overhead"

    def _clear_gradients(self) -> None:
        # An empty gradient would adopt memory that the graph's next replay overwrites.
        self._model.zero_grad(set_to_none=not self._replays_graphs)

    @contextmanager
    def _memory_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            joined, size = self._method.micro_batches_per_pass, self._config.train_iterator.batch_size
            advice = (
                f"lower benchmark.micro_batches_per_pass from {joined}"
                if joined > 1
                else f"lower train_iterator.batch_size from {size}, or use a smaller model"
            )
            raise RunError(f"out of memory on {self._method.device_name}; {advice}") from error


def _is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    return said or isinstance(error, MemoryError) or _is_out_of_memory(error.__context__)
