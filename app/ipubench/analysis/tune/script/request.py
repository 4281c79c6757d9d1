"""What the tuning of a script is asked to do, and what it needs of the job."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Mapping, Protocol, Sequence

from ipubench.analysis.tune.request import Request
from ipubench.jobs.protocol import Job
from ipubench.probe.facts import Seeding


class Script(Protocol):
    @property
    def command(self) -> Sequence[str]: ...

    @property
    def folder(self) -> Path: ...

    def seeded(
        self,
        seeding: Seeding,
        speedups: Mapping[str, Any] | None = None,
        words: Mapping[str, str] | None = None,
    ) -> Job:
        """With those files of probe/speedups/ installed, and each `{NAME}` in the command filled from `words`."""

    def patched(self, files: Mapping[Path, bytes], scratch: Path) -> tuple[Script, Callable[[], None]]:
        """A copy with those files, and a function that raises if it has not run them."""


@dataclass(frozen=True)
class ScriptRequest(Request):
    script: Script
