"""The `cpu` backend: libjpeg-turbo and a numba resize, on threads that release the GIL."""

import threading

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from torch import Tensor

from ...shards import Kind
from .base import Backend, Request
from .resize import resize_crop

Pixels = NDArray[np.uint8]
_thread = threading.local()


def scratch(size: int) -> Pixels:
    """This thread's buffer for one decoded image, so that decoding touches no fresh pages."""
    if len(getattr(_thread, "buffer", ())) < size:
        _thread.buffer = np.empty(size, np.uint8)
    return _thread.buffer[:size]


class CpuBackend(Backend):
    def pixels(self, request: Request, row: int) -> tuple[Pixels, float | NDArray[np.float64]] | None:
        """The image (H, W, 3 or 4) and the scale from boxes to its pixels, or None if it takes Pillow."""
        if self.dataset.kinds[request.ids[row]] != Kind.JPEG:
            return None
        reduction = int(request.reductions[row])
        width, height = (-(-side // reduction) for side in request.sizes[row].tolist())
        # Strict: libjpeg's warnings are errors, which leaves every doubtful file to one judge.
        try:
            image = simplejpeg.decode_jpeg(
                request.blobs[row],
                "RGBX",
                min_width=width,
                min_height=height,
                buffer=scratch(width * height * 4),
            )
        except ValueError:
            return None
        return image, 1 / reduction

    def decode(self, request: Request) -> tuple[list[Tensor], NDArray[np.bool_]]:
        canvases = [self.stream.staging((len(request.ids), side, side, 3)) for side in request.sides]
        targets = [canvas.numpy() for canvas in canvases]
        done = np.zeros(len(request.ids), bool)

        def decode_one(row: int) -> None:
            if found := self.pixels(request, row):
                image, scale = found
                for box, target in zip(request.boxes[row] * scale, targets, strict=True):
                    resize_crop(image, box, target[row])
                done[row] = True

        self.workers.each(decode_one, range(len(done)))
        return canvases, done
