"""Which files a script may not change, and where its writes go instead."""

from __future__ import annotations

import os
import stat
from typing import NamedTuple, Sequence

VARIABLE = "IPUBENCH_FILES"
"""Names a file that holds the `FileRules` as JSON."""

# Among the writes, a named pipe with one of these modes stands for a path, and for all that is under it.
DELETED_MARK = stat.S_IFIFO | 0o400
CREATED_MARK = stat.S_IFIFO | 0o600
"""The script made this path, at its real place."""


class FileRules(NamedTuple):
    """All paths are absolute, and hold no symbolic link."""

    folders: Sequence[str]
    """The protected folders."""
    shared: Sequence[str]
    """The paths in them that the script may change all the same."""
    keeps_new_files: bool
    uses_overlay: bool
    revision: tuple[str, str] | None = None
    """A checkout, and the repository over which the overlay mount shows it."""
    scratch: str = ""
    """The temporary folder of this copy of the script."""

    @property
    def writes(self) -> str:
        """What the script writes to the path P is kept at `writes + P`."""
        return os.path.join(self.scratch, "writes")

    @property
    def overlay_sign(self) -> str:
        """A mount point for those processes that see the overlay mounts."""
        return os.path.join(self.scratch, "overlay")


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)
