"""What a backend is asked, and what the backends that decode on the device have in common."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import OutOfMemoryError, Tensor

from ...shards import Dataset, Kind
from ..plan import Floats, Ints
from ..settings import LoaderSettings
from ..streams import HostStream
from ..workers import Workers

log = logging.getLogger("ninefold")

# Device decoders work at full size. This bounds what one call holds (3 bytes a pixel, and a copy).
PIXELS_AT_ONCE = 256_000_000


@dataclass(frozen=True)
class Request:
    """One batch's crops. Sizes and boxes are of the pixels as stored, before any EXIF rotation."""

    ids: Ints
    blobs: list[bytes]
    sizes: Ints  # (B, 2): width, height
    boxes: Floats  # (B, views, 4): left, top, right, bottom
    sides: list[int]  # of each view's canvas
    reductions: Ints  # (B,): 1, 2, 4 or 8, the most that a JPEG may be shrunk while it is decoded
    doubtful: NDArray[np.bool_]  # (B,): found bad before

    @cached_property
    def rows_needed(self) -> Ints:
        """(B,): how far down the crops reach, with the resize's filter and the decoder's smoothing of chroma."""
        tops, bottoms = self.boxes[..., 1], self.boxes[..., 3]
        reach = (bottoms + (bottoms - tops) / self.sides / 2).max(axis=1) + 3 * self.reductions
        return np.minimum(8 * np.ceil(reach / 8).astype(np.int64), self.sizes[:, 1])


class Backend:
    """Turns the images that it can take into canvases. Pillow does the rest, and judges what is bad."""

    lossy = False  # it holds less than the source's pixels
    reads_shards = True  # `read` gives the files' own bytes

    def __init__(
        self, dataset: Dataset, settings: LoaderSettings, stream: HostStream, workers: Workers
    ) -> None:
        self.dataset, self.settings, self.stream, self.workers = dataset, settings, stream, workers

    def read(self, ids: Ints) -> list[bytes]:
        return self.dataset.read(ids.tolist())

    def decode(self, request: Request) -> tuple[list[Tensor], NDArray[np.bool_]]:
        """Each view's canvases (B, side, side, 3) uint8, on host or device, and which rows are filled."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class DeviceBackend(Backend):
    """Decodes many JPEGs in one call, which fails as a whole."""

    _refused = 0

    def decode_together(self, request: Request, rows: Ints) -> list[Tensor]:
        """Each view's canvases (len(rows), side, side, 3), on the device."""
        raise NotImplementedError

    def decode(self, request: Request) -> tuple[list[Tensor], NDArray[np.bool_]]:
        canvases = [self.stream.empty((len(request.ids), side, side, 3)) for side in request.sides]
        done = np.zeros(len(request.ids), bool)
        taken = (self.dataset.kinds[request.ids] == Kind.JPEG) & ~request.doubtful
        for rows in _groups(np.flatnonzero(taken), request.sizes):
            try:
                decoded = self.decode_together(request, rows)
            except OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._refused += 1
                if self._refused in (1, 10, 100, 1000):
                    message = "The device decoder refused a batch (%d so far), so the CPU decodes it. %s"
                    log.warning(message, self._refused, _gist(error))
                continue
            done[rows] = True
            if len(rows) == len(done):
                return decoded, done
            for canvas, part in zip(canvases, decoded, strict=True):
                canvas.index_copy_(0, self.stream.upload(rows), part)
        return canvases, done


def _groups(rows: Ints, sizes: Ints) -> Iterator[Ints]:
    group = np.cumsum(sizes[rows].prod(axis=1)) // PIXELS_AT_ONCE
    return (rows[group == number] for number in np.unique(group))


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
