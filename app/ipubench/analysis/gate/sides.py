"""Set a side up to run its own revision's code, in its own Python environment."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Sequence

import ipubench
from ipubench.analysis.gate.checkout import Checkout
from ipubench.analysis.gate.environment import PythonEnvironment, source_of
from ipubench.analysis.gate.script_files import Restorer, with_revision
from ipubench.analysis.gate.script_side import command_in
from ipubench.config import config_files
from ipubench.jobs.trial import TrialSpec
from ipubench.probe import import_hook
from ipubench.probe.startup import write_startup


@dataclass(frozen=True)
class GateSide:
    spec: TrialSpec
    checkout: Checkout
    root: Path
    """Where its processes see the checkout."""
    installed_copies: Sequence[Path]
    """The packages in its environment that were installed from the repository's code."""
    import_log: Path
    """Where its processes list the modules that they import."""


def prepare_side(spec: TrialSpec, checkout: Checkout, environment: PythonEnvironment) -> GateSide:
    # A config that the revision lacks must still extend the revision's own files.
    for file in config_files(spec.config) if spec.config else ():
        checkout.copy_if_missing(file)
    startup = Path(f"{checkout.root}.startup")
    imports = [] if spec.script else [startup]
    if not spec.script:
        write_startup(str(startup))
    script, folder, root = spec.script, checkout.working_folder(), checkout.root
    if script and script.files:
        script = replace(script, files=with_revision(script.files, checkout))
        if script.files and script.files.uses_overlay:
            folder, root = Path.cwd(), checkout.original
        else:
            script = replace(
                script, command=command_in(checkout, script.command), before_start=Restorer(root)
            )
    if (checkout.root / "app/ipubench/__init__.py").exists():
        imports.append(root / "app")
    elif spec.config and spec.python != sys.executable:
        # A link to the package alone, so that the rest of this environment stays off the other's path.
        (startup / "ipubench").symlink_to(Path(ipubench.__file__).resolve().parent)
    sources = {str(copy.path): source_of(copy, checkout) for copy in environment.copies}
    log = Path(f"{checkout.root}.imports")
    log.touch()
    settings = {
        "repository": str(checkout.original),
        "checkout": str(root),
        "installed": {
            copy: str(root / source.relative_to(checkout.root)) for copy, source in sources.items() if source
        },
        "log": str(log),
    }
    inside = replace(
        spec,
        config=spec.config and checkout.counterpart(spec.config),
        script=script,
        folder=folder,
        imports=imports,
        variables={**spec.variables, import_hook.VARIABLE: json.dumps(settings)},
    )
    own = [copy.path for copy in environment.copies if copy.from_repository or sources[str(copy.path)]]
    return GateSide(inside, checkout, root, own, log)
