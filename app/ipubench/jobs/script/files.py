"""Keep a script from changing any file that existed before it started. Every command that takes one uses this.

The script's writes go to a temporary folder, and it sees them laid over the real files. Overlay mounts do that
for every program (overlay.py). Where they are refused, a guard does it inside Python (probe/files/).
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Sequence

import psutil

from ipubench.errors import InputError
from ipubench.host.scratch import scratch_folder
from ipubench.jobs.script import overlay, reach
from ipubench.probe.files.rules import CREATED_MARK, FileRules, is_within

GUARANTEE = (
    "A script cannot change or delete a file that already exists in the working folder, behind a link in it, or "
    "under a path that its command names, unless --share or --in-place allows that."
)


def protect(
    folder: Path, command: Sequence[str], share: Sequence[str], keeps_new_files: bool
) -> tuple[FileRules, str]:
    """The rules for running the command in or below `folder`, and a line that says what they leave unprotected."""
    shared = [_shared_path(name, folder) for name in share]
    reached = reach.search([str(folder), *reach.named_paths(command)], finds_foreign=not overlay.can_mount())
    rules = FileRules(reach.covering_folders(reached.paths), shared, keeps_new_files, uses_overlay=True)
    unprotected = ["files outside the working folder, its links and the paths in the command"]
    if reached.unsearched:
        unprotected.append(f"links in folders too large to search, such as {_short(reached.unsearched)}")
    if obstacle := _why_no_overlay(rules, command, reached.foreign):
        unprotected.append(
            f"and, because {obstacle}, what is written by the shell, other programs or compiled libraries "
            "(Python's file calls, torch.save, safetensors and sqlite3 are guarded)"
        )
    return rules._replace(
        uses_overlay=not obstacle
    ), f"Not protected from the script: {'; '.join(unprotected)}."


def _shared_path(name: str, folder: Path) -> str:
    path = os.path.realpath(os.path.expanduser(name))
    if not os.path.exists(path):
        raise InputError(f"--share {name}: no such file or folder")
    if is_within(str(folder), path):
        raise InputError(
            f"--share {name} would let the script change every file in {folder}; name only the files or folders "
            "that it needs, as in --share data, or give watch or diagnose --in-place"
        )
    return path


def _why_no_overlay(rules: FileRules, command: Sequence[str], foreign: str | None) -> str | None:
    if sys.platform != "linux":
        return "this system has no overlay mounts"
    if "srun" in map(os.path.basename, command):
        return "srun starts its tasks outside ipubench's mounts"
    for mount in psutil.disk_partitions(all=True):
        is_shared = any(is_within(mount.mountpoint, path) for path in rules.shared)
        for folder in rules.folders:
            if mount.mountpoint != folder and is_within(mount.mountpoint, folder) and not is_shared:
                return f"an overlay mount would hide the file system at {mount.mountpoint}"
    with scratch_folder("mount") as scratch:
        tried = subprocess.run(
            ["true"], preexec_fn=lambda: enter(rules._replace(scratch=str(scratch))), stderr=subprocess.PIPE
        )
    if tried.returncode:
        return os.fsdecode(tried.stderr).strip()
    return foreign and f"{_short(foreign)} belongs to another user or group"


def enter(rules: FileRules) -> None:
    """Run this between fork and exec. If the mounts fail, it ends the process, with the reason as its output."""
    try:
        if rules.uses_overlay:
            overlay.enter_overlay(rules)
    except OSError as error:
        is_own_wording = error.strerror != os.strerror(error.errno or 0)
        os.write(2, os.fsencode(str(error.strerror) if is_own_wording else "overlay mounts are refused here"))
        os._exit(1)


@dataclass
class Writes:
    """What a script did to the protected folders, as absolute paths."""

    kept: list[str] = field(default_factory=list)
    discarded: list[str] = field(default_factory=list)
    """The existing files that it changed or deleted, as it saw them."""
    failures: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        notes = [f"A new file could not be kept: {failure}." for failure in self.failures[:1]]
        if self.kept:
            notes.append(
                f"The script made these new files, from a run that was cut short: {_some(self.kept)}."
            )
        if self.discarded:
            notes.append(
                f"Its changes to these existing files were discarded: {_some(self.discarded)}. "
                "--in-place would let it change them."
            )
        return notes


def keep_new_files(rules: FileRules) -> Writes:
    """Move the script's new files to their real places. Nothing that exists there is ever replaced."""
    writes = Writes()

    def keep(path: str) -> None:
        source = rules.writes + path
        mode = os.lstat(source).st_mode
        if mode == CREATED_MARK:
            writes.kept += _files_under(path)
        elif stat.S_ISDIR(mode) and (not os.path.lexists(path) or stat.S_ISDIR(os.lstat(path).st_mode)):
            os.makedirs(path, stat.S_IMODE(mode) | stat.S_IRWXU, exist_ok=True)
            for name in sorted(set(os.listdir(source)) - {"__pycache__"}):
                try:
                    keep(os.path.join(path, name))
                except OSError as error:
                    writes.failures.append(f"{os.path.join(path, name)}: {error.strerror}")
        elif os.path.lexists(path):
            writes.discarded.append(path)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            _place(source, path)
            writes.kept.append(path)

    for folder in rules.folders:
        if os.path.isdir(rules.writes + folder):
            keep(folder)
    return writes


def _place(source: str, target: str) -> None:
    if os.path.islink(source):
        return os.symlink(os.readlink(source), target)
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.ENOTSUP):
            raise
        with open(source, "rb") as original, open(target, "xb") as copy:
            shutil.copyfileobj(original, copy)
        shutil.copymode(source, target)


def _files_under(path: str) -> list[str]:
    if not os.path.isdir(path) or os.path.islink(path):
        return [path] if os.path.lexists(path) else []
    return sorted(os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)


def _short(path: str) -> str:
    return min(path, os.path.relpath(path), key=len)


def _some(paths: Sequence[str], most: int = 8) -> str:
    """Where there are many, a folder stands for its files."""
    names = [_short(path) for path in paths]
    if len(names) > most:
        names = list(dict.fromkeys(os.path.join(os.path.dirname(name), "") or name for name in names))
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
