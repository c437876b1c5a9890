"""Where the command line writes: results to standard output, progress and messages to standard error."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

# Markup is off, so that a file or class name such as "[red]" is printed as it is.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def print_json(result: object) -> None:
    sys.stdout.write(json.dumps(result, indent=2) + "\n")


@contextmanager
def progress_bar() -> Iterator[Callable[..., None]]:
    """Gives a `(what, done, total, note="")` callable that draws one bar for each `what` on a terminal."""
    from rich import progress

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=err,
        transient=True,
        disable=not err.is_terminal,
        redirect_stdout=False,
    )
    tasks: dict[str, progress.TaskID] = {}

    def update(what: str, done: int, total: int, note: str = "") -> None:
        if what not in tasks:
            tasks[what] = bars.add_task(what, note=note)
        bars.update(tasks[what], completed=done, total=total or None, note=note)
        if done == total:
            bars.remove_task(tasks.pop(what))

    with bars:
        yield update
