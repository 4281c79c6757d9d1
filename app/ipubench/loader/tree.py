"""Walk a batch whose fields are nested in mappings, lists, tuples and named tuples."""

from __future__ import annotations

import copy
from typing import Any, Callable, Iterator, Mapping, MutableMapping


def leaves(batch: Any, is_leaf: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield the nodes for which `is_leaf` is true, depth first, without looking inside them."""
    if is_leaf(batch):
        yield batch
    elif isinstance(batch, (Mapping, list, tuple)):
        for field in batch.values() if isinstance(batch, Mapping) else batch:
            yield from leaves(field, is_leaf)


def map_leaves(
    batch: Any, is_leaf: Callable[[Any], bool], convert: Callable[[Any], Any], *, plain_dicts: bool = False
) -> Any:
    """Return a batch of the same structure in which each leaf is replaced by `convert(leaf)`.

    Containers keep their type, except that read-only mappings become dicts. With `plain_dicts`, all
    mappings do. Anything that is neither a leaf nor a container is passed through.
    """
    if is_leaf(batch):
        return convert(batch)
    if isinstance(batch, Mapping):
        fields = {k: map_leaves(v, is_leaf, convert, plain_dicts=plain_dicts) for k, v in batch.items()}
        if plain_dicts or type(batch) is dict or not isinstance(batch, MutableMapping):
            return fields
        clone = copy.copy(batch)
        clone.update(fields)
        return clone
    if isinstance(batch, (list, tuple)):
        items = [map_leaves(item, is_leaf, convert, plain_dicts=plain_dicts) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    return batch
