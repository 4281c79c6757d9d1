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
from ipubench.backends.eager.all_reduce import GradientAllReduce
from ipubench.backends.eager.update import NO_GRADIENT, Updater
from ipubench.backends.protocol import DeviceFacts, Setup, StepOutcome
from ipubench.backends.schedule import learning_rate
from ipubench.errors import RunError

# Each dry run that overflows halves the loss scale, so these cover a scale that is 128 times too high.
_MOST_DRY_RUNS = 8
_DTYPE_NAMES = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}
# torch has an exception class only for its own GPU allocator, so other failures are known by their words.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")


@dataclass(frozen=True)
class StepOptions:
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

    def __init__(self, setup: Setup, options: StepOptions) -> None:
        self._config = config = setup.config
        self._options = options
        self._steps = 0
        self._loss = torch.zeros(())
        self._overflows: list[Tensor] = []
        with self._memory_errors():
            self._model = setup.model.to(options.device).train()
            self._updater = Updater(
                self._model,
                config.optimizer,
                options.device,
                fused=options.fused_optimizer,
                dynamic_scale=options.compute_dtype == torch.float16,
            )
            self._forward: nn.Module = self._model
            if options.compile_mode:
                self._forward = torch.compile(self._model, mode=options.compile_mode, dynamic=False)  # type: ignore[assignment]
            self._all_reduce = None
            if setup.instances > 1:
                find_unused = not setup.model_info.uses_every_parameter
                self._all_reduce = GradientAllReduce(
                    self._forward, options.device, options.group, find_unused=find_unused
                )
                self._forward = self._all_reduce.model
                # Instances had one seed for their weights, but need different dropout masks.
                torch.manual_seed(config.trainer.random_seed + 1 + dist.get_rank())

    def compile(self, batch: Any) -> None:
        """Dry-run the first update, to compile the model and to find a loss scale that does not overflow."""
        if not self._options.compile_mode and self._options.compute_dtype != torch.float16:
            return
        with self._memory_errors():
            batch = self._on_device(batch)
            buffers = [buffer.clone() for buffer in self._model.buffers()]
            if self._replays_graphs:
                for parameter in self._model.parameters():
                    parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
            # CUDA graphs warm up in one call, record in the next, and replay from the third.
            fewest = 3 if self._replays_graphs else 1
            for dry_run in range(1, _MOST_DRY_RUNS + 1):
                self._accumulate(batch, next(self._updates(batches.sample_count(batch))))
                is_finite = self._updater.try_scale()
                self._clear_gradients()
                if is_finite and dry_run >= fewest:
                    break
            for buffer, before in zip(self._model.buffers(), buffers):
                buffer.detach().copy_(before)
        if self._all_reduce:
            self._all_reduce.take_seconds()

    def make_resident(self, batch: Any) -> Any:
        with self._memory_errors():
            return batches.map_tensors(batch, lambda tensor: tensor.to(self._options.device, copy=True))

    def step(self, batch: Any) -> None:
        samples = batches.sample_count(batch)
        rate = learning_rate(self._config, self._steps)
        self._steps += 1
        self._loss = torch.zeros((), device=self._options.device)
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
        peer_wait = self._all_reduce.take_seconds() if self._all_reduce else 0.0
        return StepOutcome(float(self._loss), len(self._overflows) - skipped, skipped, peer_wait)

    def facts(self) -> DeviceFacts:
        options, replicas = self._options, self._config.ipu_options.num_replicas
        in_turn = (
            (f"The {replicas} replicas of an instance ran in turn on one device.",) if replicas > 1 else ()
        )
        return DeviceFacts(
            name=options.device_name,
            compute_dtype=_DTYPE_NAMES[options.compute_dtype],
            path=self._config.benchmark.path,
            micro_batches_per_pass=options.micro_batches_per_pass,
            notes=options.notes + in_turn,
        )

    def _on_device(self, batch: Any) -> Any:
        # A blocking copy, because the loader may refill the batch's memory once the step has returned.
        return batches.map_tensors(batch, lambda tensor: tensor.to(self._options.device))

    def _updates(self, samples: int) -> Iterator[list[tuple[int, int]]]:
        """The rows of each pass of each update."""
        micro_batch, options = self._config.train_iterator.batch_size, self._config.ipu_options
        size = micro_batch * options.gradient_accumulation * options.num_replicas
        for start in range(0, samples, size):
            stop = min(start + size, samples)
            yield list(passes.spans(start, stop, micro_batch, self._options.micro_batches_per_pass))

    def _accumulate(self, batch: Any, spans: list[tuple[int, int]]) -> Tensor:
        """Leave one update's gradient in the model, and return the sum of its samples' losses."""
        first, end = spans[0][0], spans[-1][1]
        total = torch.zeros((), device=self._options.device)
        for start, stop in spans:
            loss = self._pass(
                batches.rows(batch, start, stop), (stop - start) / (end - first), last=stop == end
            )
            total.add_(loss, alpha=stop - start)
        return total

    def _pass(self, batch: Any, share: float, *, last: bool) -> Tensor:
        """Add `share` of this batch's gradient to the update's, and return its loss."""
        options = self._options
        batch = batches.map_tensors(batch, lambda x: x.float() if x.is_floating_point() else x)
        if self._replays_graphs and hasattr(torch, "compiler"):
            torch.compiler.cudagraph_mark_step_begin()
        reduced = options.compute_dtype != torch.float32
        with self._all_reduce.model.no_sync() if self._all_reduce and not last else nullcontext():
            with torch.autocast(options.device.type, options.compute_dtype) if reduced else nullcontext():
                loss: Tensor = batches.call_with(self._forward, batch).float().reshape(())
            if loss.grad_fn is None:
                raise RunError(NO_GRADIENT)
            loss.backward(self._updater.scale * share)
        if self._all_reduce and last:
            self._all_reduce.backward_returned()
        return loss.detach()

    @property
    def _replays_graphs(self) -> bool:
        return self._options.compile_mode == "reduce-overhead"

    def _clear_gradients(self) -> None:
        # With CUDA graphs, a gradient set to None would next point at memory that the following replay overwrites.
        self._model.zero_grad(set_to_none=not self._replays_graphs)

    @contextmanager
    def _memory_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            joined, size = self._options.micro_batches_per_pass, self._config.train_iterator.batch_size
            advice = (
                f"lower benchmark.micro_batches_per_pass from {joined}"
                if joined > 1
                else f"lower train_iterator.batch_size from {size}, or use a smaller model"
            )
            raise RunError(f"out of memory on {self._options.device_name}; {advice}") from error


def _is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    return said or isinstance(error, MemoryError) or _is_out_of_memory(error.__context__)
