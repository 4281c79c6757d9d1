"""Nested mappings as dotted keys, such as `train_iterator.batch_size`, and back."""

from __future__ import annotations

import re
from functools import reduce
from typing import Any, Mapping, TypeVar

T = TypeVar("T")
PARAMS = "workload.params"
"""The one section whose keys are the user's to choose."""


def is_param(key: str) -> bool:
    return key.startswith(f"{PARAMS}.")


def child_key(parent: str, name: Any) -> str:
    """A dot in a name of the user's is part of that name, and is escaped with a backslash."""
    if is_param(f"{parent}."):
        name = str(name).replace(".", "\\.")
    return f"{parent}.{name}" if parent else str(name)


def normal_key(key: str) -> str:
    """A key as typed on a command line, where hyphens may stand for underscores, except in the user's names."""
    head, params, own = key.partition(f"{PARAMS}.")
    return head.replace("-", "_") + params + own


def flatten(tree: Mapping[str, Any], parent: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping from dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = child_key(parent, name)
        is_section = isinstance(value, Mapping) and (value or not is_param(key))
        flat.update(flatten(value, key) if is_section else {key: value})
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = (part.replace("\\.", ".") for part in re.split(r"(?<!\\)\.", key))
        reduce(lambda node, section: node.setdefault(section, {}), sections, tree)[name] = value
    return tree


def overlaid(flat: Mapping[str, T], changes: Mapping[str, T]) -> dict[str, T]:
    """`flat` with some keys changed. Among the user's keys, a value may replace a mapping, or the reverse."""
    changed = [f"{key}." for key in changes if is_param(f"{key}.")]

    def is_replaced(key: str) -> bool:
        return any(new.startswith(f"{key}.") or key.startswith(new) for new in changed)

    return {**{key: value for key, value in flat.items() if not is_replaced(key)}, **changes}
