"""Check where each side's modules really came from, and refuse if a change cannot reach its side."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable, Sequence

from ipubench.analysis.gate.environment import are_alike
from ipubench.analysis.gate.sides import GateSide
from ipubench.errors import InputError

_NATIVE_SOURCES = {".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".pxd", ".rs", ".f90"}
_BUILD_FILES = {"setup.py", "CMakeLists.txt", "Makefile", "meson.build", "Cargo.toml", "Cargo.lock"}
_MOST_NAMED = 5
_BUILD_EACH_REVISION = (
    "build each revision in an environment of its own, and name them with --base-python and "
    "--candidate-python"
)
_INSTALL_FROM_HERE = "install the package from this repository, as with `pip install -e .`"


class OriginCheck:
    def __init__(self, sides: Sequence[GateSide], changed: set[Path]) -> None:
        """`changed` are the files that differ between the sides, relative to the repository."""
        self._sides, self._changed = sides, sorted(changed)
        self._by_stem: dict[str, list[Path]] = {}
        for name in self._changed:
            self._by_stem.setdefault(_stem(name), []).append(name)
        self._seen: list[set[bytes]] = [set() for _ in sides]
        self._swapped: set[Path] = set()
        self._shared: set[Path] = set()

    def check(self) -> None:
        """Judge the modules that were imported since the last call. No trial may be running meanwhile."""
        outside = []
        for side, seen in zip(self._sides, self._seen):
            lines = set(side.import_log.read_bytes().splitlines()) - seen
            side.import_log.write_bytes(b"")
            seen |= lines
            for path in (_real_path(side, Path(os.fsdecode(line))) for line in sorted(lines)):
                if name := _own_file(side, path):
                    self._swapped.add(name)
                elif side.checkout.root not in path.parents:
                    outside.append((side, path))
        for side, path in outside:
            if self._is_built_for_its_side(side, path):
                continue
            if self._belongs_to_project(side, path):
                self._shared.add(path)
                _refuse_if_touched(side, path, self._possible_sources(path), _BUILD_EACH_REVISION)
            else:
                _refuse_if_touched(side, path, self._copies_of(path), _INSTALL_FROM_HERE)

    def notes(self) -> list[str]:
        notes = []
        if self._shared:
            notes.append(
                "These modules belong to no revision, so the gate could not swap them: "
                f"{_first_names(sorted(self._shared))}."
            )
        if native := [name for name in self._changed if name.suffix in _NATIVE_SOURCES]:
            notes.append(
                f"The gate compiles nothing, so the change to {_first_names(native)} counts only if the job "
                "compiles it, or each side's environment has its own build."
            )
        if self._changed and not self._swapped:
            notes.append(
                "The job imported no module of this repository, so no change to its code was measured."
            )
        return notes

    def _is_built_for_its_side(self, side: GateSide, path: Path) -> bool:
        """Whether it is a compiled module of an environment that only this side uses."""
        own_environment = len({other.job.python for other in self._sides}) > 1
        return own_environment and path.suffix == ".so" and _is_installed(path)

    def _belongs_to_project(self, side: GateSide, path: Path) -> bool:
        """Whether it is an ignored file of the repository, or part of a package installed from there."""
        if side.checkout.original in path.parents and not _is_installed(path):
            return True
        return any(copy in (path, *path.parents) for copy in side.installed_copies)

    def _possible_sources(self, path: Path) -> Iterable[Path]:
        """The changed files that this built or generated module may have been made from."""
        if path.suffix == ".so":
            return (
                name for name in self._changed if name.suffix in _NATIVE_SOURCES or name.name in _BUILD_FILES
            )
        stems = {_stem(path), _stem(path).partition("_pb2")[0]}
        return (name for stem in stems for name in self._by_stem.get(stem, ()) if name not in self._swapped)

    def _copies_of(self, path: Path) -> Iterable[Path]:
        """The changed files of which this module is a copy, as when another clone of the project is installed."""
        return (
            name
            for name in self._by_stem.get(_stem(path), ())
            if name not in self._swapped
            and any(are_alike(path, other.checkout.root / name) for other in self._sides)
        )


def _refuse_if_touched(side: GateSide, path: Path, sources: Iterable[Path], fix: str) -> None:
    if touched := list(sources):
        raise InputError(
            f"the revisions differ in {_first_names(touched)}, but the {side.job.name} imports {path}, which the "
            f"gate cannot swap, so both sides would run the same code; {fix}"
        )


def _real_path(side: GateSide, path: Path) -> Path:
    """The real file behind a path that a side's processes imported, also through an overlay mount."""
    checkout = side.checkout
    for seen in (path, Path(os.path.realpath(path))):
        if (
            checkout.seen_at in seen.parents
            and (name := seen.relative_to(checkout.seen_at)) in checkout.files
        ):
            return Path(os.path.realpath(checkout.root / name))
    return seen


def _own_file(side: GateSide, path: Path) -> Path | None:
    """The name of a module that is this revision's own. A large file of the working tree is only linked."""
    for root in (side.checkout.root, side.checkout.original):
        if root in path.parents:
            name = path.relative_to(root)
            if name in side.checkout.files and (side.checkout.root / name).resolve() == path:
                return name
    return None


def _is_installed(path: Path) -> bool:
    return any(part.endswith("-packages") for part in path.parts)


def _stem(path: Path) -> str:
    return path.name.partition(".")[0]


def _first_names(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(map(str, paths[:_MOST_NAMED])) + more
