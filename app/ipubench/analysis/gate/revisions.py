"""Turn the gate's `--base` and `--candidate` into commits."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ipubench.errors import InputError
from ipubench.host.git import GitError, git


@dataclass(frozen=True)
class Revisions:
    """Each side is a commit's hash, or None for the working tree."""

    base: str | None
    candidate: str | None
    notes: tuple[str, ...] = ()


def repository() -> Path:
    try:
        return Path(git("rev-parse", "--show-toplevel").rstrip("\n")).resolve()
    except GitError as error:
        raise InputError(
            f"revisions can be compared only in a git repository ({error}); "
            "to compare two commands in any folder, use `ipubench gate --base-command`"
        ) from None


def resolve(root: Path, base: str | None, candidate: str | None) -> Revisions:
    """As in `git diff`, a base of `A...` is where the candidate branched off A, and `A...B` also names B."""
    left, dots, right = (base or "").partition("...")
    if right and candidate:
        raise InputError(
            f"--base {base} already names the candidate; write --base {left}... or drop --candidate"
        )
    candidate = right or candidate
    new = commit(root, candidate) if candidate else None
    if not base:
        return Revisions(new, new)
    old = commit(root, left or "HEAD")
    try:
        fork_point = git("merge-base", old, new or "HEAD", folder=root).strip()
    except GitError:
        if dots:
            raise InputError(
                f"{left or 'HEAD'} and {candidate or 'HEAD'} have no merge base; in a shallow clone, fetch more "
                "history, as with `git fetch --unshallow`"
            ) from None
        fork_point = old
    if dots or fork_point == old:
        return Revisions(fork_point, new)
    note = (
        f"{base} is not an ancestor of the candidate, so the commits that only {base} has count too. "
        f"To judge the candidate's own commits, use --base {base}..."
    )
    return Revisions(old, new, (note,))


def label(root: Path, commit: str | None) -> str:
    if commit is None:
        return "the working tree"
    return git("log", "-1", "--no-show-signature", "--format=%h %s", commit, "--", folder=root).strip()


def commit(root: Path, revision: str) -> str:
    try:
        return git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}", folder=root).strip()
    except GitError:
        raise InputError(
            f"{revision} is not a revision of {root}; in a shallow clone, fetch it first"
        ) from None
