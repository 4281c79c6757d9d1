"""Save a search's trials as they end, so that it can resume, and notice when they are out of date."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any, Mapping

from ipubench.analysis.records import TrialRow, TuneState
from ipubench.errors import InputError
from ipubench.host.git import GitError, git
from ipubench.results.files import write_whole
from ipubench.results.records import read_record

RESUME_NOTE = "Time ran out before the search ended; run the same command again to resume it."
_STALE_RATIO = 1.5
"""A change in the starting config's rate that is beyond the usual drift of a shared machine."""


class SavedSearch:
    def __init__(self, path: Path, description: str) -> None:
        """`description` holds all that must be the same for saved trials to count."""
        self.rows: list[TrialRow] = []
        self.notes: list[str] = []
        self._path = path
        self._digest = hashlib.sha256(os.fsencode(description + _code_version())).hexdigest()
        if not path.exists():
            return
        try:
            state = read_record(path, TuneState)
        except InputError as error:
            raise InputError(
                f"{error}. It is the state of an earlier search; delete it to start over"
            ) from None
        if state.search == self._digest:
            self.rows = list(state.trials)
        else:
            self._discard("the code, the job, the machine or the searched values have changed")

    def find(self, settings: Mapping[str, Any]) -> TrialRow | None:
        return next((row for row in self.rows if row.settings == settings), None)

    def add(self, row: TrialRow) -> None:
        self.rows.append(row)
        write_whole(self._path, TuneState(search=self._digest, trials=self.rows).to_json())

    def still_holds(self, now: TrialRow) -> bool:
        """Compare a new measurement with the saved one of the same settings; discard all if they disagree."""
        saved = self.find(now.settings)
        old, new = saved.samples_per_sec if saved else None, now.samples_per_sec
        if old == new or (old and new and max(old / new, new / old) < _STALE_RATIO):
            return True
        self._discard(f"the starting config gave {_rate(old)} then, and gives {_rate(new)} now")
        return False

    def _discard(self, reason: str) -> None:
        self.rows = []
        self.notes.append(f"The trials saved in {self._path} were discarded, because {reason}.")


def _rate(rate: float | None) -> str:
    return f"{rate:,.1f} samples/s" if rate else "no result"


def _code_version() -> str:
    """The state of the repository's tracked Python files; empty outside a repository."""
    files = "--", ":/*.py"
    try:
        return git("ls-files", "--stage", *files) + git("diff-files", "--patch", *files)
    except GitError:
        return ""
