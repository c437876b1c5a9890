"""Faster R-CNN on one layer of a trunk, from torchvision's parts. On a ResNet's res4 it is the C4 model."""

import io
import math
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import roi_align

from ...models import Trunk
from ...pipelines import Batch, Views
from ...pipelines.settings import require
from ...shards import NinefoldError
from ...shards.names import digest_of
from ...train import Context, Method, Outcome, register
from .. import data, fitting, metrics
from ..data.classes import common_labels
from ..data.listed import Objects
from ..job import Job, Result, need
from ..metrics import Boxes
from ..scenes import Frame, SceneLoader, SceneViews, multiple_for, score_scenes, spatial_layer

ANCHORS, RATIOS = (32, 64, 128, 256, 512), (0.5, 1.0, 2.0)  # the sides are for a shorter side of 800 px
BOTH_YEARS = 10_000  # more training images than VOC07 has, and fewer than VOC07+12


@dataclass(frozen=True, kw_only=True)
class DetectionSettings(fitting.TransferSettings):
    views: ClassVar[type[Views]] = SceneViews
    labelled: ClassVar[bool] = True
    fixed_shapes: ClassVar[bool] = False

    name: str = "detection"
    frozen: bool = False  # the whole body; otherwise only its first two layers
    batch_norm: bool = False  # train it, outside what is frozen
    rois: int = 512  # that the head trains on, in each image
    roi_size: int = 14
    proposals: int = 1000  # when scoring; twice as many when training
    layer: str = ""

    def __post_init__(self) -> None:
        require(self, "", {"rois proposals": (4, 100_000), "roi_size": (2, 64)})

    @property
    def least_batch(self) -> int:
        return 1

    def build(self, context: Context) -> "Detection":
        return Detection(context.trunk, Detector(context.trunk, self, context))


class Align(nn.Module):
    """RoIAlign at the anchors' own stride. torchvision's pooler would guess it, as a power of two."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side, self.stride = side, 1

    def forward(self, maps: dict[str, Tensor], boxes: list[Tensor], _sizes: object) -> Tensor:
        return roi_align(maps["0"], boxes, self.side, 1 / self.stride, aligned=True)


class Res5Head(nn.Module):
    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage, self.bf16 = [stage], False  # in a list, because it is the trunk's module

    def forward(self, rois: Tensor) -> Tensor:
        with torch.autocast(rois.device.type, torch.bfloat16, enabled=self.bf16):
            return self.stage[0](rois.contiguous(memory_format=torch.channels_last)).mean((2, 3)).float()


class Detector(nn.Module):
    def __init__(self, trunk: Trunk, settings: DetectionSettings, context: Context) -> None:
        super().__init__()
        self.trunk, self.layer = trunk, settings.layer
        c4, depth = trunk.residual() and self.layer == "res4", trunk.layers.index(self.layer)
        through = trunk.layers[depth if settings.frozen else min(depth, 1)]
        width = fitting.freeze(
            trunk, through, "res5" if c4 else self.layer, not settings.batch_norm, grid=True
        )
        channels = width // 2 if c4 else width
        side = settings.roi_size if c4 else max(settings.roi_size // 2, 1)
        sides = tuple(max(round(anchor * context.views.size / 800), 1) for anchor in ANCHORS)
        stock = FasterRCNN(
            SimpleNamespace(out_channels=channels),
            rpn_anchor_generator=AnchorGenerator((sides,), (RATIOS,)),
            rpn_pre_nms_top_n_train=12 * settings.proposals,
            rpn_post_nms_top_n_train=2 * settings.proposals,
            rpn_pre_nms_top_n_test=6 * settings.proposals,
            rpn_post_nms_top_n_test=settings.proposals,
            box_head=Res5Head(trunk.residual().layer4) if c4 else TwoMLPHead(channels * side**2, 1024),
            box_predictor=FastRCNNPredictor(width if c4 else 1024, context.classes + 1),
            box_batch_size_per_image=settings.rois,
        )
        self.rpn, self.roi_heads = stock.rpn, stock.roi_heads
        self.roi_heads.box_roi_pool = Align(side)
        for linear, deviation in zip(self.roi_heads.box_predictor.children(), (0.01, 0.001), strict=True):
            nn.init.normal_(linear.weight, std=deviation)
            nn.init.zeros_(linear.bias)

    def forward(self, views: dict[str, Tensor]) -> Any:
        """The loss when training, and otherwise each image's `boxes`, `labels` and `scores`."""
        images, kind = ImageList(views["image"], views["sizes"].tolist()), views["image"].device.type
        maps, targets = {"0": self.trunk.grid(views["image"], self.layer).float()}, None
        if self.training:
            rows = (boxes[boxes[:, 4] > 0] for boxes in views["boxes"])
            targets = [{"boxes": boxes[:, :4], "labels": boxes[:, 4].long()} for boxes in rows]
        self.roi_heads.box_head.bf16 = torch.is_autocast_enabled(kind)
        self.roi_heads.box_roi_pool.stride = views["image"].shape[-1] // maps["0"].shape[-1]
        with torch.autocast(kind, enabled=False):  # in bfloat16, a coordinate past 512 is off by up to 2 px
            proposals, first = self.rpn(images, maps, targets)
            found, second = self.roi_heads(maps, proposals, images.image_sizes, targets)
        return sum([*first.values(), *second.values()]) if self.training else found


class Detection(Method):
    def loss(self, outputs: Tensor, batch: Batch, step: Tensor) -> Outcome:
        return Outcome(outputs * batch.valid, batch.valid)


