"""The commits between a good and a bad revision, and which of them to measure next."""

from __future__ import annotations

from pathlib import Path
from typing import Collection, Iterable

from ipubench.errors import InputError
from ipubench.host.git import GitError, git

MOST_COMMITS = 20_000


class CommitRange:
    """The commits in `good..bad`, including merged branches. Sets of commits are kept as bit masks."""

    def __init__(self, repository: Path, good: str, bad: str) -> None:
        try:
            git("merge-base", "--is-ancestor", good, bad, folder=repository)
        except GitError:
            raise InputError(
                "--good must be an ancestor of --bad; `git merge-base` gives the latest commit that both have"
            ) from None
        limit = f"--max-count={MOST_COMMITS + 1}"
        listing = git(
            "rev-list", "--parents", "--topo-order", limit, f"{good}..{bad}", "--", folder=repository
        )
        lines = [line.split() for line in reversed(listing.splitlines())]
        if not lines:
            raise InputError("--good and --bad are the same commit")
        if len(lines) > MOST_COMMITS:
            raise InputError(
                f"there are over {MOST_COMMITS:,} commits between --good and --bad; choose closer ones"
            )
        self.parents = {commit: parents for commit, *parents in lines}
        self._ancestors: dict[str, int] = {}
        for at, (commit, parents) in enumerate(self.parents.items()):
            self._ancestors[commit] = 1 << at | self._union(parents)

    def between(self, good: Iterable[str], bad: str) -> list[str]:
        """The commits that `bad` has and none of `good` has, oldest first."""
        mask = self._ancestors[bad] & ~self._union(good)
        return [commit for at, commit in enumerate(self.parents) if mask >> at & 1]

    def middle(self, good: Collection[str], bad: str, skipped: Collection[str]) -> str | None:
        """The commit that halves the suspects best, whichever way it turns out."""
        suspects, cleared = self.between(good, bad), self._union(good)

        def smaller_half(commit: str) -> int:
            count = bin(self._ancestors[commit] & ~cleared).count("1")
            return min(count, len(suspects) - count)

        untested = (commit for commit in suspects if commit != bad and commit not in skipped)
        return max(untested, key=smaller_half, default=None)

    def _union(self, commits: Iterable[str]) -> int:
        mask = 0
        for commit in commits:
            mask |= self._ancestors.get(commit, 0)
        return mask
