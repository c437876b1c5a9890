"""Linear SVMs on frozen features, one for each class: on all of the labels, or on a few shots."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...pipelines.order import permute
from ...pipelines.settings import require
from ...pipelines.workers import Workers
from ...shards import Dataset, NinefoldError
from ...shards.machine import free_memory, usable_cores
from ...shards.work import Tally
from .. import data, metrics
from ..data.classes import PRESENT, marks_of
from ..features import FeatureSettings
from ..job import Job, Result, best_of, curve, need
from ..metrics import Array
from ..pools import layers_for, pooled_features, size_for
from ..views import Squashed

NEGATIVES_A_SHOT = 19


@dataclass(frozen=True, kw_only=True)
class SvmSettings(FeatureSettings):
    costs: tuple[float, ...] = (0.01, 0.1, 1, 2, 5, 10, 15, 20, 50, 100, 1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.costs or not all(0 < cost < math.inf for cost in self.costs):
            raise NinefoldError(f"costs is {list(self.costs)}, but must be a list of positive numbers.")


@dataclass(frozen=True, kw_only=True)
class LowShotSettings(SvmSettings):
    shots: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 96)
    draws: int = 5
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "", {"draws": (1, 1000), "seed": (0, 2**62)})
        if not self.shots or min(self.shots) < 1:
            raise NinefoldError(f"shots is {list(self.shots)}, but must be a list of positive numbers.")


def scaled(features: Tensor) -> Tensor:
    features = features.float()
    return features / (features.norm(dim=1, keepdim=True) + 1e-5)


def in_their_span(train: Tensor, val: Tensor) -> tuple[Array, Array]:
    """An SVM's weights are a sum of training rows. So with few rows, their span gives the same scores sooner."""
    if len(train) < train.shape[1]:
        basis, coordinates = torch.linalg.qr(train.T)
        train, val = coordinates.T, val @ basis
    return train.double().contiguous().numpy(), val.numpy()


def fit(rows: Array, positive: Array, cost: float) -> Callable[[Array], Array]:
    """The decision function. With nothing to tell apart, it is constant."""
    if positive.all() or not positive.any():
        return lambda others: np.full(len(others), 1.0 if positive.any() else -1.0)
    # The primal solver draws no random numbers, so threads cannot change its result.
    options = {"C": cost, "class_weight": {True: 2, False: 1}, "dual": False, "tol": 1e-4, "max_iter": 2000}
    svm = need("sklearn.svm", "transfer").LinearSVC(**options).fit(rows, positive)
    return lambda others: others @ svm.coef_[0].astype(others.dtype) + svm.intercept_[0]


def best_cost(rows: Array, positive: Array, costs: Sequence[float]) -> float:
    """By AP over three folds. With under two positives or negatives, it is the cost nearest 1."""
    if (count := min(3, positive.sum(), (~positive).sum())) < 2 or len(costs) == 1:
        return min(costs, key=lambda cost: abs(math.log(cost)))
    totals = np.zeros(len(costs))
    for seen, held in (
        need("sklearn.model_selection", "transfer").StratifiedKFold(count).split(rows, positive)
    ):
        some, others, hits = rows[seen], rows[held], positive[held]
        totals += [
            metrics.average_precision(fit(some, positive[seen], c)(others), hits, hits.sum()) for c in costs
        ]
    return costs[int(totals.argmax())]


