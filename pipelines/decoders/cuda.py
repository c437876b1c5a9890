"""The `cuda` backend: batched nvJPEG through torchvision, then one Triton launch for each view."""

import warnings

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg

from ..plan import Ints
from .base import DeviceBackend, Request

BLOCK = 1024

warnings.filterwarnings("ignore", "The image decoding and encoding capabilities", DeprecationWarning)


@triton.jit
def _taps(
    low: tl.tensor, high: tl.tensor, position: tl.tensor, SIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first source pixel under the triangle filter, the filter's centre, its radius and its taps."""
    step = (high - low) / SIDE
    centre, radius = low + (position.to(tl.float32) + 0.5) * step, tl.maximum(step, 1.0)
    return tl.floor(centre - radius + 0.5).to(tl.int32), centre, radius, tl.ceil(2.0 * radius).to(tl.int32)


@triton.jit
def _weight(at: tl.tensor, centre: tl.tensor, radius: tl.tensor, limit: tl.tensor) -> tl.tensor:
    weight = tl.maximum(1.0 - tl.abs(at.to(tl.float32) + 0.5 - centre) / radius, 0.0)
    return tl.where((at >= 0) & (at < limit), weight, 0.0)


@triton.jit
def resize_kernel(
    pixels: tl.tensor,
    layout: tl.tensor,
    boxes: tl.tensor,
    out: tl.tensor,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`pixels` holds planar images end to end, and `layout` each one's (offset, width, height)."""
    image = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = index < SIDE * SIDE
    source = pixels + tl.load(layout + 3 * image)
    width, height = tl.load(layout + 3 * image + 1), tl.load(layout + 3 * image + 2)
    box = boxes + 4 * image
    left, centre_x, radius_x, columns = _taps(tl.load(box), tl.load(box + 2), index % SIDE, SIDE)
    top, centre_y, radius_y, rows = _taps(tl.load(box + 1), tl.load(box + 3), index // SIDE, SIDE)

    total = tl.zeros((BLOCK,), tl.float32)
    r, g, b = total, total, total
    tap = tl.zeros((), tl.int32)
    while tap < rows * columns:
        y, x = top + tap // columns, left + tap % columns
        weight = _weight(y, centre_y, radius_y, height) * _weight(x, centre_x, radius_x, width)
        at, used = source + y * width + x, inside & (weight > 0)
        r += weight * tl.load(at, mask=used, other=0).to(tl.float32)
        g += weight * tl.load(at + width * height, mask=used, other=0).to(tl.float32)
        b += weight * tl.load(at + 2 * width * height, mask=used, other=0).to(tl.float32)
        total += weight
        tap += 1
    target, scale = out + (image * (SIDE * SIDE) + index) * 3, 1.0 / tl.maximum(total, 1e-9)
    tl.store(target, (r * scale + 0.5).to(tl.uint8), mask=inside)
    tl.store(target + 1, (g * scale + 0.5).to(tl.uint8), mask=inside)
    tl.store(target + 2, (b * scale + 0.5).to(tl.uint8), mask=inside)


class CudaBackend(DeviceBackend):
    def decode_together(self, request: Request, rows: Ints) -> list[Tensor]:
        stream, sizes = self.stream, request.sizes[rows]
        files = [torch.frombuffer(bytearray(request.blobs[row]), dtype=torch.uint8) for row in rows]
        images = stream.isolated(lambda: decode_jpeg(files, ImageReadMode.RGB, stream.device))
        if [[image.shape[2], image.shape[1]] for image in images] != sizes.tolist():
            raise RuntimeError("nvJPEG and the index disagree on an image's size.")
        pixels = torch.cat([image.flatten() for image in images])
        lengths = 3 * sizes.prod(axis=1)
        layout = stream.upload(np.column_stack([np.cumsum(lengths) - lengths, sizes]))
        canvases = [stream.empty((len(rows), side, side, 3)) for side in request.sides]
        for view, (side, canvas) in enumerate(zip(request.sides, canvases, strict=True)):
            boxes = stream.upload(np.ascontiguousarray(request.boxes[rows, view], np.float32))
            resize_kernel[len(rows), triton.cdiv(side * side, BLOCK)](
                pixels, layout, boxes, canvas, SIDE=side, BLOCK=BLOCK
            )
        return canvases
