"""Runs ipubench and git as a user would."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Sequence

from benchmarks import ROOT


def ipubench(*words: object, folder: Path = ROOT, paths: Sequence[Path] = ()) -> dict[str, Any]:
    """Returns the JSON that the command writes."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output.json")
        command = [
            sys.executable,
            "-m",
            "ipubench",
            str(words[0]),
            f"--output={output}",
            *map(str, words[1:]),
        ]
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "app", *paths]))}
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if not output.exists():
            sys.exit(done.stdout + done.stderr)
        return json.loads(output.read_text())


def git(folder: Path, *words: str) -> None:
    identity = (
        "-c",
        "user.name=benchmark",
        "-c",
        "user.email=benchmark@example.com",
        "-c",
        "commit.gpgsign=false",
    )
    subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)
