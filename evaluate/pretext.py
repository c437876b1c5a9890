"""How a run does its own task on images that it has not seen."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from ..pipelines import EvalView, Loader, make_loader
from ..pipelines.preview import picture
from ..shards import Dataset, NinefoldError, Progress
from ..train import Recipe, checkpoints
from ..train.config import recipe_from
from ..train.methods import Context, Method
from ..train.methods.counting import Counter
from ..train.weights import new_trunk
from .features import FeatureSettings

SHOWN, CELL = 8, 144  # images in each row of the picture, and their side


def load_method(run: Path, device: torch.device) -> tuple[Recipe, Method]:
    """A run's whole network, heads included, in evaluation mode."""
    if not (found := checkpoints.newest(run, with_memory=False)):
        raise NinefoldError(f"{run} is not a run folder with a checkpoint. This task needs the heads too.")
    state, recipe = found[0], recipe_from(found[0]["recipe"])
    # The bank is of no use on other images, so it is made as small as can be.
    method = recipe.method.build(
        Context(new_trunk(recipe.model.trunk), recipe.views, 2, state["classes"], recipe.seed)
    )
    method.network.load_state_dict(state["network"])
    method.network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    return recipe, method


@torch.no_grad()
def pretext(
    recipe: Recipe,
    method: Method,
    val: Dataset,
    settings: FeatureSettings,
    device: torch.device,
    progress: Progress | None = None,
) -> dict[str, float]:
    """`accuracy` and `chance`, in per cent, over one shuffled epoch of full batches."""
    right = total = 0.0
    size = min(settings.batch_size, len(val))
    with make_loader(val, recipe.views, size, device=device, **asdict(settings.loader)) as loader:
        pairs = loader.load(
            (loader.order.ids(0, number), draw) for number in range(len(loader)) for draw in (0, 1)
        )
        with closing(pairs):
            for done, (batch, twin) in enumerate(zip(pairs, pairs, strict=True), 1):
                correct, counted = method.held_out(batch, twin)
                right, total = right + float((correct * counted).sum()), total + int(counted.sum())
                if progress:
                    progress("Scoring", done, len(loader))
    if not total:
        raise NinefoldError("No image could be scored. A supervised run needs labelled validation data.")
    return {"accuracy": 100 * right / total, "chance": 100 * method.chance(size), "val_samples": int(total)}


@torch.no_grad()
def count_picture(
    recipe: Recipe, method: Method, data: Dataset, settings: FeatureSettings, device: torch.device
) -> Image.Image:
    """The images in which a Counting run counts most, and those in which it counts least."""
    if not isinstance(counter := method.network, Counter):
        raise NinefoldError(f"This is a {recipe.method.name} run, and counts need a counting one.")

    def loader(side: int) -> Loader:
        return make_loader(
            data, EvalView(side), settings.batch_size, device=device, **asdict(settings.loader)
        )

    lengths = np.full(len(data), np.nan)
    with loader(recipe.views.size // 2) as halves:
        for batch in halves.epoch(0):
            counts = counter.head(counter.trunk(batch.views["image"], pool=counter.pool))
            lengths[batch.ids[batch.valid].cpu().numpy()] = counts.norm(dim=1)[batch.valid].cpu().numpy()
    ranked = np.argsort(lengths)[: np.isfinite(lengths).sum()]

    sheet, font = (
        Image.new("RGB", (SHOWN * (CELL + 4) + 4, 2 * (CELL + 44)), "white"),
        ImageFont.load_default(14),
    )
    draw, rows = (
        ImageDraw.Draw(sheet),
        {"Highest counts": ranked[::-1][:SHOWN].copy(), "Lowest counts": ranked[:SHOWN]},
    )
    with loader(CELL) as shown:
        for row, (title, batch) in enumerate(
            zip(rows, shown.load((ids, 0) for ids in rows.values()), strict=True)
        ):
            draw.text((4, top := row * (CELL + 44) + 2), title, "black", font)
            for column, (sample, view) in enumerate(
                zip(batch.ids.tolist(), batch.views["image"].cpu(), strict=True)
            ):
                sheet.paste(picture(view), (left := 4 + column * (CELL + 4), top + 20))
                draw.text((left, top + 22 + CELL), f"{lengths[sample]:.2f}", "#444444", font)
    return sheet
