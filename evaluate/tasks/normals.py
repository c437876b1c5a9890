"""Surface normals on NYUv2, as a choice among 40 directions for each pixel."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation

from ...pipelines.order import sample as some_of
from ...pipelines.settings import require
from ...shards import NinefoldError
from ...train import Context, register
from .. import data, dense, fitting, metrics
from ..data import Split
from ..data.nyu import read_normals
from ..job import Job, Result, need
from ..scenes import SceneLoader, multiple_for, scenes, spatial_layer

VIEWS = {
    "views.size": 480,
    "views.smallest": 300 / 480,
    "views.largest": 600 / 480,
    "views.longest": 8,
    "views.flip": 0,
}
CLUSTERED_IMAGES, CLUSTERED_PIXELS = 200, 100_000


@dataclass(frozen=True, kw_only=True)
class NormalsSettings(dense.DenseSettings):
    name: str = "normals"
    directions: int = 40

    def __post_init__(self) -> None:
        require(self, "", {"directions": (2, 1000)})

    def build(self, context: Context) -> dense.Dense:
        network = dense.DenseNetwork(context.trunk, self, lambda width: PyramidHead(width, self.directions))
        network.register_buffer("directions", torch.zeros(self.directions, 3))
        return dense.Dense(context.trunk, network)


class PyramidHead(nn.Module):
    """The pyramid pooling of Zhao et al. (2017): the map beside its averages over four coarse grids."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        each = max(width // 4, 16)
        self.pools = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(side), Conv2dNormActivation(width, each, 1))
            for side in (1, 2, 3, 6)
        )
        self.last = nn.Sequential(
            Conv2dNormActivation(width + 4 * each, each), nn.Dropout2d(0.1), nn.Conv2d(each, classes, 1)
        )

    def forward(self, maps: Tensor) -> Tensor:
        spread = (
            nn.functional.interpolate(pool(maps), maps.shape[2:], mode="bilinear") for pool in self.pools
        )
        return self.last(torch.cat([maps, *spread], 1))


def _normals(split: Split, sample: int) -> NDArray[np.float32]:
    found = read_normals(split.notes[sample])
    dense.check_size(split.data, sample, split.notes[sample].normals, found.shape[1::-1])
    return found


def cluster(train: Split, count: int) -> NDArray[np.float32]:
    """(count, 3): unit k-means centres of some of the training normals."""
    chosen, parts = some_of(CLUSTERED_IMAGES, len(train.data)), []
    for found in (_normals(train, sample) for sample in chosen):
        known = found[found.any(2)]
        parts.append(known[some_of(CLUSTERED_PIXELS // len(chosen), len(known))])
    if not len(points := np.concatenate(parts)):
        raise NinefoldError("The training data has no valid normals.")
    clusters = min(count, len(np.unique(points, axis=0)))
    means = need("sklearn.cluster", "transfer").KMeans(clusters, random_state=0).fit(points).cluster_centers_
    return np.resize(means / np.linalg.norm(means, axis=1, keepdims=True).clip(1e-6), (count, 3))


def normals(job: Job) -> Result:
    layer = spatial_layer(job)
    own = replace(
        fitting.chosen(job, NormalsSettings, freeze=job.model.trunk.layers.index(layer)), layer=layer
    )
    train, val = data.both(job, data.normals)
    ids = fitting.at_least_a_batch(len(train.data), job)
    recipe = fitting.recipe_for(
        job, own, len(ids), dense.PROTOCOL | VIEWS | {"optimizer.lr": 0.02 * 256 / 16}
    )
    if not sum(_normals(val, sample).any() for sample in range(len(val.data))):
        raise NinefoldError("The validation data has no valid normals.")
    directions = job.ranks.exchange(cluster(train, own.directions))[0]

    @lru_cache(1024)  # all of NYUv2
    def nearest(sample: int) -> NDArray[np.int16]:
        found = _normals(train, ids[sample])
        return np.where(found.any(2), (found @ directions.T).argmax(2), -1).astype(np.int16)

    loader = SceneLoader(
        train.data.select(ids), recipe, job.ranks, multiple_for(job), dense.pixel_targets(nearest)
    )
    network = fitting.train(
        job, recipe, loader, lambda m: m.network.directions.copy_(torch.from_numpy(directions))
    ).network

    def errors(sample: int, views: dict[str, Tensor]) -> NDArray[np.float32]:
        truth = torch.from_numpy(_normals(val, sample)).to(job.ranks.device)
        chances, known = network.predict(views, truth.shape[:2]).softmax(0), truth.any(2)
        with torch.autocast(truth.device.type, enabled=False):
            guesses = torch.einsum("chw,cd->hwd", chances, network.directions)
        return metrics.angles(guesses[known], truth[known]).float().cpu().numpy()

    parts = [one for part in job.ranks.exchange(list(scenes(job, val.data, recipe, errors))) for one in part]
    if not sum(map(len, parts)):
        raise NinefoldError("No validation image with valid normals could be decoded.")
    sizes = {"train_samples": len(train.data), "val_samples": len(parts), "bad": len(val.data) - len(parts)}
    return {"metric": "median_angle", "layer": layer} | metrics.angle_errors(np.concatenate(parts)) | sizes


register(NormalsSettings)
