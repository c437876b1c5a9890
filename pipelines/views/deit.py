"""DeiT's augmentations: a crop, a flip, RandAugment, erasing, and mixup or CutMix."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .. import plan
from ..draws import Draws
from ..plan import Ints, Plan, Upload, ViewPlan
from ..settings import require
from . import randaugment
from .base import Views, require_scale
from .crops import EvalView
from .finishing import parts, update


@dataclass(frozen=True, kw_only=True)
class DeitViews(Views):
    """`"image"` (B, 3, size, size).

    A rank's batch is mixed with itself reversed, by one draw, so unlike other views these depend on the batch.
    Targets: `"partner"` (B,), the id of the other image, and `"share"` (B,) float32, how much is the sample's own.
    """

    scale: tuple[float, float] = (0.08, 1.0)
    flip: float = 0.5
    operations: int = 2  # of RandAugment, each applied half of the time
    magnitude: float = 9  # of 10
    erase: float = 0.25
    mix: float = 1.0  # the chance of mixup or CutMix

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self, "views.", {"flip erase mix": (0, 1), "operations magnitude": (0, 10), "size": (4, 4096)}
        )
        require_scale("scale", self.scale)

    def held_out(self) -> Views:
        return EvalView(self.size)

    def plan(self, draws: Draws, widths: Ints, heights: Ints) -> Plan:
        zeros = np.zeros(len(widths), np.int64)
        whole = plan.place(self.size, self.size, zeros, zeros, flips=draws.coin("flip", self.flip))
        view = ViewPlan(self.size, plan.random_boxes(draws, widths, heights, self.scale), self.size, whole)

        rng = np.random.default_rng([draws.seed, draws.epoch, draws.ids[0]])
        share, box = 1.0, None
        if rng.random() < self.mix and (share := rng.beta(0.8, 0.8)) and rng.random() < 0.5:
            reach = int(self.size * np.sqrt(rng.random())) // 2
            box = [
                slice(max(at - reach, 0), min(at + reach, self.size))
                for at in rng.integers(self.size, size=2).tolist()
            ]
            share = 1 - np.prod([side.stop - side.start for side in box]) / self.size**2
        finish = partial(self._finish, draws, int(rng.integers(2**62)), float(share), box)
        partners = np.arange(len(zeros))[::-1].copy() if share < 1 else np.arange(len(zeros))
        return Plan({"image": view}, {"share": np.full(len(zeros), share, np.float32)}, finish, partners)

    def _finish(
        self,
        draws: Draws,
        seed: int,
        share: float,
        box: list[slice] | None,
        views: dict[str, Tensor],
        upload: Upload,
    ) -> dict[str, Tensor]:
        images = views["image"].movedim(1, -1)
        for layer in (draws.within(f"layer{number}") for number in range(self.operations)):
            names = np.where(
                layer.coin("apply", 0.5), layer.integers("which", 0, len(randaugment.OPERATIONS) - 1), -1
            )
            # Box and Muller's way to a normal draw.
            noise = np.sqrt(-2 * np.log1p(-layer.uniform("radius", 0, 1))) * np.cos(
                layer.uniform("angle", 0, 2 * np.pi)
            )
            strengths = (
                (self.magnitude + 0.5 * noise).clip(0, 10) / 10 * np.where(layer.coin("sign", 0.5), 1, -1)
            )
            randaugment.apply(images, names, strengths, upload)
        self._erase(images, draws.within("erase"), seed, upload)
        if box:
            _mix(images[:, box[0], box[1]], 1.0)
        elif share < 1:
            _mix(images, 1 - share)
        return views

    def _erase(self, images: Tensor, draws: Draws, seed: int, upload: Upload) -> None:
        """Noise over 2% to a third of the image, in a box with sides in a ratio of up to 10 to 3."""
        if not len(erased := np.flatnonzero(draws.coin("erase", self.erase))):
            return
        area, ratio = (
            draws.uniform("area", 0.02, 1 / 3),
            np.exp(draws.uniform("ratio", np.log(0.3), -np.log(0.3))),
        )
        sides = np.rint(self.size * np.sqrt([area * ratio, area / ratio]).T).clip(1, self.size - 1)
        starts = np.floor(draws.uniform("corner", 0, 1, 2) * (self.size - sides + 1))
        offsets = np.arange(self.size) - starts[:, :, None]
        inside = (offsets >= 0) & (offsets < sides[:, :, None])
        noise = upload(np.random.default_rng(seed).standard_normal((self.size, self.size, 3), np.float32))

        def with_noise(some: Tensor, rows: Ints) -> Tensor:
            down, across = upload(inside[rows]).float().unbind(1)
            return some.lerp_(noise, down[:, :, None, None] * torch.stack([across[:, None]] * 3, -1))

        update(images, erased, with_noise, upload)


def _mix(images: Tensor, weight: float) -> None:
    """Moves each image, in place, `weight` of the way to the one as far from the other end of the batch."""
    count = len(images)
    for rows in parts(images, count // 2):
        front, back = images[rows], images[count - rows.stop : count - rows.start]
        from_front, from_back = front.flip(0), back.flip(0)
        front.lerp_(from_back, weight)
        back.lerp_(from_front, weight)