def _truth(objects: Objects, place: dict[str, int]) -> Boxes:
    labels = np.array([place.get(name, 0) for name in objects.names], int)
    return Boxes(objects.boxes, labels, objects.hard)


def boxes_in(frame: Frame, truth: Boxes) -> np.ndarray:
    """(N, 5): the boxes that show in the view, and their labels."""
    corner, sides = np.array(frame.box[:2]), np.subtract(frame.box[2:], frame.box[:2])
    boxes = (truth.boxes.reshape(-1, 2, 2) * np.divide(frame.size, frame.source) - corner).clip(0, sides)
    if frame.flip:
        boxes[..., 0] = sides[0] - boxes[:, ::-1, 0]
    shown = (boxes[:, 1] - boxes[:, 0]).min(1) > 0.01
    return np.column_stack([boxes.reshape(-1, 4), truth.labels])[shown].astype(np.float32)


def coco_precision(found: list[Boxes], truth: list[Boxes], areas: list[Any]) -> dict[str, float]:
    """COCO's own metric, from pycocotools."""

    def table(images: list[Boxes], more: Any) -> Any:
        rows = [
            {"image_id": i, "category_id": int(label), "bbox": [*box[:2], *box[2:] - box[:2]]}
            | more(i, n, value)
            for i, image in enumerate(images)
            for n, (box, label, value) in enumerate(zip(*image, strict=True))
        ]
        made = need("pycocotools.coco", "transfer").COCO()
        made.dataset = {
            "images": [{"id": i} for i in range(len(images))],
            "categories": [{"id": label} for label in {row["category_id"] for row in rows}],
            "annotations": [
                {"id": n, "area": math.prod(row["bbox"][2:])} | row for n, row in enumerate(rows, 1)
            ],
        }
        made.createIndex()
        return made

    with redirect_stdout(io.StringIO()):
        wanted = table(truth, lambda i, n, crowd: {"iscrowd": int(crowd), "area": areas[i][n]})
        given = table(found, lambda i, n, score: {"score": float(score)})
        judge = need("pycocotools.cocoeval", "transfer").COCOeval(wanted, given, "bbox")
        judge.evaluate(), judge.accumulate(), judge.summarize()
    return {
        name: 100 * float(value) for name, value in zip(("ap", "ap50", "ap75"), judge.stats, strict=False)
    }


def detection(job: Job) -> Result:
    own = replace(fitting.chosen(job, DetectionSettings), layer=spatial_layer(job, "res4"))
    train, val = data.both(job)
    if not (train.notes and val.notes):
        raise NinefoldError(
            "detection needs boxes. Name data in VOC's or COCO's layout, for --train and --val."
        )
    if on_coco := all(objects.areas is not None for objects in val.notes):
        need("pycocotools", "transfer")
    place = {name: number for number, name in enumerate(common_labels(train.data, val.data)[2], 1)}
    ids, large = fitting.at_least_a_batch(len(train.data), job), len(train.data) > BOTH_YEARS
    if own.frozen:  # Goyal et al.
        steps, drop, warmup, batch, lr = *((100_000, 65_000) if large else (50_000, 38_000)), 500, 2, 0.002
    else:  # PIRL
        steps, drop, warmup, batch, lr = *((25_000, 17_000) if large else (12_500, 9_500)), 1000, 16, 0.003
    protocol = {"steps": steps, "drops": [drop], "warmup": warmup, "batch_size": batch, "micro_batch": 2}
    own = replace(own, targets=digest_of((o.names, o.boxes.tolist(), o.hard.tolist()) for o in train.notes))
    recipe = fitting.recipe_for(job, own, len(ids), protocol | {"optimizer.lr": lr * 256 / batch})

    def targets(sample: int, frame: Frame) -> dict[str, np.ndarray]:
        objects = (
            train.notes[ids[sample]] if sample >= 0 else Objects([], np.zeros((0, 4)), np.zeros(0, bool))
        )
        truth = _truth(objects, place)
        # VOC's difficult boxes train, and COCO's crowds do not.
        shown = ~objects.hard | (objects.areas is None)
        return {"boxes": boxes_in(frame, Boxes(*(column[shown] for column in truth)))}

    loader = SceneLoader(train.data.select(ids), recipe, job.ranks, multiple_for(job), targets)
    network = fitting.train(job, recipe, loader).network

    def detect(sample: int, views: dict[str, Tensor]) -> Boxes:
        found = {name: x.cpu().numpy() for name, x in network(views)[0].items()}
        scale = np.divide(
            [val.data.widths[sample], val.data.heights[sample]], views["sizes"][0].tolist()[::-1]
        )
        return Boxes(found["boxes"] * np.tile(scale, 2), found["labels"], found["scores"])

    def judge(detected: dict[int, Boxes]) -> Result:
        found, notes = list(detected.values()), [val.notes[sample] for sample in detected]
        truth = [_truth(objects, place) for objects in notes]
        if on_coco:
            return {"rule": "coco"} | coco_precision(found, truth, [objects.areas for objects in notes])
        exact = {"ap50_all_points": metrics.detection_precision(found, truth, points=0)["ap50"]}
        return {"rule": "voc07"} | metrics.detection_precision(found, truth, points=11) | exact

    scores = score_scenes(job, val.data, recipe, detect, judge)
    return {"metric": "ap", "layer": own.layer, "train_samples": len(train.data)} | scores


register(DetectionSettings)
