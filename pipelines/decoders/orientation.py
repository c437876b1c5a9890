"""EXIF orientation, applied to a crop's box and its small canvas rather than to the whole image."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...shards import Dataset, Kind
from ..plan import Floats, Ints

# By EXIF value: stored pixels become upright when transposed, then mirrored across, then down.
_TRANSPOSED = np.array([0, 0, 0, 0, 0, 1, 1, 1, 1], bool)
_ACROSS = np.array([0, 0, 1, 1, 0, 0, 1, 1, 0], bool)
_DOWN = np.array([0, 0, 0, 1, 1, 0, 0, 1, 1], bool)


def stored_orientations(dataset: Dataset, ids: Ints) -> Ints:
    """Only JPEGs reach a backend as stored; all else comes upright from Pillow."""
    return np.where(dataset.kinds[ids] == Kind.JPEG, dataset.orientations[ids], 1).astype(np.int64)


def stored_geometry(sizes: Ints, boxes: Floats, orientations: Ints) -> tuple[Ints, Floats]:
    """Upright `sizes` (B, 2) and `boxes` (B, views, 4), as they lie in the stored pixels."""
    mirrored = np.stack([_ACROSS[orientations], _DOWN[orientations]] * 2, 1)[:, None]
    boxes = np.where(mirrored, np.tile(sizes, 2)[:, None] - boxes[..., [2, 3, 0, 1]], boxes)
    swap = _TRANSPOSED[orientations][:, None]
    return np.where(swap, sizes[:, ::-1], sizes), np.where(swap[:, None], boxes[..., [1, 0, 3, 2]], boxes)


def _mirrors(orientation: int) -> list[int]:
    return [axis for axis, table in ((-2, _ACROSS), (-3, _DOWN)) if table[orientation]]


def upright(canvases: Tensor, orientation: int) -> Tensor:
    """(N, S, S, 3), as stored -> upright."""
    return (canvases.transpose(1, 2) if _TRANSPOSED[orientation] else canvases).flip(_mirrors(orientation))


def as_stored(image: NDArray[np.uint8], orientation: int) -> NDArray[np.uint8]:
    """(H, W, 3), upright -> as stored."""
    image = np.flip(image, tuple(_mirrors(orientation)))
    return image.swapaxes(0, 1) if _TRANSPOSED[orientation] else image
