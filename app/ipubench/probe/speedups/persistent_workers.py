"""Keep the workers of torch's DataLoader alive from one epoch to the next."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from torch.utils.data import DataLoader

FIX = "Make the DataLoader once, with persistent_workers=True."
_iterators: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_undo = contextlib.ExitStack()


def applies() -> str:
    """Only the epochs' starts can show whether it would help."""
    return "the DataLoader"


def enable() -> None:
    start = DataLoader.__iter__

    def __iter__(loader: Any) -> Any:
        if not loader.num_workers or loader.persistent_workers:
            return start(loader)
        # torch refuses a plain assignment once the loader has been made.
        vars(loader).update(persistent_workers=True, _iterator=_iterators.get(loader))
        try:
            return start(loader)
        finally:
            _iterators[loader] = loader._iterator
            vars(loader).update(persistent_workers=False, _iterator=None)

    DataLoader.__iter__ = __iter__  # type: ignore[method-assign]
    _undo.callback(setattr, DataLoader, "__iter__", start)


def disable() -> None:
    _undo.close()
