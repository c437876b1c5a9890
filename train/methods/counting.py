"""Learning to Count (Noroozi, Pirsiavash and Favaro, 2017): an image holds as much as its quadrants together."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ...models import Trunk, unit
from ...pipelines import Batch, CountingViews, Views
from ...pipelines.settings import require
from .base import Context, Method, MethodSettings, Outcome


@dataclass(frozen=True, kw_only=True)
class CountingSettings(MethodSettings):
    views: ClassVar[type[Views]] = CountingViews

    name: str = "counting"
    pool: int = 3  # the side of the map that the head sees
    hidden: int = 4096
    counts: int = 1000
    margin: float = 10

    def __post_init__(self) -> None:
        require(self, "method.", {"pool": (1, 16), "hidden counts": (1, 65536), "margin": (0, math.inf)})

    def build(self, context: Context) -> "Counting":
        return Counting(context.trunk, self)


class Counter(nn.Module):
    def __init__(self, trunk: Trunk, settings: CountingSettings) -> None:
        super().__init__()
        widths = trunk.width * settings.pool**2, settings.hidden, settings.hidden, settings.counts
        self.trunk, self.pool = trunk, settings.pool
        # A ReLU after the last layer too: counts are not negative.
        self.head = nn.Sequential(
            *(layer for i in range(3) for layer in (nn.Linear(widths[i], widths[i + 1]), nn.ReLU()))
        )

    def forward(self, views: dict[str, Tensor]) -> Tensor:
        """(B, 5, counts): of the half-size image, then of each quadrant. One pass, so batch norm treats them alike."""
        pieces = torch.cat([views["half"][:, None].movedim(2, -1), views["quadrants"].movedim(2, -1)], 1)
        return self.head(self.trunk(pieces.flatten(0, 1).movedim(-1, 1), pool=self.pool)).unflatten(
            0, (-1, 5)
        )


class Counting(Method):
    def __init__(self, trunk: Trunk, settings: CountingSettings) -> None:
        super().__init__(trunk, Counter(trunk, settings))
        self.margin = settings.margin

    def chance(self, batch_size: int) -> float:
        return 0.5  # that an image is nearer its own quadrants' sum than the other image is

    def loss(self, outputs: Tensor, batch: Batch, step: Tensor) -> Outcome:
        whole, parts = outputs[:, 0].float(), outputs[:, 1:].float().sum(1)
        # The other image is the next good one that is grey if this one is, or colour would give it away.
        place, grey = torch.arange(len(batch), device=whole.device), batch.targets["grey"]
        ahead = (place - place[:, None] + len(batch)) % len(batch)
        nearest, other = torch.where(
            (grey == grey[:, None]) & batch.valid & (ahead > 0), ahead, len(batch)
        ).min(1)
        # With no other image, only the first term would be left, and its best answer is to count nothing.
        counted = batch.valid & (nearest < len(batch))

        same, different = (
            (counts - parts).square().sum(1) for counts in (whole, whole.index_select(0, other))
        )
        losses = (same + (self.margin - different).relu()) * counted
        correct = (same < different) + 0.5 * (same == different)
        return Outcome(losses, counted, unit(whole.detach()), correct)
