"""Temporary copies of a git repository's revisions. Nothing here writes to the repository."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ipubench.errors import InputError

_LARGEST_COPY = 4 * 2**20


@dataclass(frozen=True)
class Checkout:
    label: str
    root: Path
    original: Path

    def counterpart(self, path: Path) -> Path:
        """This revision's version of a path in the working tree; the path itself if it has none."""
        path = path.resolve()
        if self.original in (path, *path.parents):
            inside = self.root / path.relative_to(self.original)
            if inside.exists():
                return inside
        return path

    def borrow(self, path: Path) -> None:
        """Copy a file from the working tree, unless this revision has its own."""
        if self.original in path.resolve().parents:
            _place(path.resolve(), self.root / path.resolve().relative_to(self.original), copy=True)

    def working_folder(self) -> Path:
        folder = self.root / Path.cwd().resolve().relative_to(self.original)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def imports(self) -> list[Path]:
        """Folders to import from first. An editable install would else give both sides the working tree."""
        own_tool = [self.root / "app"] if (self.root / "app/ipubench/__init__.py").exists() else []
        found = (self.counterpart(Path(entry)) for entry in sys.path)
        return own_tool + [path for path in found if self.root in (path.resolve(), *path.resolve().parents)]


def repository() -> Path:
    try:
        return Path(_git(Path(), "rev-parse", "--show-toplevel").rstrip("\n")).resolve()
    except InputError as error:
        raise InputError(
            f"the gate compares revisions, so it must run in a git repository: {error}"
        ) from None


def check_out(original: Path, revision: str | None, root: Path) -> Checkout:
    """Copy a revision, or with None the working tree, to `root`."""
    root.mkdir()
    label = "the working tree" if revision is None else _write_revision(original, revision, root)
    if revision is None:
        for name in _files(original, "--cached", "--others"):
            source = original / name
            if os.path.lexists(source):
                is_small = source.is_symlink() or (
                    source.is_file() and source.stat().st_size <= _LARGEST_COPY
                )
                _place(source, root / name, copy=is_small)
    # Ignored files, such as a corpus, and submodules are in no revision's own files, so both sides share them.
    for name in _files(original, "--others", "--ignored", "--directory"):
        if Path(name).name != "__pycache__" and not _only_bytecode(original / name):
            _place(original / name, root / name, copy=False)
    return Checkout(label, root.resolve(), original)


def _write_revision(original: Path, revision: str, root: Path) -> str:
    try:
        commit = _git(original, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
    except InputError:
        raise InputError(
            f"{revision} is not a revision of {original}; in a shallow clone, fetch it first"
        ) from None
    index = {"GIT_INDEX_FILE": f"{root}.index"}
    _git(original, "-c", "core.splitIndex=false", "read-tree", commit, **index)
    _git(original, "checkout-index", "--all", f"--prefix={root}/", **index)
    for folder in [path for path in root.rglob("*") if path.is_dir() and not any(path.iterdir())]:
        if not folder.is_symlink() and (submodule := original / folder.relative_to(root)).is_dir():
            folder.rmdir()
            folder.symlink_to(submodule)
    return _git(original, "log", "-1", "--no-show-signature", "--format=%h %s", commit, "--").strip()


def _only_bytecode(path: Path) -> bool:
    return path.is_dir() and os.listdir(path) == ["__pycache__"]


def _place(source: Path, target: Path, copy: bool) -> None:
    if os.path.lexists(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if copy:
        shutil.copy(source, target, follow_symlinks=False)
    else:
        target.symlink_to(source)


def _files(original: Path, *which: str) -> list[str]:
    return _git(original, "ls-files", "-z", "--exclude-standard", *which).split("\0")[:-1]


def _git(folder: Path, *arguments: str, **variables: str) -> str:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            env={**os.environ, **variables},
            capture_output=True,
            errors="surrogateescape",
        )
    except FileNotFoundError:
        raise InputError("git is not installed") from None
    if done.returncode:
        raise InputError(done.stderr.strip())
    return done.stdout
