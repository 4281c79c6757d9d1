"""Explain an out-of-memory error, while the frames that it passed through are still alive."""

from __future__ import annotations

import contextlib
import gc
import traceback
from collections import Counter
from typing import Any, Sequence

import torch
from torch.utils._pytree import tree_map

from ..hooks.inputs import main_tensor, tensors_in
from ..hooks.timeline import Timeline
from ..profiling.findings import Place
from ..profiling.places import is_users, line_place, phase_of
from ..whole_run.monitor import part_named
from .holders import CONTAINERS, Sizer, Variable, kind_of, variables
from .limits import tightest_limit
from .records import Exhaustion, Growth, Held
from .tracker import MemoryTracker

_PHASES = {
    "loader_wait": "loading",
    "forward": "a forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer step",
    "compile": "compiling",
    "checkpoint": "saving",
    "validation": "validation",
}
_ACTIVATIONS = "activations of the pass that was running"
_MOST_HOLDERS = 5
_KEPT_SHARE = 0.4
"""Of all that is known. A variable that the script adds to is the cause from this share."""
_MARGIN = {"cpu": 1.6, "cuda": 1.2}
"""For fragments, and for what operators allocate inside. glibc was seen to need 1.4; CUDA's is a guess."""


def explain(
    error: BaseException, may_run: bool, latest_call: Sequence[Any] | None, dtype: torch.dtype | None
) -> Exhaustion:
    """With `may_run`, the model is run again in `dtype`, which spoils the process.

    `latest_call` is the model with its arguments.
    """
    while error.__context__ and isinstance(error.__context__, (RuntimeError, MemoryError)):
        error = error.__context__
    frames = list(traceback.walk_tb(error.__traceback__))
    stack = [(frame.f_code, line) for frame, line in frames]
    phase, is_on_gpu = phase_of(stack), "CUDA" in str(error)
    part = part_named(stack) if phase not in ("backward", "optimizer") else None
    # The user's variables come first, so that a library's names for the same objects are not used.
    ordered = sorted((frame for frame, _ in frames), key=lambda frame: not is_users(frame.f_code.co_filename))
    found = list(variables(ordered))
    held, kept, has_state = _holders(found, is_on_gpu)
    line = next(
        (line_place(*frame) for frame in reversed(stack) if is_users(frame[0].co_filename)), Place("")
    )
    held = [row._replace(place=line) if row.what == _ACTIVATIONS else row for row in held]
    limit, batch, fitting = tightest_limit(is_on_gpu), None, None
    calls = (frame.f_locals for frame, _ in frames if frame.f_code.co_name == "_call_impl")
    models = ((call["self"], call["args"], call["kwargs"]) for call in calls if [*call["self"].parameters()])
    if may_run and not (kept or part) and phase != "loader_wait":
        with contextlib.suppress(Exception):
            call = next(models, latest_call or ())
            _drop_graphs(found)
            del found, ordered, frames, calls, models
            traceback.clear_frames(error.__traceback__)
            # The error has left the script's own autocast.
            is_mixed = dtype in (torch.float16, torch.bfloat16)
            with (
                torch.autocast("cuda" if is_on_gpu else "cpu", dtype)
                if is_mixed
                else contextlib.nullcontext()
            ):
                batch, fitting = _fitting_batch(call, is_on_gpu, has_state)
    return Exhaustion(_PHASES.get(part or phase, ""), limit.name, limit.bytes, held, kept, batch, fitting)


def _holders(found: list[Variable], is_on_gpu: bool) -> tuple[list[Held], Growth | None, bool]:
    """Also returns whether the optimizer has made its state."""
    sizer, sized = Sizer(found, only_gpu=is_on_gpu), []
    # A list is charged for its items before a variable that holds the latest of them.
    for variable in sorted(found, key=lambda variable: not issubclass(type(variable.value), CONTAINERS)):
        value = variable.value
        with contextlib.suppress(Exception):  # memory is short
            if issubclass(type(value), CONTAINERS):
                sized.append((variable, sizer.of_items(value)))
            elif issubclass(type(value), torch.Tensor) or type(value).__name__ == "ndarray":
                sized.append((variable, sizer.of([value])))
    sized.sort(key=lambda both: -sum(both[1].values()))
    whole = sum(sizer.state.values()) + sum(sum(sizes.values()) for _, sizes in sized)
    rows: Counter[tuple[str, Place]] = Counter(
        {(what, Place("")): size for what, size in sizer.state.items()}
    )
    kept = None
    for variable, sizes in sized[: 4 * _MOST_HOLDERS]:
        size, is_own = sum(sizes.values()), is_users(variable.files[0])
        is_kept = is_own and variable.is_added_to and not variable.is_in_forward
        if is_kept and size > _KEPT_SHARE * whole and not kept:
            kept = Growth(variable.path, kind_of(sizes), variable.place(), size)
        if is_kept or (is_own and not sizes["graphs"]):
            rows[variable.path, variable.place()] += size
        else:
            rows[_ACTIVATIONS, Place("")] += size
    held = [Held(*key, size) for key, size in rows.most_common(_MOST_HOLDERS) if size > whole / 100]
    return held, kept, bool(sizer.state["optimizer state"])


def _drop_graphs(found: list[Variable]) -> None:
    """Variables at the top of a script outlive their frame."""
    for name, value, _, frame, _ in found:
        if (
            frame
            and issubclass(type(value), torch.Tensor)
            and value.grad_fn
            and frame.f_globals.get(name) is value
        ):
            frame.f_globals[name] = None


def _fitting_batch(call: Sequence[Any], is_on_gpu: bool, has_state: bool) -> tuple[int | None, int | None]:
    """Run the model on two samples and on four, and extend the memory after each operator along that line."""
    model, args, kwargs = call
    main = main_tensor(tensors_in([args, kwargs]))
    if main is None or (batch := len(main)) <= 4:
        return None, None

    def curve(samples: int) -> list[int]:
        def first(value: Any) -> Any:
            is_batch = torch.is_tensor(value) and value.dim() and len(value) == batch
            return value[:samples].detach().clone() if is_batch else value

        with MemoryTracker(Timeline(), resolution=0) as tracker, torch.enable_grad():
            outputs = tensors_in(model(*tree_map(first, args), **tree_map(first, kwargs)))
            sum(each.float().square().mean() for each in outputs if each.requires_grad).backward()  # type: ignore[union-attr]
        return [live for _, live, _ in tracker.curve]

    gc.collect()
    model = getattr(model, "module", model) if type(model).__name__.endswith("DataParallel") else model
    _, two, four = curve(2), curve(2), curve(4)  # the first makes the gradients
    points = list(zip(two, four)) if len(two) == len(four) else [(max(two), max(four))]
    limit = tightest_limit(is_on_gpu)
    trained = sum(
        weight.numel() * weight.element_size() for weight in model.parameters() if weight.requires_grad
    )
    # Adam keeps two values for each weight.
    room = (limit.bytes - limit.used - (0 if has_state else 2 * trained)) / _MARGIN[
        "cuda" if is_on_gpu else "cpu"
    ]
    fitting = min((2 + 2 * (room - low) / (high - low) for low, high in points if high > low), default=batch)
    return batch, max(int(fitting), 0) if fitting < batch else None
