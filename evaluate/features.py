"""A trunk's features of every sample."""

import copy
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..models import Trunk
from ..pipelines import EvalView, LoaderSettings, make_loader
from ..pipelines.settings import require
from ..shards import Dataset, NinefoldError, Progress
from ..shards.files import atomic_write
from ..train import Ranks
from ..train.recipe import Precision
from ..train.step import dtype_for


@dataclass(frozen=True, kw_only=True)
class FeatureSettings:
    size: int = 0  # the image side; 0 is the one that the model was trained at
    batch_size: int = 64  # on each rank
    device: str = "auto"
    precision: Precision = "fp32"
    loader: LoaderSettings = field(default_factory=LoaderSettings)

    def __post_init__(self) -> None:
        require(self, "", {"size": (0, math.inf), "batch_size": (1, math.inf)})


@dataclass(frozen=True)
class Features:
    ids: NDArray[np.int64]  # (N,): this rank's samples, without the bad ones
    values: Tensor  # (N, C) float32, on the host


@torch.no_grad()
def extract(
    trunk: Trunk,
    dataset: Dataset,
    settings: FeatureSettings,
    ranks: Ranks,
    *,
    layer: str | None = None,
    ids: NDArray[np.int64] | None = None,
    progress: Progress | None = None,
) -> Features:
    """Average-pooled features of the evaluation view. The ranks share `ids`, which default to every sample."""
    if layer and layer not in trunk.layers:
        raise NinefoldError(f"The trunk has no layer {layer!r}. Choose one of {', '.join(trunk.layers)}.")
    device, dtype = ranks.device, dtype_for(settings.precision, ranks.device)
    trunk = copy.deepcopy(trunk).to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    view = EvalView(settings.size or trunk.size)
    mine = np.array_split(np.arange(len(dataset)) if ids is None else ids, ranks.size)[ranks.rank]
    width = trunk(torch.zeros(1, 3, view.size, view.size, device=device), layer).shape[1]
    values, kept, filled = torch.empty(len(mine), width), np.empty(len(mine), np.int64), 0

    with make_loader(
        dataset, view, settings.batch_size, device=device, dtype=dtype, **asdict(settings.loader)
    ) as loader:
        starts = range(0, len(mine), settings.batch_size)
        batches = loader.load((mine[start : start + settings.batch_size], 0) for start in starts)
        for start, batch in zip(starts, batches, strict=True):
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                features = trunk(batch.views["image"], layer)[batch.valid]
            rows = slice(filled, filled := filled + len(features))
            values[rows], kept[rows] = features, batch.ids[batch.valid].cpu().numpy()
            if progress:
                progress("Computing features", start + len(batch), len(mine))
    return Features(kept[:filled], values[:filled])


def save_features(features: Features, dataset: Dataset, ranks: Ranks, out: Path) -> None:
    """Writes `keys`, `features`, `labels` and `valid`, a row for each sample. A bad sample's features are NaN."""
    parts = ranks.collect(features)
    if not ranks.first:
        return
    values, valid = (
        np.full((len(dataset), features.values.shape[1]), np.nan, np.float32),
        np.zeros(len(dataset), bool),
    )
    for part in parts:
        values[part.ids], valid[part.ids] = part.values.numpy(), True
    keys = np.array(list(dataset.keys()))
    with atomic_write(out) as file:
        np.savez(file, keys=keys, features=values, labels=np.asarray(dataset.labels), valid=valid)
