"""The `dali` backend: nvJPEG decode, crop and resize on the GPU, or the same graph on the CPU."""

from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.types import DALIDataType, DALIImageType, DALIInterpType
from torch import Tensor

from ..plan import Ints
from .base import DeviceBackend, Request


def build_graph(sides: list[int], batch_size: int, threads: int, device: torch.device) -> Pipeline:
    """Inputs "jpegs", and "start0", "end0", ... as (y, x). The two devices' graphs differ in nothing else."""
    on_gpu = device.type == "cuda"
    # The loader prefetches, so DALI runs one call at a time and holds no batch back.
    graph = Pipeline(batch_size, threads, device.index if on_gpu else None, prefetch_queue_depth=1)
    with graph:
        images = fn.decoders.image(
            fn.external_source(name="jpegs", dtype=DALIDataType.UINT8, ndim=1),
            device="mixed" if on_gpu else "cpu",
            output_type=DALIImageType.RGB,
            adjust_orientation=False,  # the index's reading of EXIF is applied to every backend alike
            jpeg_fancy_upsampling=True,  # the CPU's way, and not the GPU's default
            affine=False,  # pinned threads would pile up on the same cores for every rank
        )
        canvases = [
            fn.resize(
                images,
                size=[side, side],
                roi_start=fn.external_source(name=f"start{view}", dtype=DALIDataType.FLOAT, ndim=1),
                roi_end=fn.external_source(name=f"end{view}", dtype=DALIDataType.FLOAT, ndim=1),
                interp_type=DALIInterpType.INTERP_LINEAR,
                antialias=True,
            )
            for view, side in enumerate(sides)
        ]
        graph.set_outputs(*canvases)
    graph.build()
    return graph


class DaliBackend(DeviceBackend):
    _graph: Pipeline | None = None
    _built_for: tuple[list[int], int] = ([], 0)

    def decode_together(self, request: Request, rows: Ints) -> list[Tensor]:
        device = self.stream.device
        graph, self._graph = self._graph, None  # a graph that has failed cannot run again
        if graph is None or self._built_for[0] != request.sides or self._built_for[1] < len(request.ids):
            graph = build_graph(request.sides, len(request.ids), self.workers.threads, device)
            self._built_for = request.sides, len(request.ids)

        inputs: dict[str, Any] = {"jpegs": [np.frombuffer(request.blobs[row], np.uint8) for row in rows]}
        for view in range(len(request.sides)):
            boxes = request.boxes[rows, view]
            inputs[f"start{view}"] = np.ascontiguousarray(boxes[:, [1, 0]], np.float32)
            inputs[f"end{view}"] = np.ascontiguousarray(boxes[:, [3, 2]], np.float32)
        try:
            outputs = graph.run(**inputs)  # without a stream, it returns when the outputs are complete
        except (RuntimeError, ValueError, IndexError) as error:  # an operator's C++ exception keeps its kind
            # The cause comes last, after a traceback of the graph's definition.
            raise RuntimeError(str(error).rpartition("encountered:")[2].strip()) from error

        canvases = [self.stream.empty((len(rows), side, side, 3)) for side in request.sides]
        for output, canvas in zip(outputs, canvases, strict=True):
            self.stream.copy_from_dali(output, canvas)
        self._graph = graph
        return canvases

    def close(self) -> None:
        self._graph = None
