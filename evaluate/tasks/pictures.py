"""Pictures of what a run has learnt."""

from dataclasses import asdict

import numpy as np
import torch
from PIL import Image, ImageDraw

from ...models.vit import Vit
from ...pipelines import EvalView, Loader, make_loader
from ...pipelines.order import permute
from ...pipelines.plan import Ints
from ...pipelines.preview import caption_font, picture
from ...shards import Dataset, NinefoldError
from ...train import Method, Recipe
from ...train.methods.counting import Counter
from ..features import FeatureSettings

SHOWN, CELL = 8, 144  # images in a row, and their side
Row = list[tuple[Image.Image, str]]  # each image and its caption


def _sheet(rows: dict[str, Row]) -> Image.Image:
    sheet = Image.new("RGB", (SHOWN * (CELL + 4) + 4, len(rows) * (CELL + 44)), "white")
    draw, font = ImageDraw.Draw(sheet), caption_font(13)
    for number, (title, row) in enumerate(rows.items()):
        draw.text((4, top := number * (CELL + 44) + 2), title, "black", font)
        for column, (image, caption) in enumerate(row):
            sheet.paste(image, (left := 4 + column * (CELL + 4), top + 20))
            draw.text((left, top + 22 + CELL), caption, "#444444", font)
    return sheet


def _loader(data: Dataset, side: int, settings: FeatureSettings) -> Loader:
    return make_loader(
        data, EvalView(side), settings.batch_size, device=settings.device, **asdict(settings.loader)
    )


def _photos(data: Dataset, ids: Ints, settings: FeatureSettings) -> list[Image.Image]:
    with _loader(data, CELL, settings) as loader:
        return [
            picture(view) for batch in loader.load([(ids.copy(), 0)]) for view in batch.views["image"].cpu()
        ]


@torch.no_grad()
def counts(recipe: Recipe, method: Method, data: Dataset, settings: FeatureSettings) -> Image.Image:
    """The images in which a Counting run counts most, and those in which it counts least."""
    if not isinstance(counter := method.network, Counter):
        raise NinefoldError(f"This is a {recipe.method.name} run, and counts need a counting one.")
    lengths = np.full(len(data), np.nan)
    with _loader(data, recipe.views.size // 2, settings) as halves:
        for batch in halves.epoch(0):
            found = counter.head(counter.trunk(batch.views["image"], pool=counter.pool))
            lengths[batch.ids[batch.valid].cpu().numpy()] = found.norm(dim=1)[batch.valid].cpu().numpy()
    ranked = np.argsort(lengths)[: np.isfinite(lengths).sum()]

    def row(ids: Ints) -> Row:
        return list(
            zip(_photos(data, ids, settings), (f"{length:.2f}" for length in lengths[ids]), strict=True)
        )

    return _sheet({"Highest counts": row(ranked[::-1][:SHOWN]), "Lowest counts": row(ranked[:SHOWN])})


@torch.no_grad()
def attention(recipe: Recipe, method: Method, data: Dataset, settings: FeatureSettings) -> Image.Image:
    """Some images, and the same lit by how much the last block's class token attends to each patch."""
    if not isinstance(method.trunk, Vit):
        raise NinefoldError(f"This run's trunk is {recipe.model.trunk}, and attention needs a deit-* one.")
    good = np.flatnonzero(data.widths)
    ids = good[permute(np.arange(min(SHOWN, len(good))), len(good), 0)]
    with _loader(data, recipe.views.size, settings) as loader:
        (batch,) = loader.load([(ids, 0)])
    photos, lit = _photos(data, ids, settings), []
    for photo, weights in zip(photos, method.trunk.attention(batch.views["image"]).cpu(), strict=True):
        light = Image.fromarray((255 * weights / weights.max()).byte().numpy()).resize(photo.size)
        lit.append((Image.composite(photo, Image.new("RGB", photo.size), light), ""))
    return _sheet({"Images": [(photo, "") for photo in photos], "Attention": lit})
