"""The views that a loader makes of each image, as settings that turn into a plan."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from ..shards import NinefoldError
from . import plan
from .draws import Draws
from .plan import Ints, Plan, ViewPlan
from .settings import require

MAX_CANVAS = 4096  # a pixel's index must be exact in the plan's float32


class Views(Protocol):
    training: ClassVar[bool]  # shuffled, full batches; otherwise every sample, in id order

    def plan(self, draws: Draws, widths: Ints, heights: Ints) -> Plan: ...


@dataclass(frozen=True, kw_only=True)
class PirlViews:
    """`"image"` (B, 3, size, size) and `"tiles"` (B, grid², 3, tile, tile), from two independent crops.

    Each of the pieces draws its own colours and flip. Targets: `"permutation"` (B, grid²), the cell that
    each slot's tile comes from, and `"rotation"` (B,), the quarter turns made before tiling.
    """

    training: ClassVar[bool] = True

    size: int = 224
    scale: tuple[float, float] = (0.08, 1.0)  # the share of the source's area that the image view covers
    grid: int = 3
    tile: int = 64
    gap: int = 11  # a cell is tile + gap wide
    jitter: bool = True  # a tile sits at random in its cell; off, every gap is exactly `gap`
    tile_scale: tuple[float, float] = (0.6, 1.0)
    shuffle: bool = True
    rotate: bool = False
    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.4
    hue: float = 0.2
    photometric: float = 0.66  # the chance of posterise, sharpness, solarise and autocontrast
    greyscale: float = 0.2
    flip: float = 0.5

    def __post_init__(self) -> None:
        require(self, "views.", {"size grid tile canvas": (1, MAX_CANVAS), "gap": (0, MAX_CANVAS)})
        require(self, "views.", {"brightness contrast saturation": (0, 10), "hue": (0, 0.5)})
        require(self, "views.", {"photometric greyscale flip": (0, 1)})
        for name, (low, high) in {"scale": self.scale, "tile_scale": self.tile_scale}.items():
            if not 0 < low <= high <= 1:
                raise NinefoldError(
                    f"views.{name} is [{low}, {high}], but must rise from above 0 to at most 1."
                )

    @property
    def canvas(self) -> int:
        """The side of the square that the tiles are cut from."""
        return self.grid * (self.tile + self.gap)

    def plan(self, draws: Draws, widths: Ints, heights: Ints) -> Plan:
        image, tiles, count = draws.within("image"), draws.within("tiles"), self.grid**2
        zeros = np.zeros(len(widths), np.int64)
        whole = plan.place(self.size, self.size, zeros, zeros, flips=image.coin("flip", self.flip))

        cells = tiles.permutation("cells", count) if self.shuffle else zeros[:, None] + np.arange(count)
        turns = tiles.integers("turns", 0, 3) if self.rotate else zeros
        tops, lefts = plan.tile_corners(tiles, cells, self.grid, self.tile, self.gap, self.jitter)
        cut = plan.place(
            self.canvas, self.tile, tops, lefts, turns[:, None], tiles.coin("flip", self.flip, count)
        )

        for source, pieces in (image, whole), (tiles, cut):
            plan.draw_jitter(source, pieces, (self.brightness, self.contrast, self.saturation, self.hue))
            plan.draw_photometric(source, pieces, self.photometric)
            pieces[..., plan.GREY] = source.coin("grey", self.greyscale, *pieces.shape[1:-1])
        views = {
            "image": ViewPlan(
                self.size, plan.random_boxes(image, widths, heights, self.scale), self.size, whole
            ),
            "tiles": ViewPlan(
                self.canvas, plan.random_boxes(tiles, widths, heights, self.tile_scale), self.tile, cut
            ),
        }
        return Plan(views, {"permutation": cells, "rotation": turns})


@dataclass(frozen=True)
class EvalView:
    """`"image"` (B, 3, size, size): the shorter side resized to `resize`, then the centre."""

    training: ClassVar[bool] = False

    size: int = 224

    def __post_init__(self) -> None:
        require(self, "views.", {"size": (1, MAX_CANVAS)})

    @property
    def resize(self) -> int:
        return round(self.size * 256 / 224)

    def plan(self, draws: Draws, widths: Ints, heights: Ints) -> Plan:
        zeros = np.zeros(len(widths), np.int64)
        boxes = plan.centre_boxes(widths, heights, self.resize, self.size)
        # With this much detail, scaled JPEG decoding is all but invisible beside torchvision's preprocessing.
        view = ViewPlan(self.size, boxes, self.size, plan.place(self.size, self.size, zeros, zeros), detail=4)
        return Plan({"image": view})
