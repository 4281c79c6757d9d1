"""Find the folders in which a script can be expected to write: those that its command names, and behind links."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Iterable, Iterator, Sequence
from urllib.parse import unquote

from ipubench.probe.files.rules import is_within

_SEARCH_SECONDS = 1.2
"""A local disk lists several hundred thousand files in this time."""
_ENTRIES_AT_A_TIME = 500
"""Folders are searched in turns, so that a huge dataset does not hide the links beside it."""
_MOST_FOLDERS = 64
"""Each costs a mount. A dataset of links can lead to thousands, for which their parents then stand."""
_SYSTEM = ("/dev", "/proc", "/sys")
_NOT_SEARCHED = (".git", "__pycache__", "node_modules")


@dataclass
class Reach:
    paths: set[str] = field(default_factory=set)
    """Without symbolic links. They need not exist."""
    unsearched: str | None = None
    """A folder that there was no time to search for links."""
    foreign: str | None = None
    """A writable path of another user or group, if that was asked for."""


def named_paths(command: Sequence[str]) -> set[str]:
    """All that could be a path in the arguments, as in `--out=P`, `-oP`, `sqlite:///P` or `bash -c 'train P'`."""
    words = {*command[1:], *(word.partition("=")[2] for word in command[1:])}
    words |= {part for word in command[1:] for part in re.split(r"""[\s=,;:'"<>|&()\[\]{}]+""", word)}
    words |= {word[2:] for word in words if re.match(r"-\w", word)}
    for address in [word.partition("://")[2].partition("?")[0] for word in words if "://" in word]:
        words |= {unquote(address), address[1:]}  # SQLAlchemy puts one more slash before the path
    expanded = (os.path.expandvars(os.path.expanduser(word)) for word in words if word and "\0" not in word)
    return {word for word in expanded if word.strip("/")}


def search(paths: Iterable[str], finds_foreign: bool) -> Reach:
    """These paths, and what the links under them lead to."""
    reach, deadline = Reach(), time.monotonic() + _SEARCH_SECONDS
    queue: deque[tuple[str, Iterator[os.DirEntry[str]]]] = deque()
    queued: set[str] = set()
    owner = os.geteuid(), os.getegid()

    def visit(path: str, is_folder: bool) -> None:
        if finds_foreign and not reach.foreign:
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if (status.st_uid, status.st_gid) != owner and os.access(path, os.W_OK):
                    reach.foreign = path
        if is_folder and path not in queued:
            queued.add(path)
            queue.append((path, _entries(path)))

    def add(path: str) -> None:
        with contextlib.suppress(OSError):  # a link that we may not read, nor the script
            path = os.path.realpath(path)
            if path not in reach.paths and not _is_system(path):
                reach.paths.add(path)
                visit(path, os.path.isdir(path))

    for path in paths:
        add(path)
    while queue and time.monotonic() < deadline:
        folder, entries = queue.popleft()
        some = list(itertools.islice(entries, _ENTRIES_AT_A_TIME))
        for entry in some:
            if entry.is_symlink():
                add(entry.path)
            elif entry.name not in _NOT_SEARCHED and entry.path not in _SYSTEM:
                visit(entry.path, entry.is_dir())
        if len(some) == _ENTRIES_AT_A_TIME:
            queue.append((folder, entries))
    reach.unsearched = queue[0][0] if queue else None
    return reach


def covering_folders(paths: Iterable[str]) -> list[str]:
    """The fewest existing folders that hold these paths. A file needs its folder, to be replaced by renaming."""
    folders = set()
    for path in paths:
        folder = path
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        # Most words that begin with a slash and lead nowhere are parts of an address.
        if not _is_system(path) and (folder != os.sep or os.path.exists(path)):
            folders.add(folder)
    while True:
        outermost: list[str] = []
        for folder in sorted(folders, key=lambda folder: folder.split(os.sep)):
            if not (outermost and is_within(folder, outermost[-1])):
                outermost.append(folder)
        if len(outermost) <= _MOST_FOLDERS:
            return outermost
        depth = max(folder.count(os.sep) for folder in outermost)
        folders = {
            os.path.dirname(folder) if folder.count(os.sep) == depth else folder for folder in outermost
        }


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    """A Python environment is left out: its links lead to the system's interpreter and libraries."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from () if is_environment(folder) else entries


def is_environment(folder: str | os.PathLike[str]) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in ("pyvenv.cfg", "conda-meta"))


def _is_system(path: str) -> bool:
    return any(is_within(path, folder) for folder in _SYSTEM) and not is_within(path, "/dev/shm")
