"""A side's Python environment: its packages, and which of them are copies of the repository's own code."""

from __future__ import annotations

import json
import re
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Iterator, Mapping, Sequence
from urllib.parse import urlparse
from urllib.request import url2pathname

from ipubench.errors import InputError
from ipubench.host.checkout import Checkout

_QUERY = "import json, platform, sys; print(); print(json.dumps([platform.python_version(), sys.path[1:]]))"
_QUERY_SECONDS = 60
_LISTED_FIRST = ("python", "torch", "numpy")


@dataclass(frozen=True)
class InstalledCopy:
    """A package, or a lone module, that pip installed from a folder, an archive or a git address."""

    path: Path
    sources: Sequence[Path]
    """Its Python files, relative to `path`."""
    from_repository: bool
    """Whether pip recorded that it came from inside the gate's repository."""


@dataclass(frozen=True)
class PythonEnvironment:
    versions: Mapping[str, str]
    copies: Sequence[InstalledCopy]


def inspect_environment(python: str, repository: Path) -> PythonEnvironment:
    try:
        process = subprocess.run(
            [python, "-c", _QUERY], stdin=subprocess.DEVNULL, capture_output=True, timeout=_QUERY_SECONDS
        )
        version, path = json.loads(process.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, IndexError, TypeError, ValueError):
        raise InputError(f"{python} does not run as Python; name an environment's bin/python") from None
    versions = {"python": version}
    copies: list[InstalledCopy] = []
    for package in metadata.distributions(path=path):
        name = re.sub(r"[-_.]+", "-", package.metadata["Name"] or "").lower()
        if name and name not in versions:  # the first on the path is the one that is imported
            versions[name] = package.version
            copies += _copies(package, repository)
    return PythonEnvironment(versions, copies)


def package_differences(base: PythonEnvironment, candidate: PythonEnvironment) -> list[str]:
    """Python, torch and NumPy come first, then the packages that both have. Both sides run the gate's ipubench."""
    old, new = base.versions, candidate.versions
    names = [name for name in sorted({*old, *new} - {"ipubench"}) if old.get(name) != new.get(name)]
    names.sort(key=lambda name: ((*_LISTED_FIRST, name).index(name), not (name in old and name in new)))
    return [f"{name}: {old.get(name, 'absent')} -> {new.get(name, 'absent')}" for name in names]


def source_of(copy: InstalledCopy, checkout: Checkout) -> Path | None:
    """The package or module in the checkout that `copy` was built from, although perhaps at another commit.

    Build tools can rename and move a package in many ways, so it is recognised by its files' contents.
    """
    is_package = copy.path.is_dir()
    candidates = [
        name.parent if is_package else name
        for name in checkout.files
        if name.name == ("__init__.py" if is_package else copy.path.name)
        # setuptools leaves a stale copy of the package in build/lib.
        and not re.search(r"(^|/)build/(lib|bdist)", name.as_posix())
    ]

    def score(candidate: Path) -> tuple[int, bool, int, int]:
        shared = [name for name in copy.sources if candidate / name in checkout.files]
        alike = sum(are_alike(copy.path / name, checkout.root / candidate / name) for name in shared)
        return alike, candidate.name == copy.path.name, len(shared), -len(candidate.parts)

    best = max(sorted(candidates), key=score, default=None)
    if best is None:
        return None
    alike, same_name, shared, _ = score(best)
    if copy.from_repository:
        matches = alike or same_name or shared == len(copy.sources) > 1
    else:
        # A repository may vendor a package that it also has installed.
        is_top_level = best.parent / "__init__.py" not in checkout.files
        matches = same_name and is_top_level and 2 * alike >= len(copy.sources)
    return checkout.root / best if matches else None


def are_alike(first: Path, second: Path) -> bool:
    """Whether two files look like versions of one file: they share at least half of their distinct lines."""
    try:
        ours, theirs = (
            {*map(bytes.strip, file.read_bytes().splitlines())} - {b""} for file in (first, second)
        )
    except OSError:
        return False
    return 2 * len(ours & theirs) >= max(len(ours), len(theirs), 1)


def _copies(package: metadata.Distribution, repository: Path) -> Iterator[InstalledCopy]:
    # Only what did not come from an index has this file (PEP 610).
    origin = json.loads(package.read_text("direct_url.json") or "null")
    if not origin or origin.get("dir_info", {}).get("editable"):
        return
    address = urlparse(origin["url"])
    source = Path(url2pathname(address.path)).resolve()
    from_repository = address.scheme == "file" and repository in (source, *source.parents)
    files = {Path(file) for file in package.files or () if file.suffix == ".py" and ".." not in file.parts}
    groups: dict[Path, list[Path]] = {}
    for file in files:
        outermost = [folder for folder in file.parents if folder / "__init__.py" in files][-1:] or [file]
        groups.setdefault(outermost[0], []).append(file.relative_to(outermost[0]))
    for path, sources in groups.items():
        yield InstalledCopy(Path(str(package.locate_file(path))).resolve(), sources, from_repository)
    # A compiled module outside any package has no sources, but the gate must still know whose it is.
    for binary in package.files or ():
        if from_repository and binary.suffix == ".so" and not groups.keys() & set(Path(binary).parents):
            yield InstalledCopy(Path(str(package.locate_file(binary))).resolve(), (), from_repository)
