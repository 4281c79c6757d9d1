"""Counting the tokens in a run's batches, with and without padding."""

from __future__ import annotations

from typing import Any

import torch

from ipubench.backends.batches import StepBatch
from ipubench.jobs.config.arguments import named_fields
from ipubench.workloads.protocol import Totals

REAL, PADDED = "real_tokens", "padded_tokens"
# The usual names of a field of token ids, each with that of its mask.
_MASKS = {
    "input_ids": "attention_mask",
    "token_ids": "attention_mask",
    "tokens": "attention_mask",
    "decoder_input_ids": "decoder_attention_mask",
}


class TokenCounter:
    """Padding is known from the mask, or else from the `padding_idx` of the model's first embedding."""

    def __init__(self, model: torch.nn.Module | None, has_own_collate: bool) -> None:
        self._fields = named_fields(model)
        embeddings = (
            one for one in (model.modules() if model else ()) if isinstance(one, torch.nn.Embedding)
        )
        self._padding_id = getattr(next(embeddings, None), "padding_idx", None)
        self._may_be_padded = has_own_collate
        self._real: Any = 0
        self._padded = 0

    def add(self, batch: StepBatch) -> None:
        for fields in map(self._fields, batch.parts):
            for name, mask_name in _MASKS.items():
                ids = fields.get(name)
                if isinstance(ids, torch.Tensor) and not ids.is_floating_point():
                    self._padded += ids.numel()
                    real = self._real_tokens(ids, fields.get(mask_name))
                    # A sum on a GPU stays a tensor until the end, so that the host does not wait for it.
                    self._real = None if real is None or self._real is None else self._real + real

    def totals(self) -> Totals:
        """A count that is unknown is left out."""
        return {PADDED: self._padded, **({} if self._real is None else {REAL: int(self._real)})}

    def _real_tokens(self, ids: torch.Tensor, mask: Any) -> Any:
        if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
            return mask.count_nonzero()
        if self._padding_id is not None:
            return (ids != self._padding_id).count_nonzero()
        return None if self._may_be_padded else ids.numel()
