"""Follow each tensor's storage from the operator that makes it until it is freed, on a CPU or a GPU.

torch's own MemTracker needs torch 2.5 and the model in advance, and its snapshots cover only CUDA. Like the former,
this sees what operators return, and not what they allocate and free inside.
"""

from __future__ import annotations

import contextlib
import gc
import os
import re
import sys
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Iterable, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from ..hooks import weights
from ..hooks.inputs import tensors_in
from ..hooks.timeline import Timeline
from ..profiling.findings import Place
from ..profiling.places import Stack, frames_of, is_users, line_place
from ..spans import LOADER_KINDS, Span
from ..whole_run.monitor import part_named
from .holders import model_state, storage_of
from .leaks import LeakFinder
from .limits import fullest_gpu
from .records import Held, MemoryReport

_MAYBE_MAPPED_BYTES = 2**24
_CURVE_POINTS = 240
_MADE_IN = {
    **dict.fromkeys(LOADER_KINDS, "batches"),
    "backward": "temporaries of the backward pass",
    "optimizer": "temporaries of the optimizer",
}
_PHASES = {
    **dict.fromkeys(LOADER_KINDS, "loading"),
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer step",
}


@dataclass
class _Block:
    """One storage."""

    reference: Any
    bytes: int
    what: str | None
    """None for a tensor that is known only by its line."""
    stack: Stack
    """The user's frames."""
    forward: Span | None
    """The pass that made it."""


class _Peak(NamedTuple):
    bytes: int = 0
    blocks: tuple[_Block, ...] = ()
    phase: str = ""
    forward: Span | None = None
    """The latest pass, unless a backward pass has followed it."""
    allocator: tuple[Held, ...] = ()


