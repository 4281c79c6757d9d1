"""Where in the model's code an operation comes from, and whether an IPU host would run the same code.

This is the only part of the check that reads the call stack.
"""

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
_HIDDEN_MODULES = ("ipubench.backends.", "ipubench.loader.", "torch._")
_LIBRARY_PATHS = (str(Path(__file__).parents[3]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_MENTIONS_IPU = re.compile(r"poptorch|isRunningOnIpu|(^|_)ipu(_|$)|^is_meta$")
# The last release for Python 3.8, which PopTorch needs.
_LAST_TRANSFORMERS = (4, 46)


@dataclass(frozen=True)
class Location:
    module: str
    lines: str
    """The files and lines; empty where the model is made only of torch's own modules."""
    is_inside_torch: bool
    """The innermost line is in torch's own Python code, which differs between releases."""
    uncertainty: str | None
    """Why an IPU host might not run this line, as a sentence."""


def locate(module: str, frames: Iterable[tuple[FrameType, int]]) -> Location:
    """`frames` runs from the innermost outward, with line numbers; it may go on past the start of the trace."""
    stack: list[tuple[FrameType, int]] = []
    for frame, line in frames:
        if frame.f_code.co_name == "trace" and _module_name(frame).startswith(_OWN_PACKAGE):
            break
        if not _module_name(frame).startswith(_HIDDEN_MODULES):
            stack.append((frame, line))
    model = [(frame, line) for frame, line in stack if _module_name(frame).partition(".")[0] != "torch"]
    user = [(frame, line) for frame, line in model if not frame.f_code.co_filename.startswith(_LIBRARY_PATHS)]
    lines = dict.fromkeys(f"{frame.f_code.co_filename}, line {line}" for frame, line in model[:1] + user[:1])
    return Location(
        module=module,
        lines=", called from ".join(lines),
        is_inside_torch=not model or stack[0] != model[0],
        uncertainty=_uncertainty([frame for frame, _ in model]),
    )


def current_location(module: str) -> Location:
    return locate(module, traceback.walk_stack(sys._getframe()))


def is_imported_by_name(function: Any) -> bool:
    """Whether the model is calling a torch function as, say, `zeros` rather than `torch.zeros`.

    A function mode gets the same object either way, so only the calling code shows the difference.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    caller = next(frame for frame in frames if not _module_name(frame).startswith(_OWN_PACKAGE))
    return caller.f_globals.get(function.__name__) is function and "torch" not in caller.f_code.co_names


def placement_uncertainty(model: nn.Module) -> str | None:
    """A model that uses PopTorch itself may place its layers on other IPUs than the config says."""
    for module in model.modules():
        hooks: Iterable[Any] = module._forward_pre_hooks.values()
        code = getattr(module.forward, "__code__", None)
        has_poptorch_hook = any(str(getattr(hook, "__module__", "")).startswith("poptorch") for hook in hooks)
        if has_poptorch_hook or (code and _mentions_ipu(code)):
            return f"{type(module).__name__} refers to the IPU or to PopTorch, and may place its own stages"
    return None


def _mentions_ipu(code: CodeType) -> bool:
    """Whether a function seems to treat the IPU apart, or to use PopTorch itself."""
    return any(map(_MENTIONS_IPU.search, code.co_names)) or "ipu" in code.co_consts


def _uncertainty(frames: Sequence[FrameType]) -> str | None:
    if frames and _module_name(frames[0]).startswith("transformers."):
        version = sys.modules["transformers"].__version__
        if tuple(map(int, version.split(".")[:2])) > _LAST_TRANSFORMERS:
            return f"This is transformers {version}; an IPU host has 4.46 at most, whose code may differ."
    if any(_mentions_ipu(frame.f_code) for frame in frames):
        return "This code refers to the IPU or to PopTorch, so it may take another path there."
    return None


def _module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