@contextmanager
def _solvers(values: int) -> Iterator[Workers]:
    """As many threads as there are cores and memory for: each holds about 24 bytes for a training value."""
    need("sklearn", "transfer")
    threads = min(usable_cores(), max(free_memory() // (32 * values), 1))
    with closing(Workers(threads, "svm")) as workers, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Liblinear failed to converge")  # the protocol stops it there
        warnings.filterwarnings("ignore", "The number of unique classes")
        yield workers


def _scores(decisions: Array, val: Dataset) -> Result:
    scores = metrics.mean_average_precision(decisions, marks_of(val))
    if val.labels.ndim == 2:
        return scores
    places = metrics.ranks_of(torch.from_numpy(decisions), torch.from_numpy(val.labels.astype(np.int64)))
    return metrics.accuracy(places, len(val.classes)) | scores


def _features(
    job: Job, layers: Sequence[str], dataset: Dataset, settings: SvmSettings
) -> tuple[Dataset, Any]:
    """The samples that could be decoded, and each layer's features of them."""
    found, widths = pooled_features(job, layers, dataset, Squashed(size=settings.size), settings)
    return dataset.select(found.ids), found.values.split(widths, 1)


def svm(job: Job) -> Result:
    settings, layers = job.settings(SvmSettings, size=size_for(job.model)), layers_for(job)
    need("sklearn", "transfer")
    (train, seen), (val, unseen) = (_features(job, layers, part, settings) for part in data.classified(job))
    positives, scores = marks_of(train).T == PRESENT, {}
    tally = Tally(job.progress, "Fitting SVMs", len(layers) * len(positives))
    for number, layer in enumerate(layers):
        rows, others = in_their_span(scaled(seen[number]), scaled(unseen[number]))

        def decide(positive: Array, rows: Array = rows, others: Array = others) -> Array:
            decisions = fit(rows, positive, best_cost(rows, positive, settings.costs))(others)
            tally.add(1)
            return decisions

        with _solvers(rows.size) as workers:
            scores[layer] = _scores(np.stack(workers.map(decide, list(positives)), 1), val)
    metric = "map" if val.labels.ndim == 2 else "top1"
    return best_of(scores, metric) | {"train_samples": len(train), "val_samples": len(val)}


def drawn(train: Dataset, shots: int, seed: int, draw: int) -> list[tuple[Array, list[int]]]:
    """Sets of ids, each with the classes that train on it. More shots hold fewer.

    With one class an image, there is one set, with `shots` of each class. Otherwise each class has its own, with
    19 negatives a shot. A class that has too few images gives what it has.
    """
    order, classes = permute(np.arange(len(train)), len(train), seed, draw), list(range(len(train.classes)))
    labels = train.labels[order]
    if labels.ndim == 1:
        return [(np.concatenate([order[labels == number][:shots] for number in classes]), classes)]
    sets = ((order[column == PRESENT][:shots], order[column != PRESENT]) for column in labels.T)
    return [
        (np.append(p, rest[: NEGATIVES_A_SHOT * max(len(p), 1)]), [n]) for n, (p, rest) in enumerate(sets)
    ]


def low_shot(job: Job) -> Result:
    settings, layer = job.settings(LowShotSettings, size=size_for(job.model)), job.one_layer()
    need("sklearn", "transfer")
    train, val = data.classified(job)
    train = train.select(np.flatnonzero(train.widths))  # so that no shot is spent on a file known to be bad
    most = (np.bincount(train.labels) if train.labels.ndim == 1 else (train.labels == PRESENT).sum(0)).max()
    shots = sorted({k for k in settings.shots if k <= most}) or [int(most)]
    sets = {(k, draw): drawn(train, k, settings.seed, draw) for k in shots for draw in range(settings.draws)}
    used = np.unique(np.concatenate([ids for parts in sets.values() for ids, _ in parts]))
    found, _ = pooled_features(job, [layer], train.select(used), Squashed(size=settings.size), settings)
    val, (unseen,) = _features(job, [layer], val, settings)
    used, others, metric = used[found.ids], scaled(unseen), "map" if val.labels.ndim == 2 else "top1"
    positives, table = marks_of(train.select(used)) == PRESENT, {}

    for done, (key, parts) in enumerate(sets.items(), 1):
        decisions = np.zeros((len(settings.costs), len(val), len(train.classes)), np.float32)
        for ids, classes in parts:
            places = np.flatnonzero(np.isin(used, ids))
            rows, tests = in_their_span(scaled(found.values[places]), others)
            wanted = [(c, n, positives[places, n]) for c in range(len(settings.costs)) for n in classes]

            def decide(
                one: Any, rows: Array = rows, tests: Array = tests, decisions: Array = decisions
            ) -> None:
                decisions[one[0], :, one[1]] = fit(rows, one[2], settings.costs[one[0]])(tests)

            with _solvers(max(rows.size, 1)) as workers:
                workers.each(decide, wanted)
        table[key] = [_scores(one, val)[metric] for one in decisions]
        if job.progress:
            job.progress("Fitting SVMs", done, len(sets))

    by_shots = {}
    for k in shots:  # as in the reference, the cost is the one that does best on the validation data
        scores = np.array([table[k, draw] for draw in range(settings.draws)])
        best = scores.mean(0).argmax()
        by_shots[str(k)] = {
            metric: scores[:, best].mean(),
            "std": scores[:, best].std(),
            "cost": settings.costs[best],
        }
    means, spread = ([float(row[name]) for row in by_shots.values()] for name in (metric, "std"))
    return {
        "metric": metric,
        "layer": layer,
        metric: float(np.mean(means)),
        "shots": by_shots,
        "val_samples": len(val),
        "curve": curve("images a class", metric, shots, means, spread=spread, log=2),
    }
