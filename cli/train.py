"""`ninefold pretrain`."""

import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .console import err, progress_bar
from .options import Data, Overrides, RecipeName, joined

if TYPE_CHECKING:
    from ..train import Recipe, Result

EXIT_REQUEUE = 75  # EX_TEMPFAIL: stopped by a signal, with a checkpoint; run the same command again
QUIET_SECONDS = 15  # between lines, when standard error is a log file


class LiveLine:
    """A progress bar with the latest figures on a terminal, and a line now and then in a log."""

    def __init__(self, bar: Any) -> None:
        self._bar, self._figures, self._printed = bar, "", 0.0

    def progress(self, what: str, done: int, total: int) -> None:
        self._bar(what, done, total, self._figures if what == "Training" else "")

    def log(self, metrics: dict[str, Any]) -> None:
        self._figures = (
            f"epoch {metrics['epoch']:.1f}  loss {metrics['loss']:.3f}  "
            f"{metrics['images_per_second']:,.0f} images/s  data wait {metrics['data_wait']:.0%}"
        )
        if "knn_top1_untrained" in metrics:
            err.print(f"k-NN top-1 before training: {metrics['knn_top1_untrained']:.1f}%")
        score = f"  k-NN top-1 {metrics['knn_top1']:.1f}%" if "knn_top1" in metrics else ""
        if score or (not err.is_terminal and time.monotonic() - self._printed > QUIET_SECONDS):
            err.print(f"step {metrics['step']:,}  {self._figures}{score}")
            self._printed = time.monotonic()


def train(recipe: "Recipe", data: list[str], out: Path, val: list[str] | None) -> "tuple[Result, bool]":
    """Returns the result, and whether this is the first rank."""
    from .. import evaluate, shards
    from ..train import pretrain

    with progress_bar() as bar:
        # Before the ranks meet, so that none of them waits in a collective while another indexes.
        dataset = shards.open_dataset(data, progress=bar)
        held_out = shards.open_dataset(val, progress=bar) if val else None
        with joined(recipe.device, recipe.rank_timeout) as ranks:
            line = LiveLine(bar)
            progress = line.progress if ranks.first else None
            monitor = evaluate.knn_monitor(recipe, dataset, held_out, ranks, progress) if held_out else None
            return pretrain(
                recipe, dataset, out, ranks, monitor=monitor, loggers=[line.log], progress=progress
            ), ranks.first


def finish(result: "Result", first: bool, out: Path) -> None:
    if result.signal:
        if first:
            name = signal.Signals(result.signal).name
            err.print(
                f"Stopped by {name} at step {result.step:,}, with a checkpoint. The same command resumes."
            )
        raise typer.Exit(130 if result.signal == signal.SIGINT else EXIT_REQUEUE)
    if first:
        err.print(f"Done at step {result.step:,}. The report is {out / 'report.html'}")


def pretrain(
    recipe: RecipeName,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run folder. The same command resumes it.")],
    val: Annotated[
        list[str] | None, typer.Option(metavar="DATA", help="Labelled images for the k-NN monitor.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Train a trunk without labels."""
    from ..train import load_recipe

    finish(*train(load_recipe(recipe, overrides or ()), data, out, val), out)
