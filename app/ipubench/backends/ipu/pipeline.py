"""Finding the modules that `ipu_options.pipeline` names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Collection, Iterator, Sequence, Tuple

if TYPE_CHECKING:
    import torch

Pipeline = Sequence[Tuple[str, int]]


def path_of(name: str) -> str:
    """A module's dotted name, as the config spells it."""
    first, *rest = name.split(".")
    return first + "".join(f"__{part}" if part.isdecimal() else f".{part}" for part in rest)


def stage_starts(model: torch.nn.Module, pipeline: Pipeline) -> tuple[dict[str, int], list[str]]:
    """The name of each module that starts a stage, with its IPU; and a sentence on each path that is wrong."""
    from torch.nn import ModuleDict, ModuleList

    modules = dict(model.named_modules())
    starts: dict[str, int] = {}
    problems = list(missing_modules(modules, pipeline))
    for path, ipu in pipeline:
        name = next((alternative for alternative in _names(path) if alternative in modules), None)
        if name is None:
            continue
        if isinstance(modules[name], (ModuleList, ModuleDict)):
            problems.append(
                f"ipu_options.pipeline: {path} is a list, which is never called; name one of its items, such as "
                f"{path.rstrip('.')}__0"
            )
        elif name in starts:
            problems.append(f"ipu_options.pipeline: {path} is named twice")
        else:
            starts[name] = ipu
    return starts, problems


def missing_modules(modules: Collection[str], pipeline: Pipeline, is_outline: bool = False) -> Iterator[str]:
    """A sentence on each path that is not in `modules`. With `is_outline`, any path below a leaf may exist."""

    def closest(name: str) -> tuple[str, list[str]]:
        while name and name not in modules:
            name = name.rpartition(".")[0]
        return name, [
            module.rpartition(".")[2] for module in modules if module and module.rpartition(".")[0] == name
        ]

    for path, _ in pipeline if modules else ():
        names = _names(path)
        if not any(name in modules or (is_outline and not closest(name)[1]) for name in names):
            parent, children = closest(names[0])
            yield (
                f"ipu_options.pipeline: {path} is not in the model; {parent or 'the model'} holds "
                f"{', '.join(children) or 'no modules'}"
            )


def _names(path: str) -> list[str]:
    return [alternative.rstrip(".").replace("__", ".") for alternative in path.split("|")]
