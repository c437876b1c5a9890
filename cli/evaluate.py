"""`ninefold evaluate`, `embed` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

from ..shards.errors import NinefoldError
from .charts import photo_format, save_photo
from .console import err, out, print_json, progress_bar
from .options import Data, Json, Layer, ModelName, Overrides, joined

TASKS = ("knn", "pretext", "counts", "attention")


def evaluate(
    task: Annotated[str, typer.Argument(metavar="TASK", help=", ".join(TASKS))],
    model: ModelName,
    val: Data,
    train: Annotated[
        list[str] | None, typer.Option(metavar="DATA", help="For knn: the labelled gallery.")
    ] = None,
    layer: Layer = None,
    overrides: Overrides = None,
    as_json: Json = False,
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="For counts and attention.")] = Path(
        "picture.png"
    ),
) -> None:
    """Score a trunk on labelled images (knn), a run on its own task (pretext), or draw what it learnt."""
    if task not in TASKS:
        raise NinefoldError(f"There is no task {task!r}. Choose from: {', '.join(TASKS)}.")
    if task != "knn":
        _own_task(task, Path(model), val, overrides or [], as_json, file)
    elif train:
        _knn(model, train, val, layer, overrides or [], as_json)
    else:
        raise NinefoldError("knn needs labelled images to compare with. Give them as --train DATA.")


def _own_task(task: str, run: Path, val: list[str], overrides: list[str], as_json: bool, file: Path) -> None:
    from ..evaluate import FeatureSettings
    from ..evaluate.tasks import pictures
    from ..evaluate.tasks.pretext import load_method, pretext
    from ..pipelines import pick_device
    from ..shards import open_dataset
    from ..train.config import settings_from

    settings = settings_from(FeatureSettings, {}, overrides)
    device = pick_device(settings.device)
    trained = load_method(run, device)
    with progress_bar() as bar:
        dataset = open_dataset(val, progress=bar)
        if task != "pretext":
            kind, draw = photo_format(file), pictures.counts if task == "counts" else pictures.attention
            return save_photo(draw(trained.recipe, trained.method, dataset, settings), file, kind)
        score = pretext(trained, dataset, settings, device, bar)
    if as_json:
        print_json({"task": task, "method": trained.recipe.method.name} | score)
    else:
        out.print(
            f"{score['accuracy']:.1f}% right on {score['val_samples']:,} images; chance is {score['chance']:.1f}%."
        )


def _knn(
    model: str, train: list[str], val: list[str], layer: str | None, overrides: list[str], as_json: bool
) -> None:
    from ..evaluate import KnnSettings, knn
    from ..shards import open_dataset
    from ..train import load_model
    from ..train.config import settings_from

    loaded = load_model(model)
    settings = settings_from(KnnSettings, {"size": loaded.size}, overrides or ())
    with progress_bar() as bar:
        gallery = open_dataset(train, progress=bar)
        queries = gallery if val == train else open_dataset(val, progress=bar)
        with joined(settings.device) as ranks:
            score = knn(loaded.trunk, gallery, queries, settings, ranks, layer=layer, progress=bar)
    if ranks.first and as_json:
        print_json(
            {
                "task": "knn",
                "trunk": loaded.name,
                "layer": layer or loaded.trunk.layers[-1],
                "size": settings.size,
            }
            | score
        )
    elif ranks.first:
        out.print(f"k-NN top-1 {score['top1']:.1f}%, top-5 {score['top5']:.1f}%")
        out.print(
            f"{score['val_samples']:,} images scored against {score['train_samples']:,}; "
            f"{score['unlabelled']:,} unlabelled and {score['bad']:,} bad left out."
        )


def embed(
    model: ModelName,
    data: Data,
    file: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="An .npz of keys, features, labels and valid.")
    ],
    layer: Layer = None,
    overrides: Overrides = None,
) -> None:
    """Write one row of features for each image."""
    if file.suffix.lower() != ".npz":
        raise NinefoldError(f"--out is {file}, but must end in .npz, which is the format that embed writes.")
    from ..evaluate import FeatureSettings, extract, save_features
    from ..shards import open_dataset
    from ..train import load_model
    from ..train.config import settings_from

    loaded = load_model(model)
    settings = settings_from(FeatureSettings, {"size": loaded.size}, overrides or ())
    with progress_bar() as bar:
        dataset = open_dataset(data, progress=bar)
        with joined(settings.device) as ranks:
            features = extract(loaded.trunk, dataset, settings, ranks, layer=layer, progress=bar)
            save_features(features, dataset, ranks, file)
    if ranks.first:
        err.print(f"Wrote {len(dataset):,} rows of {features.values.shape[1]:,} features to {file}")


def export(
    model: ModelName,
    file: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="The weights. Their card goes to FILE.json.")
    ],
    format: Annotated[str, typer.Option(help="torchvision")] = "torchvision",
) -> None:
    """Write a trunk that loads without ninefold."""
    from ..evaluate.export import export, loading_code
    from ..train import load_model

    loaded = load_model(model)
    card = export(loaded, file, format)
    err.print(f"Wrote {file} and {card}. To use it:\n")
    out.print(loading_code(loaded, str(file)))
