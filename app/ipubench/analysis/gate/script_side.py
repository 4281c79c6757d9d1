"""Point a script's command at one revision's checkout, and away from the user's own files."""

from __future__ import annotations

import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from ipubench.analysis.gate.checkout import Checkout
from ipubench.host.git import git
from ipubench.jobs.script.reach import is_environment
from ipubench.jobs.trial import TrialSpec

_PYTHON = re.compile(r"python[\d.]*")
_MOST_NAMED = 5


def script_python(command: Sequence[str]) -> str:
    """The interpreter that the command will most likely use."""
    program = Path(os.path.abspath(shutil.which(command[0]) or command[0]))
    if _PYTHON.fullmatch(program.name):
        return str(program)
    beside = [program.parent / "python"] if program.parent not in (Path("/bin"), Path("/usr/bin")) else []
    return next(
        filter(None, (shutil.which(str(name)) for name in (*beside, "python", "python3"))), sys.executable
    )


def with_python(spec: TrialSpec, python: str) -> TrialSpec:
    """Run the script in that interpreter's environment, as if it had been activated."""
    assert spec.script
    program, *rest = spec.script.command
    name, folder = os.path.basename(program), os.path.dirname(python)
    program = python if _PYTHON.fullmatch(name) else shutil.which(name, path=folder) or program
    return replace(
        spec,
        python=python,
        script=replace(spec.script, command=[program, *rest]),
        variables={**spec.variables, "PATH": os.pathsep.join([folder, os.environ.get("PATH", "")])},
    )


def command_in(checkout: Checkout, command: Sequence[str]) -> list[str]:
    """Absolute paths into the repository become the checkout's. Relative paths out of it keep their meaning."""
    # Through a link, the shell may know the repository by another name.
    inside = Path.cwd().resolve().relative_to(checkout.original)
    by_shell = Path(os.environ.get("PWD", ".")).joinpath(*[".."] * len(inside.parts))
    names = {str(checkout.original), *[os.path.abspath(by_shell)] * (by_shell.resolve() == checkout.original)}
    repository = re.compile(rf"(^-\w|://+?|(?<![\w./-]))({'|'.join(map(re.escape, names))})(?![\w.-])")

    def moved(word: str) -> str:
        flag, equals, value = word.partition("=") if "=" in word else ("", "", word)
        path = Path(os.path.abspath(value))
        folders = set(path.parents) - {checkout.original, *checkout.original.parents}
        if "/" in value and os.path.exists(value) and any(map(is_environment, folders)):
            return f"{flag}{equals}{path}"
        if (
            value.startswith("..")
            and checkout.original not in (path, *path.parents)
            and os.path.exists(path.parent)
        ):
            return f"{flag}{equals}{path}"
        return repository.sub(lambda match: f"{match[1]}{checkout.root}", word)

    program = command[0] if "/" in command[0] else shutil.which(command[0]) or command[0]
    return [moved(program), *map(moved, command[1:])]


def sharing_hint(error: str, command: Sequence[str], checkout: Checkout) -> str:
    """What to add to the message of a script that failed in a checkout."""
    others = git("ls-files", "-z", "--others", "--directory", folder=checkout.original).split("\0")[:-1]
    absent = [
        os.path.relpath(checkout.original / name)
        for name in others
        if not (os.path.lexists(checkout.root / name) or Path(name).name == "__pycache__")
    ]
    text = " ".join([error, *command])
    named = [
        path
        for path in absent
        if re.search(rf"\b{re.escape(Path(path).name.partition('.')[0] or path)}\b", text)
    ]
    if not absent:
        return ""
    shown = (named or absent)[:_MOST_NAMED]
    return (
        f"\nWithout overlay mounts, each side runs in a copy of its revision, which lacks {', '.join(shown)}. "
        f"If the script reads such a path, add --share {shown[0]}; it can then write there too."
    )
