"""Jigsaw (Noroozi and Favaro, 2016): tell which of a fixed set of orders nine tiles have been put in."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ...pipelines import Batch, JigsawViews, Views
from ...pipelines.settings import require
from ...pipelines.views.permutations import permutation_set
from .base import Classifier, Context, Headed, MethodSettings


@dataclass(frozen=True, kw_only=True)
class JigsawSettings(MethodSettings):
    """The defaults are the context-free network's."""

    views: ClassVar[type[Views]] = JigsawViews

    name: str = "jigsaw"
    pool: int = 3  # the side of the map that a tile's layer sees
    tile_width: int = 1024  # fc6
    hidden: int = 4096  # fc7; 0 is none
    dropout: float = 0.5
    batch_norm: bool = False  # after fc6

    def __post_init__(self) -> None:
        require(
            self,
            "method.",
            {"pool": (1, 16), "tile_width": (1, 65536), "hidden": (0, 65536), "dropout": (0, 0.99)},
        )

    def build(self, context: Context) -> "Jigsaw":
        tiles, count, trunk = context.views.grid**2, context.views.permutations, context.trunk
        memory = nn.Module()  # only so that the set is saved with the run
        memory.register_buffer("permutations", torch.tensor(permutation_set(count, tiles)))
        head = PuzzleHead(trunk.width * self.pool**2, tiles, count, self)
        return Jigsaw(trunk, Headed(trunk, head, "tiles", self.pool), count, memory)


class PuzzleHead(nn.Module):
    """Context free: each tile is described by itself, and only the last layers see them together."""

    def __init__(self, width: int, tiles: int, permutations: int, settings: JigsawSettings) -> None:
        super().__init__()
        joined, hidden = tiles * settings.tile_width, settings.hidden
        norm = nn.BatchNorm1d(settings.tile_width) if settings.batch_norm else nn.Identity()
        self.each = nn.Sequential(
            nn.Linear(width, settings.tile_width), norm, nn.ReLU(), nn.Dropout(settings.dropout)
        )
        between = [nn.Linear(joined, hidden), nn.ReLU(), nn.Dropout(settings.dropout)] if hidden else []
        self.together = nn.Sequential(*between, nn.Linear(hidden or joined, permutations))

    def forward(self, features: Tensor) -> Tensor:
        """(B, tiles, width) -> (B, permutations)"""
        return self.together(self.each(features.flatten(0, 1)).reshape(len(features), -1))


class Jigsaw(Classifier):
    def answers(self, batch: Batch) -> Tensor:
        return batch.targets["puzzle"]
