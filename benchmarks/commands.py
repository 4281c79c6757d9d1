"""Runs ipubench as a user would, and returns the JSON that it writes."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import ROOT


def ipubench(*words: object, folder: Path = ROOT) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output.json")
        command = [sys.executable, "-m", "ipubench", *map(str, words), f"--output={output}"]
        variables = {**os.environ, "PYTHONPATH": str(ROOT / "app")}
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if not output.exists():
            sys.exit(done.stdout + done.stderr)
        return json.loads(output.read_text())