class MemoryTracker(TorchDispatchMode):
    """It follows the GPU's tensors once there are any, and the CPU's until then."""

    supports_higher_order_operators = True

    def __init__(self, timeline: Timeline, resolution: float = 0.01) -> None:
        """Freed storages are looked for whenever that share of the peak has been allocated."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.curve: list[tuple[int, int, str]] = []
        """Of the current step."""
        self.leaks = LeakFinder()
        self._timeline, self._resolution, self._process = timeline, resolution, os.getpid()
        self._device = "cpu"
        self._blocks: dict[int, _Block] = {}
        self._peak, self._highest_curve = _Peak(), self.curve
        self._unswept = self._operators = self._steps = self._projected = 0
        self._forward: Span | None = None
        self._backward_stack: Stack = []
        """The user's frames that started the latest backward pass."""
        self._at_draws: list[int] = []
        """The live bytes at each batch since a loader was started or a backward pass ran."""
        self._paths: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()
        """For each model that has been called, the names of its modules."""
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operator would import the compiler, which takes memory."""
        return False

    def start(self) -> contextlib.ExitStack:
        """Close what this returns to stop."""
        undo = contextlib.ExitStack()
        self._timeline.before_span.append(self._before_span)
        undo.callback(self._timeline.before_span.remove, self._before_span)
        undo.enter_context(register_optimizer_step_pre_hook(lambda optimizer, *_: self._note(optimizer)))
        undo.enter_context(self)
        return undo

    def add_existing(self) -> None:
        """For a job that is already running."""
        for each in gc.get_objects():
            if issubclass(type(each), torch.Tensor):
                self._add(each)

    def step_ended(self) -> None:
        self._label_state()
        self._steps += 1
        # The first step's curve also holds the script's set-up.
        if self._steps <= 2 or _highest(self.curve) > 1.02 * _highest(self._highest_curve):
            self._highest_curve = self.curve
        self.curve, self._operators = [], 0

    def report(self) -> MemoryReport:
        peak, forward = self._peak, self._peak.forward
        is_validation = forward and forward.in_eval_mode and not forward.backward and peak.phase != "saving"
        unused = [
            block
            for block in peak.blocks
            if block.forward and block.forward.input and not block.forward.backward and block.stack
        ]
        curve = self._highest_curve
        stride = len(curve) // _CURVE_POINTS + 1
        return MemoryReport(
            self._device,
            "validation" if is_validation else peak.phase,
            _grouped(peak.blocks),
            list(peak.allocator),
            [max(curve[at : at + stride], key=lambda point: point[1]) for at in range(0, len(curve), stride)],
            self.leaks.looks,
            Held("", _caller(unused[0].stack), sum(block.bytes for block in unused)) if unused else None,
            self._projected,
            self.leaks.large_list,
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        caller = sys._getframe().f_back  # none on autograd's own thread, which runs a GPU's backward pass
        # The probe's own copies of weights are not the script's.
        if os.getpid() == self._process and not (caller and caller.f_code.co_filename == weights.__file__):
            self._operators += 1
            for tensor in tensors_in(output):
                self._add(tensor, is_new=True)
            if self._unswept > self._resolution * self._peak.bytes:
                self._sweep()
        return output

    def _add(self, tensor: torch.Tensor, is_new: bool = False) -> _Block | None:
        if (storage := storage_of(tensor)) is None:
            return None
        if (device := storage.device.type) != self._device:
            if self._device != "cpu":
                return None
            self._device, self._blocks, self._peak = device, {}, _Peak()
        size, block = storage.nbytes(), self._blocks.get(storage._cdata)
        if not block:
            if size >= _MAYBE_MAPPED_BYTES and device == "cpu" and _is_mapped_file(storage.data_ptr()):
                return None
            what, stack = self._origin() if is_new else ("tensors from before these steps", [])
            in_forward = self._timeline.innermost == "forward"
            block = _Block(
                StorageWeakRef(storage), 0, what, stack, self._current_pass() if in_forward else None
            )
            self._blocks[storage._cdata] = block
        self._unswept += max(size - block.bytes, 0)
        block.bytes = size
        return block

    def _origin(self) -> tuple[str | None, Stack]:
        frames = frames_of(
            sys._getframe(1)
        )  # with this frame, the list would be a cycle that keeps tensors alive
        stack = _users(frames)
        if self._timeline.innermost == "backward":
            stack = stack or self._backward_stack
        if self._timeline.innermost != "forward":
            return _MADE_IN.get(self._timeline.innermost or ""), stack
        calls = [frame for frame in frames if frame.f_code.co_name == "_call_impl"]
        if not calls:
            return "activations", stack
        model, module = (frame.f_locals["self"] for frame in (calls[0], calls[-1]))
        with contextlib.suppress(TypeError):  # the model cannot be hashed
            if model not in self._paths:
                # Repeated blocks share a row.
                self._paths[model] = {
                    id(each): re.sub(r"(\.\d+)+$|^\d+$", "", name) for name, each in model.named_modules()
                }
            if path := re.sub(r"\b\d+\b", "*", self._paths[model].get(id(module), "")):
                return f"activations of {type(module).__name__} in {path}", stack
        return f"activations of {type(module).__name__}", stack

    def _current_pass(self) -> Span | None:
        spans = self._timeline.spans
        self._forward = spans[-1] if spans and spans[-1].kind == "forward" else self._forward
        return self._forward

    def _sweep(self) -> int:
        """Returns the live bytes."""
        self._blocks = {key: block for key, block in self._blocks.items() if not block.reference.expired()}
        live, self._unswept = sum(block.bytes for block in self._blocks.values()), 0
        kind = self._timeline.innermost or "other"
        self.curve.append((self._operators, live, "loader_wait" if kind in LOADER_KINDS else kind))
        if live > self._peak.bytes:
            allocator = _allocator_rows(live) if self._device == "cuda" else ()
            self._peak = _Peak(live, tuple(self._blocks.values()), self._phase(), self._forward, allocator)
        return live

    def _phase(self) -> str:
        part = part_named([(frame.f_code, 0) for frame in frames_of(sys._getframe())])
        kind = self._timeline.innermost or ""
        if (
            part
            and kind not in ("backward", "optimizer")
            and not (kind == "forward" and part == "checkpoint")
        ):
            return "saving" if part == "checkpoint" else part
        if kind == "optimizer" and not self._steps:
            return "the first optimizer step"
        return _PHASES.get(
            kind, "the rest of the loop" if self._steps or self._timeline.spans else "start-up"
        )

    def _before_span(self, kind: str) -> None:
        spans, live = self._timeline.spans, self._at_draws
        if spans and spans[-1].unseen_batches and live[2:]:
            half = (len(live) - 1) // 2
            slope = (live[-1] - live[-1 - half]) / half
            self._projected = max(self._projected, round(live[-1] + slope * spans[-1].unseen_batches))
        if kind == "exhausted":
            live.append(self._sweep())
        elif kind in ("iter", "backward"):
            self._at_draws, self._forward = [], None
            self._backward_stack = _users(frames_of(sys._getframe(1)))

    def _note(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)
        self._label_state()

    def _label_state(self) -> None:
        for what, tensor in model_state(self._paths, self._optimizers):
            if block := self._add(tensor):
                block.what, block.forward = what, None


def _users(frames: Iterable[FrameType]) -> Stack:
    return [(frame.f_code, frame.f_lineno) for frame in frames if is_users(frame.f_code.co_filename)]


def _grouped(blocks: Iterable[_Block]) -> list[Held]:
    """Largest first. A group's place is the line that made most of it."""
    groups: dict[Any, Counter[Any]] = defaultdict(Counter)
    for block in blocks:
        line = block.stack[-1] if block.stack else None
        groups[block.what or line or ""][line] += block.bytes
    rows = []
    for key, lines in groups.items():
        line = lines.most_common(1)[0][0]
        what = key if key and isinstance(key, str) else "tensors"
        rows.append(Held(what, line_place(*line) if line else Place(""), sum(lines.values())))
    return sorted(rows, key=lambda row: -row.bytes)


def _caller(stack: Stack) -> Place:
    """The line that called the model."""
    inside = next((at for at, (code, _) in enumerate(stack) if code.co_name == "forward"), len(stack))
    return line_place(*stack[max(inside - 1, 0)])


def _highest(curve: list[tuple[int, int, str]]) -> int:
    return max((live for _, live, _ in curve), default=0)


def _allocator_rows(tensor_bytes: int) -> tuple[Held, ...]:
    statistics = torch.cuda.memory_stats(fullest_gpu())
    allocated, reserved, split = (
        statistics[f"{name}_bytes.all.current"] for name in ("allocated", "reserved", "inactive_split")
    )
    sizes = {
        "the libraries' workspaces, and rounding": allocated - tensor_bytes,
        "reserved by the allocator, in fragments": split,
        "reserved by the allocator, and free": reserved - allocated - split,
    }
    return tuple(Held(what, Place(""), size) for what, size in sizes.items() if size > 0)


def _is_mapped_file(address: int) -> bool:
    """The kernel can drop such pages, as those of a dataset, whenever it needs room."""
    with contextlib.suppress(OSError):
        for start, end in re.findall(
            r"^(\w+)-(\w+) .* /(?!dev/|memfd:).*$", Path("/proc/self/maps").read_text(errors="replace"), re.M
        ):
            if int(start, 16) <= address < int(end, 16):
                return True
    return False
