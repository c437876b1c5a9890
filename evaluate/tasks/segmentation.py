"""Semantic segmentation on VOC, with a fully convolutional head."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.models.segmentation.fcn import FCNHead

from ...pipelines.settings import require
from ...shards import NinefoldError
from ...train import Context, register
from .. import data, dense, fitting, metrics
from ..data import Split, voc
from ..features import NOTHING_DECODED
from ..job import Job, Result
from ..scenes import SceneLoader, multiple_for, scenes, spatial_layer

VIEWS = {"views.size": 512, "views.smallest": 0.5, "views.largest": 2, "views.longest": 8, "views.crop": 1}


@dataclass(frozen=True, kw_only=True)
class SegmentationSettings(dense.DenseSettings):
    name: str = "segmentation"
    classes: int = len(voc.CLASSES) + 1  # with the background

    def __post_init__(self) -> None:
        require(self, "", {"classes": (2, voc.VOID)})

    def build(self, context: Context) -> dense.Dense:
        network = dense.DenseNetwork(context.trunk, self, lambda width: FCNHead(width, self.classes))
        return dense.Dense(context.trunk, network)


def segmentation(job: Job) -> Result:
    own = replace(fitting.chosen(job, SegmentationSettings), layer=spatial_layer(job))
    train, val = data.both(job, data.masks)
    ids = fitting.at_least_a_batch(len(train.data), job)
    protocol = dense.PROTOCOL | VIEWS | {"optimizer.lr": 0.01 * 256 / 16, "optimizer.weight_decay": 5e-4}
    recipe = fitting.recipe_for(job, own, len(ids), protocol)

    def mask(split: Split, sample: int) -> NDArray[np.int16]:
        classes = voc.read_mask(file := split.notes[sample]).astype(np.int16)
        dense.check_size(split.data, sample, file, classes.shape[::-1])
        classes[classes == voc.VOID] = -1
        if classes.max() >= own.classes:
            raise NinefoldError(
                f"{file} holds the class {classes.max()}, but classes is {own.classes}. Raise it."
            )
        return classes

    for sample in range(len(val.data)):  # a fault should show now, and not after the training
        mask(val, sample)
    targets = dense.pixel_targets(lambda sample: mask(train, ids[sample]))
    loader = SceneLoader(train.data.select(ids), recipe, job.ranks, multiple_for(job), targets)
    network = fitting.train(job, recipe, loader).network

    def count(sample: int, views: dict[str, Tensor]) -> Tensor:
        truth = torch.from_numpy(mask(val, sample))
        return metrics.confusion(truth, network.predict(views, truth.shape).argmax(0).cpu(), own.classes)

    counts = [one for part in job.ranks.exchange(list(scenes(job, val.data, recipe, count))) for one in part]
    if not counts or not (total := torch.stack(counts).sum(0)).any():
        raise NinefoldError(NOTHING_DECODED if not counts else "Every validation pixel is marked as void.")
    sizes = {"train_samples": len(train.data), "val_samples": len(counts), "bad": len(val.data) - len(counts)}
    return {"metric": "miou", "layer": own.layer} | metrics.overlap(total) | sizes


register(SegmentationSettings)
