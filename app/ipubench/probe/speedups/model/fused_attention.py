"""Use scaled_dot_product_attention in place of attention that is written out, by hand or in transformers."""

from __future__ import annotations

import contextlib
import gc
import math
import sys
from collections import Counter
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch.nn import functional

from ...device import clock_for
from ...profiling.findings import Speedup
from ...profiling.places import line_place
from ..calls import Call, StepCalls
from ..hooks import at_first_pass
from ..proposal import Argument, Change, OwnSetting, Proposal, Surveyed, line_matching

_PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm", "einsum")
_NEAR = 8
"""The most calls between a softmax and each of its two products."""
_MOST_SCORES = 2**26
"""Over the layers that are timed together. A model that predicts or checkpoints never holds all its scores."""
_EAGER = r"""attn_implementation\s*=\s*["']eager"""
_undo = contextlib.ExitStack()


class _Attention(NamedTuple):
    scores: torch.Size
    width: int
    passes: int
    """Over the scores, to scale them or add to them."""
    is_causal: bool
    dropout: float
    like: tuple[torch.device, torch.dtype]


def spot(step: StepCalls) -> Speedup | None:
    calls = [call for call in step.calls if call.phase == "forward"]
    found = [
        (call, attention)
        for at, call in enumerate(calls)
        if call.name == "softmax"
        and (attention := _around(call, calls[max(at - _NEAR, 0) : at], calls[at + 1 :][:_NEAR]))
    ]
    if not found:
        return None
    stack = found[0][0].stack
    if any(code.co_name == "eager_attention_forward" for code, _ in stack):
        site, where = line_matching(_EAGER)
        what, fix = (
            "The model uses transformers' eager attention.",
            'Make it with attn_implementation="sdpa".',
        )
        return Speedup(
            "fused_attention", where or "the model's attention", fix, what, sites=[site] if site else ()
        )
    frame = next(frame for frame in reversed(stack) if "/torch/" not in frame[0].co_filename)
    passes, seconds = max(step.backward_passes, 1), 0.0
    for attention, count in Counter(each for _, each in found).items():
        layers = max(min(count // passes, _MOST_SCORES // attention.scores.numel()), 1)
        seconds += _saving(attention, layers) * count / layers
    what = "Attention is written out here. The share is from timing both forms on tensors of its shape."
    fix = "Call torch.nn.functional.scaled_dot_product_attention, with is_causal=True for a causal mask."
    return Speedup("fused_attention", line_place(*frame).label, fix, what, seconds)


def _around(softmax: Call, before: Sequence[Call], after: Sequence[Call]) -> _Attention | None:
    scores = softmax.shapes[0]
    first = next((at for at in reversed(range(len(before))) if before[at].name in _PRODUCTS), None)
    second = next((call for call in after if call.name in _PRODUCTS), None)
    if first is None or not second or len(scores) < 3 or second.shapes[0] != scores:
        return None
    passes = [call for call in before[first + 1 :] if call.shapes[:1] == [scores] and call.output_bytes]
    # A mask of padding would differ between the samples.
    is_causal = any(
        call.name.startswith("masked_fill") and call.shapes[1].numel() == scores[-1] ** 2 for call in passes
    )
    dropouts = (call.options for call in after[: after.index(second)] if call.name == "dropout")
    dropout = next((options.get("p", 0.5) for options in dropouts if options.get("training", True)), 0.0)
    return _Attention(scores, second.shapes[1][-1], len(passes) - is_causal, is_causal, dropout, second.like)


def _saving(attention: _Attention, layers: int) -> float:
    """The seconds of a forward and a backward pass. One layer alone would reuse its memory, and seem cheaper."""
    (*batch, queries, keys), (device, dtype) = attention.scores, attention.like
    query, key, value = (
        torch.ones(
            batch[0], torch.Size(batch[1:]).numel(), length, attention.width, device=device, dtype=dtype
        )
        for length in (queries, keys, keys)
    )

    hidden = torch.ones(queries, keys, device=device, dtype=torch.bool).triu(1)

    def written_out() -> Any:
        scores = query @ key.transpose(-2, -1)
        for _ in range(attention.passes):
            scores = scores * 0.5
        if attention.is_causal:
            scores = scores.masked_fill(hidden, -math.inf)
        return functional.dropout(scores.softmax(-1), attention.dropout) @ value

    def seconds(attend: Callable[[], Any]) -> float:
        clock = clock_for(device)
        start = clock.synchronize()
        with torch.enable_grad():
            inputs = [each.requires_grad_() for each in (query, key, value)]
            outputs = tuple(attend() for _ in range(layers))
            # Called below Python's `grad`, so that the probe does not take it for the script's backward pass.
            torch.autograd.Variable._execution_engine.run_backward(
                outputs, tuple(map(torch.ones_like, outputs)), False, False, tuple(inputs), True, False
            )
        return clock.synchronize() - start

    def fused() -> Any:
        return functional.scaled_dot_product_attention(
            query, key, value, None, attention.dropout, attention.is_causal
        )

    return sorted(seconds(written_out) - seconds(fused) for _ in range(5))[2]


def enable() -> None:
    """Since transformers 4.48, a model reads this setting in every pass."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for model in [each for each in gc.get_objects() if issubclass(type(each), kind)]:
        if getattr(model, "_supports_sdpa", False) and model.config._attn_implementation == "eager":
            _undo.callback(setattr, model.config, "_attn_implementation", "eager")
            model.config._attn_implementation = "sdpa"


def disable() -> None:
    _undo.close()


def install(_: bool) -> None:
    at_first_pass(lambda _: enable())


def propose(job: Surveyed) -> Iterator[Proposal]:
    if (found := job.found("fused_attention")) and found.seconds is None:
        edits = [Argument(found.sites[0], "attn_implementation", '"sdpa"') if found.sites else None]
        own = OwnSetting(("attn_implementation",), "eager", "sdpa")
        change = Change(found.name, True, f"{found.where}: {found.fix}", edits, "arithmetic", own=own)
        yield Proposal(0.2 * job.model_share, [change])
