"""Give every copy of a script what was piped to ipubench."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import stat
import sys
import tempfile

from ipubench.errors import InputError
from ipubench.host.memory import size

_MOST_BYTES = 2**28
_WRITER_SECONDS = 0.2
"""For a command such as `echo` to write and end."""
_kept = contextlib.ExitStack()


@functools.lru_cache(maxsize=None)
def standard_input(is_one_copy: bool) -> str | None:
    """A path from which each copy can read it. None for a terminal, and where there is nothing to read."""
    with contextlib.suppress(OSError):
        mode, own = os.fstat(0).st_mode, f"/proc/{os.getpid()}/fd"
        if sys.platform != "linux" or not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
            return None
        poll = select.poll()
        poll.register(0, select.POLLHUP)
        if stat.S_ISREG(mode) or (is_one_copy and not poll.poll(1000 * _WRITER_SECONDS)):
            return f"{own}/0"
        if select.select([0], [], [], _WRITER_SECONDS)[0]:
            copy = _kept.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with open(0, "rb", closefd=False) as pipe:
                copy.write(pipe.read(_MOST_BYTES))
                if pipe.read(1):
                    raise InputError(
                        f"over {size(_MOST_BYTES)} were piped in, and each copy of the script needs all of it; "
                        "save the input to a file, and give that with < FILE"
                    )
            copy.flush()
            return f"{own}/{copy.fileno()}"
    return None
