"""RotNet (Gidaris, Singh and Komodakis, 2018): tell by how many quarter turns an image has been rotated."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ...pipelines import Batch, RotationViews, Views
from .base import Classifier, Context, Headed, MethodSettings


@dataclass(frozen=True, kw_only=True)
class RotNetSettings(MethodSettings):
    views: ClassVar[type[Views]] = RotationViews

    name: str = "rotnet"

    def build(self, context: Context) -> "RotNet":
        return RotNet(context.trunk, Headed(context.trunk, nn.Linear(context.trunk.width, 4), "turns"), 4)


class RotNet(Classifier):
    def answers(self, batch: Batch) -> Tensor:
        return torch.arange(4, device=batch.ids.device).expand(len(batch), 4)
