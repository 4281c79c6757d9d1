"""Output files: `check` tries every one before the run, and `publish` writes them after it."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import itertools
import mmap
import os
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable, Iterable, Optional, Tuple, Union

from ipubench.cli.progress import say
from ipubench.errors import InputError, RunError
from ipubench.results.files import descriptor_of, is_stream, write_whole
from ipubench.results.records import is_record


@dataclass(frozen=True)
class Format:
    description: str
    suffix: str
    recognises: Callable[[Path], bool]
    """Whether ipubench wrote this file in this format. It must accept the files of every earlier release."""


def _starts_with(pattern: bytes) -> Callable[[Path], bool]:
    def matches(path: Path) -> bool:
        # A trace can be hundreds of megabytes, so the file is mapped rather than read.
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return bool(re.match(pattern, content, re.DOTALL))

    return matches


JSON = Format("a JSON result", ".json", is_record)
JUNIT = Format(
    "JUnit XML", ".xml", _starts_with(rb'<\?xml[^>]*>\s*<testsuites><testsuite [^>]*name="ipubench"')
)
MARKDOWN = Format("a Markdown summary", ".md", _starts_with(rb"### ipubench: "))
CSV = Format(
    "a CSV table of trials", ".csv", _starts_with(rb"[^\n]*status,samples_per_sec,loader_wait_fraction")
)
HTML = Format("an HTML report", ".html", _starts_with(rb"<!DOCTYPE html>.{0,1000}<title>ipubench: "))
TRACE = Format("a trace", ".json", _starts_with(rb'\s*[\[{].*?"name": ?"(wait for loader|ipubench)"'))
TUNED_CONFIG = Format("a tuned config", ".tuned.yaml", _starts_with(rb"# Written by `ipubench tune`"))
PATCH = Format("a patch", ".patch", _starts_with(rb"# Written by `ipubench tune`. Apply it"))
TUNE_STATE = Format("the state of a search", ".state", _starts_with(rb'\{.{0,100}"kind": ?"tune_state"'))


@dataclass(frozen=True)
class Output:
    path: Path
    format: Format
    flag: str
    """The flag that changes the path, for messages."""
    in_folder: bool = False
    """The user named a folder, and ipubench chose the file's name."""
    earlier: tuple[int, int] | None = None
    """Identifies the file of that name in the folder when the command began, if there was one."""

    @classmethod
    def named(cls, name: str, format: Format, flag: str, stem: str) -> Output:
        """A trailing slash or an existing folder stands for the file `stem` + suffix in that folder."""
        if not name:
            raise InputError(f"{flag} is empty; name a file or a folder")
        path = Path(os.path.expanduser(name))
        if os.path.basename(name) in ("", ".", "..") or os.path.isdir(path):
            path /= f"{stem}{format.suffix}"
            return cls(path, format, flag, in_folder=True, earlier=_identity(path))
        return cls(path, format, flag)

    def write(self, content: str | bytes) -> Output:
        """Returns what was written. In a folder, a result that another run has written meanwhile is kept."""
        path = self.path
        with contextlib.ExitStack() as lock:
            # The other files keep their names, since a printed command names them.
            if self.in_folder and self.format in (JSON, JUNIT, MARKDOWN, CSV, HTML):
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    path.parent.mkdir(parents=True, exist_ok=True)
                    folder = os.open(path.parent, os.O_RDONLY)
                    lock.callback(os.close, folder)
                    fcntl.flock(folder, fcntl.LOCK_EX)
                if _identity(path) not in (None, self.earlier):
                    numbered = (path.with_name(f"{path.stem}-{n}{path.suffix}") for n in itertools.count(2))
                    path = next(each for each in numbered if not os.path.lexists(each))
            write_whole(path, content)
        return replace(self, path=path)


def _identity(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if os.path.isfile(path) else None


File = Tuple[Optional[Output], Callable[[], Union[str, bytes]]]
"""An output, if it was asked for, and the function that makes its content."""


def add_flag(
    parser: argparse.ArgumentParser, flag: str = "--output", format: Format = JSON, default: str | None = None
) -> None:
    """Add a flag whose value is an `Output`, or None."""
    command = parser.prog.split()[-1]

    def output(name: str) -> Output:
        try:
            return Output.named(name, format, flag, command)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    parser.add_argument(
        flag,
        type=output,
        default=default,
        metavar="PATH",
        help=f"write {format.description} to this file, or to {command}{format.suffix} in this folder"
        + (f" (default: {default})" if default else ""),
    )


def check(inputs: Iterable[Path], *outputs: Output | None) -> None:
    """Refuse, before the run, any output that cannot be written or that would destroy a file."""
    used = {os.path.realpath(path): "this command reads it" for path in inputs}
    for output in filter(None, outputs):
        path, target = output.path, os.path.realpath(output.path)
        fix = f"name another file with {output.flag}"
        try:
            if path.exists() and descriptor_of(path) is None and not os.access(path, os.W_OK):
                raise InputError(f"cannot write {path}: it is read-only; {fix}")
            if is_stream(path):
                continue
            if target in used:
                raise InputError(f"{path} would be overwritten, but {used[target]}; {fix}")
            used[target] = f"{output.flag} writes it too"
            if path.is_dir():
                raise InputError(f"cannot write {path}: it is a folder; {fix}")
            if path.exists() and path.stat().st_size and not output.format.recognises(path):
                raise InputError(
                    f"{path} exists and is not {output.format.description} that ipubench wrote, so it will "
                    f"not be replaced; move or delete it, or {fix}"
                )
            _try_writing(Path(target))
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}; {fix}") from None
    for target in used:
        if clash := next((folder for folder in Path(target).parents if str(folder) in used), None):
            raise InputError(f"{clash} would have to be both a file and the folder of {target}; rename one")


def _try_writing(target: Path) -> None:
    """Create the file and its missing folders inside a temporary folder on the same file system.

    That finds illegal names and full disks, leaves nothing behind, and is safe when all ranks do it at once.
    """
    if os.path.lexists(target):
        target.stat()  # raises for a loop of symbolic links
    existing = next(folder for folder in target.parents if os.path.lexists(folder))
    with tempfile.TemporaryDirectory(prefix=".ipubench-", dir=existing) as scratch:
        test_file = scratch / target.relative_to(existing)
        test_file.parent.mkdir(parents=True, exist_ok=True)
        test_file.write_bytes(b"\n")


def publish(summary: Iterable[str], *files: File) -> None:
    """Write each file that was asked for, then print the summary. A failed write does not stop the rest."""
    written, failures = [], []
    for output, render in files:
        if output:
            try:
                written.append(output.write(render()))
            except RunError as error:
                failures.append(str(error))
    announced = (output for output in written if output.in_folder or output.format in (HTML, TUNED_CONFIG))
    say([*summary, *(f"wrote {output.path}" for output in announced)])
    if failures:
        raise RunError("; ".join(failures))
