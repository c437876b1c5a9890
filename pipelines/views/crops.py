"""Views of whole crops."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .. import plan
from ..draws import Draws
from ..plan import Ints, Plan, ViewPlan
from ..settings import require
from .base import ColouredViews, CroppedViews, Views


@dataclass(frozen=True)
class EvalView(Views):
    """`"image"` (B, 3, size, size): the shorter side resized to `resize`, then the centre."""

    training: ClassVar[bool] = False

    size: int = 224
    name: str = "image"

    @property
    def resize(self) -> int:
        return round(self.size * 256 / 224)

    def plan(self, draws: Draws, widths: Ints, heights: Ints) -> Plan:
        zeros = np.zeros(len(widths), np.int64)
        boxes = plan.centre_boxes(widths, heights, self.resize, self.size)
        # With this much detail, scaled JPEG decoding is all but invisible beside torchvision's preprocessing.
        view = ViewPlan(self.size, boxes, self.size, plan.place(self.size, self.size, zeros, zeros), detail=4)
        return Plan({self.name: view})


@dataclass(frozen=True, kw_only=True)
class CropViews(ColouredViews):
    """`"crop0"`, `"crop1"`, ... (B, 3, size, size): independent crops of an image that is decoded once."""

    crops: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "views.", {"crops": (1, 64)})

    def held_out(self) -> Views:
        """One crop is a classifier's, which is scored on the centre. Several are there to be matched."""
        return EvalView(self.size, "crop0") if self.crops == 1 else self

    def plan(self, draws: Draws, widths: Ints, heights: Ints) -> Plan:
        names = (f"crop{number}" for number in range(self.crops))
        return self.coloured(
            draws, Plan({name: self.crop(draws.within(name), widths, heights) for name in names})
        )


@dataclass(frozen=True, kw_only=True)
class RotationViews(CroppedViews):
    """`"turns"` (B, 4, 3, size, size): one crop, perhaps flipped, and then turned 0 to 3 times counter-clockwise."""

    def plan(self, draws: Draws, widths: Ints, heights: Ints) -> Plan:
        zeros, flips = np.zeros((len(widths), 4), np.int64), draws.coin("flip", self.flip, 1)
        # `place` mirrors last. Mirroring first, as the label needs, is that with the turn reversed.
        turns = np.where(flips, -np.arange(4), np.arange(4)) % 4
        pieces = plan.place(self.size, self.size, zeros, zeros, turns, flips)
        boxes = plan.random_boxes(draws, widths, heights, self.scale)
        return Plan({"turns": ViewPlan(self.size, boxes, self.size, pieces)})
