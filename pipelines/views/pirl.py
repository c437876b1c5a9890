"""PIRL's views: a whole crop, and the shuffled tiles of another."""

from dataclasses import dataclass

import numpy as np

from .. import plan
from ..draws import Draws
from ..plan import Ints, Plan, ViewPlan
from ..settings import require
from .base import MAX_CANVAS, ColouredViews, require_scale
from .permutations import permutation_set, require_set


@dataclass(frozen=True, kw_only=True)
class PirlViews(ColouredViews):
    """`"image"` (B, 3, size, size) and `"tiles"` (B, grid², 3, tile, tile), from two independent crops.

    Each of the pieces draws its own colours and flip. Targets: `"permutation"` (B, grid²), the cell that
    each slot's tile comes from, and `"rotation"` (B,), the quarter turns made before tiling.
    """

    grid: int = 3  # 0 makes no tiles
    tile: int = 64
    gap: int = 11  # a cell is tile + gap wide
    jitter: bool = True  # a tile sits at random in its cell; off, every gap is exactly `gap`
    tile_scale: tuple[float, float] = (0.6, 1.0)
    shuffle: bool = True
    permutations: int = 0  # the size of a fixed set of orders; 0 is all of them
    rotate: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "views.", {"tile": (1, MAX_CANVAS), "grid gap canvas": (0, MAX_CANVAS)})
        require_scale("tile_scale", self.tile_scale)
        if self.permutations:
            require_set(self.permutations, self.grid)

    @property
    def canvas(self) -> int:
        """The side of the square that the tiles are cut from."""
        return self.grid * (self.tile + self.gap)

    def plan(self, draws: Draws, widths: Ints, heights: Ints) -> Plan:
        views = {"image": self.crop(draws.within("image"), widths, heights)}
        if not self.grid:
            return self.coloured(draws, Plan(views))

        tiles, count, zeros = draws.within("tiles"), self.grid**2, np.zeros(len(widths), np.int64)
        if not self.shuffle:
            cells = zeros[:, None] + np.arange(count)
        elif self.permutations:
            cells = permutation_set(self.permutations, count)[
                tiles.integers("order", 0, self.permutations - 1)
            ]
        else:
            cells = tiles.permutation("cells", count)
        turns = tiles.integers("turns", 0, 3) if self.rotate else zeros
        tops, lefts = plan.tile_corners(tiles, cells, self.grid, self.tile, self.gap, self.jitter)
        cut = plan.place(
            self.canvas, self.tile, tops, lefts, turns[:, None], tiles.coin("flip", self.flip, count)
        )
        views["tiles"] = ViewPlan(
            self.canvas, plan.random_boxes(tiles, widths, heights, self.tile_scale), self.tile, cut
        )
        return self.coloured(draws, Plan(views, {"permutation": cells, "rotation": turns}))
