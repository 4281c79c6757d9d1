"""A corpus in WeNet's formats: its list, and the utterances that a line or a shard describes.

Nothing here decodes audio or imports torch, so that a run can be planned without either.
"""

from __future__ import annotations

from ipubench.workloads.conformer.corpus.listing import Listing, read_span
from ipubench.workloads.conformer.corpus.shards import count_in_shards, read_shard
from ipubench.workloads.conformer.corpus.utterance import Unreadable, Utterance
from ipubench.workloads.conformer.keys import ConformerConfig

__all__ = [
    "Listing",
    "Unreadable",
    "Utterance",
    "count_in_shards",
    "count_utterances",
    "read_shard",
    "read_span",
]


def count_utterances(config: ConformerConfig) -> int:
    """The utterances listed, before filtering."""
    listing = Listing(config)
    return count_in_shards(listing, config.train_dataset.skip_unreadable) if listing.sharded else len(listing)
