"""What the training loop needs of a method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..models import Trunk
from ..pipelines import Batch, Loader
from .ranks import Ranks


@dataclass(frozen=True)
class Outcome:
    """Of one micro-batch."""

    losses: Tensor  # (B,), zero where a sample is not counted
    counted: Tensor  # (B,) bool: neither a bad sample nor a non-finite embedding
    embeddings: Tensor  # (B, D), of unit length and without gradient


class Method(ABC):
    """Views + heads + loss. `loss` and `remember` are part of the step, so they never wait for the device."""

    trunk: Trunk
    network: nn.Module  # the trunk and heads, called with `batch.views`: what is optimised and synchronised
    memory: nn.Module  # state that is kept equal over ranks without DDP, and saved as a file of its own

    @abstractmethod
    def prepare(self, loader: Loader, ranks: Ranks, micro_batch: int, pretrained: bool) -> None:
        """Called once, before a new run's first step."""

    @abstractmethod
    def loss(self, outputs: Any, batch: Batch, step: Tensor) -> Outcome:
        """`outputs` are the network's, and `step` is a scalar on the device."""

    @abstractmethod
    def remember(self, ids: Tensor, embeddings: Tensor, counted: Tensor) -> None:
        """Called after each step with the whole global batch, the same on every rank."""
