"""How a run does its own task on images that it has not seen."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from ..pipelines import make_loader
from ..shards import Dataset, NinefoldError, Progress
from ..train import Recipe, checkpoints
from ..train.config import recipe_from
from ..train.methods import Context, Method
from ..train.weights import new_trunk
from .features import FeatureSettings


def load_method(run: Path, device: torch.device) -> tuple[Recipe, Method]:
    """A run's whole network, heads included, in evaluation mode."""
    if not (found := checkpoints.newest(run, with_memory=False)):
        raise NinefoldError(f"{run} is not a run folder with a checkpoint. This task needs the heads too.")
    state, recipe = found[0], recipe_from(found[0]["recipe"])
    # The bank and the labels are of no use on other images, so they are made as small as can be.
    method = recipe.method.build(
        Context(
            new_trunk(recipe.model.trunk),
            recipe.views,
            2,
            np.zeros(0, np.int32),
            state["classes"],
            recipe.seed,
        )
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
    """`accuracy` and `chance`, in per cent, over one epoch."""
    right = total = 0.0
    size = min(settings.batch_size, len(val))
    with make_loader(val, recipe.views.held_out(), size, device=device, **asdict(settings.loader)) as loader:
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
