"""Record forward passes, backward passes and weight updates."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from itertools import islice
from typing import Any, Callable, Iterator, Mapping

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .spans import Span
from .timeline import Timeline

_MOST_OUTPUTS = 4
"""A loss nearly always depends on one of a model's first outputs; the rest are caches and hidden states."""
_MOST_WAITING = 16
"""A waiting output keeps its graph in memory."""
is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


def tensors_in(value: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, (Mapping, list, tuple)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part, depth - 1)


class ModelHooks:
    """Only the outermost module of a forward pass is hooked, so that the layers inside it run untouched."""

    def __init__(self, timeline: Timeline, updated: Callable[[Any], None]) -> None:
        """`updated` is called with the optimizer after each weight update, even a skipped one."""
        self.uses_compile = False
        self.compute_dtype: torch.dtype | None = None
        """Under autocast; None without."""
        self._timeline, self._updated = timeline, updated
        self._undo = contextlib.ExitStack()
        # The hook comes and goes in every step, where making a new handle each time would double the probe's cost.
        handle = self._undo.enter_context(register_module_forward_pre_hook(self._before_forward))
        self._hooks_on_all: Any = handle.hooks_dict_ref()
        self._key = handle.id
        self._outputs: list[tuple[Span, int, list[Any]]] = []
        """The forward passes since the last other span that could be trained, with their autograd nodes."""
        self._forward: tuple[Span, Any] | None = None
        self._in_compiled_function = False
        self._trained_modules: set[int] = set()
        self._update: Span | None = None
        self._update_depth = 0
        self._updated_in_backward: Any = None
        self._unscaled_loss: Any = None

    def install(self) -> None:
        self._timeline.before_span = self._before_span
        # The methods are looked up at each call, because `_hide_from_compiler` replaces them.
        self._undo.enter_context(register_optimizer_step_pre_hook(lambda one, *_: self._before_step(one)))
        self._undo.enter_context(register_optimizer_step_post_hook(lambda one, *_: self._end_update(one)))
        # The hook is gone before a compiled module's code runs.
        warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        # torch has no hooks for these.
        for owner, name, wrap in (
            (torch.autograd, "backward", self._timed_backward),
            (torch, "compile", self._watched_compile),
            (scaler, "step", self._watched_step),
            (scaler, "scale", self._watched_scale),
        ):
            self._undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, wrap(getattr(owner, name)))

    def close(self) -> None:
        self._end_forward()
        self._undo.close()

    def _begin_forward(self) -> Span:
        self._hooks_on_all.pop(self._key, None)
        if len(self._outputs) > _MOST_WAITING:
            self._follow_outputs()
        return self._timeline.open("forward")

    def _end_forward(self) -> None:
        if self._forward:
            (span, module), self._forward = self._forward, None
            if module is not None:
                del module._forward_hooks[self._key]
            self._timeline.close(span)
        if not self._in_compiled_function:
            self._hooks_on_all[self._key] = self._before_forward

    def _before_span(self, kind: str) -> None:
        if self._forward:  # a `forward` method raised, or holds a training loop of its own
            self._end_forward()
        if kind == "backward":
            for span, module, _ in self._outputs:
                self._was_trained(span, module)
            self._outputs = []
        elif self._outputs:
            self._follow_outputs()

    def _before_forward(self, module: torch.nn.Module, _inputs: Any) -> None:
        if is_compiling() or not self._timeline.is_recording():
            return
        span = self._begin_forward()
        span.evaluating = not module.training and id(module) in self._trained_modules
        if module.training and not self._trained_modules:
            self.compute_dtype = self.compute_dtype or _autocast_dtype()
        module._forward_hooks[self._key] = self._after_forward
        self._forward = span, module

    def _after_forward(self, module: Any, _inputs: Any, output: Any) -> None:
        if self._forward:
            tensors = [output] if type(output) is torch.Tensor else islice(tensors_in(output), _MOST_OUTPUTS)
            if nodes := [tensor.grad_fn for tensor in tensors if tensor.requires_grad]:
                self._outputs.append(
                    (self._forward[0], id(module) if module is not None and module.training else 0, nodes)
                )
        self._end_forward()

    def _follow_outputs(self) -> None:
        """No backward pass came right after these forward passes, so see whether a later one reaches them."""
        outputs, self._outputs = self._outputs, []
        for span, module, nodes in outputs:
            for node in filter(None, nodes):
                node.register_prehook(functools.partial(self._was_trained, span, module))

    def _was_trained(self, span: Span, module: int, _gradients: Any = None) -> None:
        span.trained = True
        if module:
            self._trained_modules.add(module)

    def _timed_backward(self, original: Any) -> Any:
        @functools.wraps(original)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            return self._backward(original, tensors, args, kwargs)

        return backward

    def _backward(self, original: Any, tensors: Any, args: Any, kwargs: Any) -> Any:
        if not self._timeline.is_recording():
            return original(tensors, *args, **kwargs)
        span = self._timeline.open("backward")
        loss, self._unscaled_loss = tensors if self._unscaled_loss is None else self._unscaled_loss, None
        if type(loss) is torch.Tensor and loss.numel() == 1 and loss.is_floating_point():
            # Reading it on a GPU would wait for the device.
            span.loss = loss.item() if loss.device.type == "cpu" else loss.detach().clone()
        try:
            result = original(tensors, *args, **kwargs)
        finally:
            self._timeline.close(span)
        optimizer, self._updated_in_backward = self._updated_in_backward, None
        if optimizer is not None:
            self._updated(optimizer)
        return result

    def _before_step(self, optimizer: Any) -> None:
        if self._timeline.innermost == "backward":
            self._updated_in_backward = optimizer
        self._begin_update()
        if self._update:
            # A fused optimizer skips an overflowed update on the device.
            self._update.skipped = getattr(optimizer, "found_inf", False)

    def _begin_update(self) -> None:
        """Optimizers that wrap others, and GradScaler, make one update of several nested calls."""
        if self._update:
            self._update_depth += 1
        elif self._timeline.is_recording():
            self._update, self._update_depth = self._timeline.open("optimizer"), 1

    def _end_update(self, optimizer: Any) -> None:
        self._update_depth -= 1
        if self._update and not self._update_depth:
            span, self._update = self._update, None
            self._timeline.close(span)
            self._updated(optimizer)

    def _watched_step(self, original: Any) -> Any:
        @functools.wraps(original)
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._begin_update()
            if self._update:
                self._update.skipped = True  # unless the scaler calls the optimizer
            result = original(scaler, optimizer, *args, **kwargs)
            self._end_update(optimizer)
            return result

        return step

    def _watched_scale(self, original: Any) -> Any:
        @functools.wraps(original)
        def scale(scaler: Any, outputs: Any) -> Any:
            self._unscaled_loss = outputs.detach() if isinstance(outputs, torch.Tensor) else None
            return original(scaler, outputs)

        return scale

    def _watched_compile(self, original: Any) -> Any:
        @functools.wraps(original)
        def compile(model: Any = None, **options: Any) -> Any:
            if model is None:
                return functools.partial(compile, **options)
            compiled = original(model, **options)
            self._hide_from_compiler()
            return self._as_forward(compiled) if inspect.isfunction(compiled) else compiled

        return compile

    def _as_forward(self, compiled: Any) -> Any:
        """The compiler would trace a module hook into the function's graph, so there is none while it runs."""

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            timeline = self._timeline
            if (
                is_compiling()
                or timeline.innermost
                or self._in_compiled_function
                or not timeline.is_recording()
            ):
                return compiled(*args, **kwargs)
            self._forward, self._in_compiled_function = (self._begin_forward(), None), True
            output = None
            try:
                output = compiled(*args, **kwargs)
            finally:
                self._in_compiled_function = False
                self._after_forward(None, None, output)
            return output

        return call

    def _hide_from_compiler(self) -> None:
        if self.uses_compile:
            return
        self.uses_compile = True
        disable = getattr(torch, "compiler", torch._dynamo).disable
        for name in ("_backward", "_before_step", "_begin_update", "_end_update"):
            setattr(self, name, disable(getattr(self, name)))


def _autocast_dtype() -> torch.dtype | None:
    with warnings.catch_warnings():
        # torch 2.4 renamed these, and torch 2.0 lacks the new names.
        warnings.simplefilter("ignore")
        if torch.is_autocast_enabled():
            return torch.get_autocast_gpu_dtype()
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
