"""The weighted k-nearest-neighbour classifier of Wu et al. (2018)."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...models import Trunk, unit
from ...pipelines.order import permute
from ...pipelines.settings import require
from ...shards import Dataset, NinefoldError, Progress
from ...train import Ranks, Recipe
from ..features import FeatureSettings, extract

log = logging.getLogger("ninefold")

QUERIES_AT_ONCE, GALLERY_AT_ONCE = 1024, 32_768  # 128 MiB of similarities
MONITOR_GALLERY = 50_000


@dataclass(frozen=True, kw_only=True)
class KnnSettings(FeatureSettings):
    k: int = 200
    temperature: float = 0.07
    gallery: int = 0  # at most this many training images, a fixed random choice; 0 is all

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "", {"k": (1, math.inf), "temperature": (1e-3, math.inf), "gallery": (0, math.inf)})


def _best(scores: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    scores, columns = scores.topk(min(k, scores.shape[1]))
    return scores, labels.expand(len(scores), -1).gather(1, columns)


def _merge(parts: list[tuple[Tensor, Tensor]], k: int) -> tuple[Tensor, Tensor]:
    return _best(
        torch.cat([scores for scores, _ in parts], 1), torch.cat([labels for _, labels in parts], 1), k
    )


def class_votes(
    queries: Tensor,
    gallery: Tensor,
    labels: Tensor,
    classes: int,
    settings: KnnSettings,
    ranks: Ranks,
    skip: int = 0,
) -> Tensor:
    """(Q, classes): the weight of each class among a query's neighbours, after the nearest `skip`.

    Every rank has the same queries and its own part of the gallery.
    """
    device, k = ranks.device, settings.k + skip
    queries = unit(queries.to(device))
    best = queries[:, :0], labels.new_empty((len(queries), 0)).to(device)
    for rows, names in zip(gallery.split(GALLERY_AT_ONCE), labels.split(GALLERY_AT_ONCE), strict=True):
        best = _merge([best, _best(queries @ unit(rows.to(device)).T, names.to(device), k)], k)
    scores, names = (x[:, skip:] for x in _merge(ranks.exchange((best[0].cpu(), best[1].cpu())), k))
    weights = ((scores - scores[:, :1]) / settings.temperature).exp()
    return torch.zeros(len(queries), classes).scatter_add_(1, names, weights)


def common_labels(train: Dataset, val: Dataset) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
    """Both sets' labels as dense numbers, matched by class name where both sets have names, and their count."""
    ours, theirs = np.asarray(train.labels, np.int64), np.asarray(val.labels, np.int64)
    for name, labels in ("validation", theirs), ("training", ours):
        if not (labels >= 0).any():
            raise NinefoldError(
                f"The {name} data has no labels, which k-NN needs. Put each class in a folder of its own, or "
                "pack it with `ninefold shards build --labels FILE`."
            )
    if train.classes and val.classes and train.classes != val.classes:
        if not set(train.classes) & set(val.classes):
            raise NinefoldError(
                f"The training and validation data share no class: {train.classes[:3]} against {val.classes[:3]}."
            )
        number = {name: i for i, name in enumerate(dict.fromkeys([*train.classes, *val.classes]))}
        theirs = np.array([*(number[name] for name in val.classes), -1])[theirs]
    used = np.union1d(ours[ours >= 0], theirs[theirs >= 0])
    ours, theirs = (np.where(labels >= 0, np.searchsorted(used, labels), -1) for labels in (ours, theirs))
    return ours, theirs, len(used)


def knn(
    trunk: Trunk,
    train: Dataset,
    val: Dataset,
    settings: KnnSettings,
    ranks: Ranks,
    *,
    layer: str | None = None,
    progress: Progress | None = None,
) -> dict[str, float]:
    """Top-1 and top-5 in per cent. Unlabelled and bad samples are counted and left out.

    When both sets are the same data, an image is not its own neighbour.
    """
    train_labels, val_labels, classes = common_labels(train, val)
    same = train.fingerprint == val.fingerprint
    gallery_ids, val_ids = np.flatnonzero(train_labels >= 0), np.flatnonzero(val_labels >= 0)
    if 0 < settings.gallery < len(gallery_ids):
        gallery_ids = np.sort(gallery_ids[permute(np.arange(settings.gallery), len(gallery_ids), 0)])
    val_ids = gallery_ids if same else val_ids
    gallery = extract(trunk, train, settings, ranks, layer=layer, ids=gallery_ids, progress=progress)
    mine = (
        gallery if same else extract(trunk, val, settings, ranks, layer=layer, ids=val_ids, progress=progress)
    )
    parts = ranks.exchange(mine)
    queries = torch.cat([part.values for part in parts])
    truth = torch.from_numpy(val_labels[np.concatenate([part.ids for part in parts])])
    gallery_size = sum(ranks.exchange(len(gallery.ids)))
    if not len(queries) or gallery_size <= same:
        raise NinefoldError(
            "No labelled image could be decoded to score with. `ninefold shards verify` says why."
        )

    labels, top1, top5 = torch.from_numpy(train_labels[gallery.ids]), 0, 0
    for some, wanted in zip(queries.split(QUERIES_AT_ONCE), truth.split(QUERIES_AT_ONCE), strict=True):
        weights, guesses = class_votes(
            some, gallery.values, labels, classes, settings, ranks, int(same)
        ).topk(min(5, classes))
        hits = (guesses == wanted[:, None]) & (weights > 0)
        top1, top5 = top1 + int(hits[:, 0].sum()), top5 + int(hits.sum())
    return {
        "top1": 100 * top1 / len(queries),
        "top5": 100 * top5 / len(queries),
        "train_samples": gallery_size,
        "val_samples": len(queries),
        "unlabelled": int((val_labels < 0).sum() + (0 if same else (train_labels < 0).sum())),
        "bad": len(val_ids) - len(queries) + (0 if same else len(gallery_ids) - gallery_size),
    }


def knn_monitor(
    recipe: Recipe, train: Dataset, val: Dataset, ranks: Ranks, progress: Progress | None = None
) -> Callable[[Trunk], dict[str, float]]:
    """The monitor of `pretrain --val`. Without training labels, `val` is scored against itself."""
    if not (train.labels >= 0).any() and (val.labels >= 0).any():
        log.info("The training data has no labels, so k-NN scores each validation image against the others.")
        train = val
    common_labels(train, val)  # a mistake should show now, and not after the first epochs
    settings = KnnSettings(size=recipe.views.size, loader=recipe.loader, gallery=MONITOR_GALLERY)
    return lambda trunk: {"knn_top1": knn(trunk, train, val, settings, ranks, progress=progress)["top1"]}
