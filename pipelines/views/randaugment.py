"""RandAugment as DeiT uses it (timm's `rand-m9-mstd0.5-inc1`), for a batch on the device.

The host sorts the batch's rows by operation, so each runs once a layer, on the images that drew it.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample
from torchvision.transforms.v2 import functional as F

from .. import plan
from ..plan import Floats, Ints, Upload


def _blend(images: Tensor, other: Tensor | float, strength: Tensor) -> Tensor:
    return other + (1 + 0.9 * strength) * (images - other)


def _bytes(operation: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda images, _: operation(images.byte()).float()


def _posterise(images: Tensor, strength: Tensor) -> Tensor:
    spacing = 2 ** (4 + (4 * strength.abs()).floor())
    return (images / spacing).floor() * spacing


# On whole grey levels (N, 3, H, W), at strengths (N, 1, 1, 1) from -1 to 1.
COLOUR: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "autocontrast": _bytes(F.autocontrast),
    "equalise": _bytes(F.equalize),
    "invert": lambda x, _: 255 - x,
    "posterise": _posterise,
    "solarise": lambda x, s: torch.where(x >= 256 - (256 * s.abs()).floor(), 255 - x, x),
    "solarise-add": lambda x, s: torch.where(x < 128, x + (110 * s.abs()).floor(), x),
    "colour": lambda x, s: _blend(x, F.rgb_to_grayscale(x), s),
    "contrast": lambda x, s: _blend(x, F.rgb_to_grayscale(x).mean((1, 2, 3), keepdim=True), s),
    "brightness": lambda x, s: _blend(x, 0.0, s),
    "sharpness": lambda x, s: _blend(x, _smooth(x), s),
}
GEOMETRIC = ("rotate", "shear-x", "shear-y", "translate-x", "translate-y")
OPERATIONS = (*COLOUR, *GEOMETRIC)


def _smooth(images: Tensor) -> Tensor:
    """Pillow's SMOOTH filter, which keeps the border."""
    smooth = images.clone()
    smooth[..., 1:-1, 1:-1] = (
        9 * torch.nn.functional.avg_pool2d(images, 3, 1) + 4 * images[..., 1:-1, 1:-1]
    ) / 13
    return smooth


def _matrices(names: Ints, strengths: Floats) -> Floats:
    """(N, 2, 3): from an output's place to its source's, both from -1 to 1. Shears hold the top left."""
    angle, shear_x, shear_y, move_x, move_y = ((names == number) * strengths for number in range(5))
    cos, sin = np.cos(np.radians(30 * angle)), np.sin(np.radians(30 * angle))
    rows = (
        [cos, 0.3 * shear_x - sin, 0.3 * shear_x + 0.9 * move_x],
        [sin + 0.3 * shear_y, cos, 0.3 * shear_y + 0.9 * move_y],
    )
    return np.array(rows).transpose(2, 0, 1)


def apply(images: Tensor, operations: Ints, strengths: Floats, upload: Upload) -> None:
    """One layer, in place on normalised images. `operations` (B,) index `OPERATIONS`, or are -1 for none."""
    mean, deviation = upload(np.array([plan.MEAN, plan.STD], np.float32) * 255)[..., None, None]
    for number in np.unique(operations[operations >= 0].clip(max=len(COLOUR))):
        rows = np.flatnonzero(operations.clip(max=len(COLOUR)) == number)
        some = images.index_select(0, chosen := upload(rows))
        if number < len(COLOUR):
            strength = upload(strengths[rows].astype(np.float32))[:, None, None, None]
            levels = COLOUR[OPERATIONS[number]]((some * deviation + mean).round_().clamp_(0, 255), strength)
            some = (levels.clamp_(0, 255) - mean) / deviation
        else:
            matrices = upload(_matrices(operations[rows] - len(COLOUR), strengths[rows]).astype(np.float32))
            # Zeros come in at the edges, and normalised, they are the mean colour that DeiT fills with.
            some = grid_sample(some, affine_grid(matrices, list(some.shape), False), align_corners=False)
        images.index_copy_(0, chosen, some)
