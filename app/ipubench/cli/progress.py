"""Progress: a bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Callable, Iterable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

Advance = Callable[[float, str], None]
"""Takes the share done, and a line about the latest piece of work."""


def say(lines: Iterable[str]) -> None:
    try:
        print("\n".join(lines), flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has gone. The result files and the exit code are still wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def is_terminal() -> bool:
    """mpirun and poprun give each instance a terminal of their own, but pass its output on line by line."""
    return sys.stdout.isatty() and "OMPI_COMM_WORLD_SIZE" not in os.environ


@contextlib.contextmanager
def progress(keep_lines: bool = False) -> Iterator[Advance]:
    """With `keep_lines`, a terminal shows every line too, above the bar."""
    if not is_terminal():
        yield lambda _done, line: say([line])
        return
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    parts = (
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # Drawing takes the GIL from the training step, so it happens seldom.
    with Progress(*parts, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("starting", total=1)

        def advance(done: float, line: str) -> None:
            bar.update(task, completed=done, description="" if keep_lines else line)
            if keep_lines:
                console.print(line)

        yield advance
