"""`ninefold demo`: the everyday commands, one after another, on a small set."""

from pathlib import Path
from typing import Annotated

import typer

from .console import err, out, progress_bar
from .evaluate import export
from .inspect import preview
from .train import pretrain

STEPS, BATCH = 600, 64


def demo(
    data: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Your photos. Default: a built-in set.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Default: runs/demo, or runs/demo-FOLDER.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How long to train.")] = STEPS,
) -> None:
    """Pack, preview, pretrain, evaluate and export, in about a minute on a CPU."""
    from ..pipelines.photos import cut_photos
    from ..shards import open_dataset

    folder = folder or Path("runs", f"demo-{data.resolve().name}" if data else "demo")
    photos, held_out = (data, data) if data else (folder / "photos" / "train", folder / "photos" / "val")
    if not data:
        err.print("Cutting a small set from ten public-domain photographs.", style="bold")
        cut_photos(photos, each=64, part=(0, 0.6))
        cut_photos(held_out, each=20, part=(0.6, 1), seed=1)

    err.print("Packing the photos into shards.", style="bold")
    with progress_bar() as bar:
        dataset = open_dataset(photos, progress=bar)
    labelled = len(set(dataset.labels.tolist()) - {-1}) > 1
    if not labelled:
        err.print("The photos are not in one folder for each class, so there will be no k-NN score.")
    batch = max(min(BATCH, len(dataset)), 2)
    epochs = -(-steps // max(len(dataset) // batch, 1))
    every = max(epochs // 5, 1)
    settings = [
        f"batch_size={batch}",
        f"epochs={epochs}",
        f"max_steps={steps}",
        f"knn_every={every}",
        "log_every=10",
    ]
    settings += ["snapshot_every=0", "compile=false"]  # on a GPU, compiling would take longer than the demo
    preview("pirl-small", [str(photos)], folder / "preview.png", overrides=settings)

    err.print("Pretraining pirl-small.", style="bold")
    run = folder / "run"
    pretrain("pirl-small", [str(photos)], run, [str(held_out)] if labelled else None, settings)
    export(str(run), folder / "trunk.pt")
    out.print(
        f"\nViews:  {folder / 'preview.png'}\nTrunk:  {folder / 'trunk.pt'}\nReport: {run / 'report.html'}"
    )
