"""The one place that runs git."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path
from typing import Mapping

from ipubench.errors import InputError


class GitError(InputError):
    """git is missing or failed. The message is git's own."""


def git(*arguments: str, folder: Path | None = None, variables: Mapping[str, str] | None = None) -> str:
    """Run git in `folder` (by default the current one) with extra environment `variables`; return its output.

    Bytes that are not text survive as they do in `os.fsdecode`, so any file name in the output can be opened.
    """
    try:
        process = subprocess.run(
            # Without this option, even `git status` writes to the user's index.
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        missing = isinstance(error, FileNotFoundError) and error.filename == "git"
        raise GitError("git is not installed" if missing else f"git could not start: {error}") from None
    if process.returncode:
        reason = process.stderr.decode(errors="replace").strip()
        raise GitError(reason or f"git {' '.join(arguments)} exited with status {process.returncode}")
    return os.fsdecode(process.stdout)
