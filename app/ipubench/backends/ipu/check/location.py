"""Where in the model's code an operation comes from, and whether an IPU host would run the same code."""

from __future__ import annotations

import re
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Iterable, Sequence

from torch import nn

_OWN_PACKAGE = __name__.rpartition(".")[0]
_LIBRARY_PATHS = (str(Path(__file__).parents[3]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_ASKS_FOR_DEVICE = re.compile(r"poptorch|isRunningOnIpu|(^|_)ipu(_|$)|^is_meta$")
# The last release for Python 3.8, which PopTorch needs.
_LAST_TRANSFORMERS = (4, 46)


@dataclass(frozen=True)
class Location:
    module: str
    lines: str
    """The files and lines; empty where the model is made only of torch's own modules."""
    is_inside_torch: bool
    """The innermost line is in torch's own Python code, which differs between releases."""
    doubt: str | None
    """Why an IPU host might not run this line, as a sentence."""


def locate(module: str, frames: Iterable[tuple[FrameType, int]]) -> Location:
    """`frames` runs from the innermost outward, with line numbers; it may go on past the start of the trace."""
    inner: list[tuple[FrameType, int]] = []
    for frame, line in frames:
        if frame.f_code.co_name == "trace" and _package(frame).startswith(_OWN_PACKAGE):
            break
        if not _package(frame).startswith(
            (_OWN_PACKAGE, "ipubench.backends.", "ipubench.loader.", "torch._")
        ):
            inner.append((frame, line))
    model = [(frame, line) for frame, line in inner if _package(frame).partition(".")[0] != "torch"]
    users = [
        (frame, line) for frame, line in model if not frame.f_code.co_filename.startswith(_LIBRARY_PATHS)
    ]
    lines = dict.fromkeys(f"{frame.f_code.co_filename}, line {line}" for frame, line in model[:1] + users[:1])
    return Location(
        module=module,
        lines=", called from ".join(lines),
        is_inside_torch=not model or inner[0] != model[0],
        doubt=_doubt([frame for frame, _ in model]),
    )


def here(module: str) -> Location:
    return locate(module, traceback.walk_stack(sys._getframe()))


def own_placement(model: nn.Module) -> str | None:
    """A model that uses PopTorch itself may place its layers on other IPUs than the config says."""
    for module in model.modules():
        hooks: Iterable[Any] = module._forward_pre_hooks.values()
        code = getattr(module.forward, "__code__", None)
        if any(str(getattr(one, "__module__", "")).startswith("poptorch") for one in hooks) or (
            code and _asks_for_device(code)
        ):
            return f"{type(module).__name__} refers to the IPU or to PopTorch, and may place its own stages"
    return None


def _asks_for_device(code: CodeType) -> bool:
    """Whether a function seems to treat the IPU apart, or to use PopTorch itself."""
    return any(map(_ASKS_FOR_DEVICE.search, code.co_names)) or any(one == "ipu" for one in code.co_consts)


def _doubt(frames: Sequence[FrameType]) -> str | None:
    if frames and _package(frames[0]).startswith("transformers."):
        version = sys.modules["transformers"].__version__
        if tuple(map(int, version.split(".")[:2])) > _LAST_TRANSFORMERS:
            return f"This is transformers {version}; an IPU host has 4.46 at most, whose code may differ."
    if any(_asks_for_device(frame.f_code) for frame in frames):
        return "This code refers to the IPU or to PopTorch, so it may take another path there."
    return None


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
