"""Set a side up to run its own revision's code, in its own Python environment."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Sequence

from ipubench.analysis.gate.environment import PythonEnvironment, source_of
from ipubench.host.checkout import Checkout
from ipubench.jobs.protocol import Job
from ipubench.probe import import_hook


@dataclass(frozen=True)
class GateSide:
    job: Job
    checkout: Checkout
    installed_copies: Sequence[Path]
    """The packages in its environment that were installed from the repository's code."""
    import_log: Path
    """Where its processes list the modules that they import."""


def prepare_side(job: Job, checkout: Checkout, environment: PythonEnvironment) -> GateSide:
    sources = {copy.path: source for copy in environment.copies if (source := source_of(copy, checkout))}
    log = Path(f"{checkout.root}.imports")
    log.touch()
    settings = {
        "repository": str(checkout.original),
        "checkout": str(checkout.seen_at),
        "installed": {
            str(copy): str(checkout.seen_at / source.relative_to(checkout.root))
            for copy, source in sources.items()
        },
        "log": str(log),
    }
    imports = [*job.imports, *([checkout.seen_at / "app"] if checkout.has_ipubench else [])]
    job = replace(
        job, imports=imports, variables={**job.variables, import_hook.VARIABLE: json.dumps(settings)}
    )
    own = [copy.path for copy in environment.copies if copy.from_repository or copy.path in sources]
    return GateSide(job, checkout, own, log)
