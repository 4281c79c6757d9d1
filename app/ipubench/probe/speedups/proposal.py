"""What a speed-up knows of a script, and what it proposes. This does not import torch."""

from __future__ import annotations

import linecache
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Mapping, NamedTuple, Sequence, Union

from ..facts import LoaderFacts, ScriptFacts, Site
from ..profiling.findings import Speedup, Survey
from ..profiling.places import short_path, users_files

SMALLEST_SAVING = 0.02
"""The share of a step that a change must be expected to save, to be tried."""
END_OF_COPY = "# The rest is for `ipubench tune`, which leaves it out of the copy in a patch.\n"
_FRAMEWORK_CALLS = {"transformers": r"\w*TrainingArguments|SFTConfig", "lightning": "Trainer"}


class Argument(NamedTuple):
    """Pass an argument in a call."""

    call: Site
    name: str
    code: str
    position: int | None = None
    """Where it stands, if it can be passed without its name."""
    only_with: str | None = None
    """Another argument, which must not be 0 for this one to be allowed."""
    needs: str | None = None
    """A module that the file must import."""


class Statement(NamedTuple):
    """Add a line. For `assignment`, `{}` in the code stands for the variable that the site assigns."""

    sites: Sequence[Site]
    place: Literal["imports", "loop", "assignment"]
    code: str
    needs: str | None = None
    """A module that the file must import."""


class Context(NamedTuple):
    """Put a forward pass and its loss under `with`."""

    site: Site
    code: str


class Callee(NamedTuple):
    """Call another class, given as `module.name`."""

    call: Site
    name: str


class NewFile(NamedTuple):
    path: str
    text: str


Edit = Union[Argument, Statement, Context, Callee, NewFile]
Risk = Literal["nothing", "loading", "arithmetic", "precision", "training"]
"""What a change may alter: where samples are loaded, the model's rounding and draws, its types, or anything."""


class OwnSetting(NamedTuple):
    """What a project may call this change among its flags, or in its config."""

    names: Sequence[str]
    was: str
    """A regular expression for its present value."""
    value: Any
    hazard: str | None = None
    """As for a `Change`."""


@dataclass(frozen=True)
class Change:
    name: str
    """That of its file."""
    value: Any
    instruction: str
    edits: Sequence[Edit | None] = (None,)
    """None is an edit that has no plain place in the user's code."""
    risk: Risk = "nothing"
    reorders_later: bool = False
    """Whether it changes the random order after the first epoch, which the first losses would not show."""
    own: OwnSetting | None = None
    hazard: str | None = None
    """A regular expression for code that it may break late in the run."""
    obstacle: str | None = None
    """Why it may only be advised."""


@dataclass(frozen=True)
class Proposal:
    saving: float
    """The share of a step that it is expected to save. It only decides what is tried, and in which order."""
    changes: Sequence[Change]
    is_slow_to_start: bool = False
    """Such a change is tried late, because every trial after it would be slow to start too."""
    fallback: Proposal | None = None
    """What to try next if it fails or alters training."""
    companions: Sequence[Change] = ()
    """If it is slower by itself, it is tried again together with these."""


@dataclass(frozen=True)
class Surveyed:
    """A script, with the changes that have been kept so far."""

    facts: ScriptFacts
    survey: Survey
    shares: Mapping[str, float]
    """Of a step: each phase, `garbage_collection`, the `kernel`, and `library_loading` outside the user's code."""
    step_seconds: float
    cores: int
    """For each rank."""
    has_short_epochs: bool
    """Whether a trial has the time to run through an epoch."""

    def share(self, *names: str) -> float:
        return sum(self.shares.get(name, 0.0) for name in names)

    @property
    def model_share(self) -> float:
        return self.share("forward", "backward")

    @property
    def loading_share(self) -> float:
        return self.share("loader_wait", "epoch_start")

    @property
    def torch_loader(self) -> LoaderFacts | None:
        return self.facts.loader if self.facts.loader and self.facts.loader.kind == "torch" else None

    @property
    def is_float32(self) -> bool:
        model = self.facts.model
        return bool(model and model.is_float32) and "mixed precision" not in self.survey.in_use

    def suspicion(self, name: str) -> str | None:
        """What that file's `applies` found, or where."""
        return found.where if (found := self.found(name)) else None

    def found(self, name: str) -> Speedup | None:
        return next((speedup for speedup in self.survey.speedups if speedup.name == name), None)

    def after_imports(self, code: str, needs: str = "torch") -> Edit | None:
        return Statement(self.facts.stack[:1], "imports", code, needs) if self.facts.stack else None

    def before_loop(self, code: str, needs: str) -> Edit | None:
        return Statement(self.facts.stack, "loop", code, needs) if self.facts.stack else None

    def after_model(self, code: str, needs: str | None = None) -> Edit | None:
        site = self.facts.model and self.facts.model.site
        return Statement([site], "assignment", code, needs) if site else None

    def framework_argument(self, name: str, code: str, only_with: str | None = None) -> Argument | None:
        facts = self.facts
        if not (facts.framework and facts.stack):
            return None
        call = Site(facts.stack[-1].file, 0, _FRAMEWORK_CALLS[facts.framework])
        return Argument(call, name, code, only_with=only_with)

    def loader_argument(
        self, name: str, value: Any, position: int | None = None, only_with: str | None = None
    ) -> Edit | None:
        if self.facts.loader and self.facts.loader.site:
            return Argument(self.facts.loader.site, name, repr(value), position, only_with)
        if self.facts.framework == "transformers":
            return self.framework_argument(
                f"dataloader_{name}", repr(value), only_with and f"dataloader_{only_with}"
            )
        return None

    def copy_of(
        self,
        file: str,
        saving: float,
        risk: Risk,
        call: str = "enable()",
        value: Any = True,
        own: OwnSetting | None = None,
    ) -> Sequence[Proposal]:
        """Propose to put a copy of that speed-up's file beside the script, unless the script has one."""
        name = Path(file).stem
        if name in self.facts.modules:
            return []
        text = Path(file).read_text().partition(END_OF_COPY)[0].rstrip() + "\n"
        edits = [
            NewFile(os.path.join(self.facts.import_folder, f"{name}.py"), text),
            self.after_imports(f"{name}.{call}", name),
        ]
        instruction = f"Copy {file} beside the script, and call {name}.{call} after the imports."
        return [Proposal(saving, [Change(name, value, instruction, edits, risk, own=own)])]


def line_matching(pattern: str) -> tuple[Site | None, str]:
    """The first line of the user's running code that matches, and its label."""
    for file in users_files():
        for number, text in enumerate(linecache.getlines(file), 1):
            if re.search(pattern, text.partition("#")[0]):
                return Site(
                    os.path.realpath(file), number, r"\w+"
                ), f"{text.strip()[:60]} ({short_path(file)}:{number})"
    return None, ""
