"""SimCLR (Chen et al., 2020), added from outside the package. This script is `ninefold` with one more method.

python examples/simclr.py pretrain examples/simclr.toml --data photos/ --out runs/simclr
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ninefold.cli import main
from ninefold.models import Trunk, unit
from ninefold.pipelines import Batch, CropViews, Views
from ninefold.train import Context, Method, MethodSettings, Outcome, register


@dataclass(frozen=True, kw_only=True)
class SimClrSettings(MethodSettings):
    views: ClassVar[type[Views]] = CropViews

    name: str = "simclr"
    temperature: float = 0.2

    def build(self, context: Context) -> "SimClr":
        return SimClr(context.trunk, self.temperature)


class Network(nn.Module):
    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = nn.Sequential(nn.Linear(trunk.width, 512), nn.ReLU(), nn.Linear(512, 128))

    def forward(self, views: dict[str, Tensor]) -> Tensor:
        """(2B, 128): the first crops, then the second."""
        return self.head(self.trunk(torch.cat([views["crop0"], views["crop1"]])))


class SimClr(Method):
    def __init__(self, trunk: Trunk, temperature: float) -> None:
        super().__init__(trunk, Network(trunk))
        self.temperature = temperature

    def loss(self, outputs: Tensor, batch: Batch, step: Tensor) -> Outcome:
        """Each crop must find its twin among the micro-batch's other crops."""
        embeddings, place = unit(outputs), torch.arange(len(outputs), device=outputs.device)
        hidden = (place == place[:, None]) | ~batch.valid.repeat(2)  # itself, and bad samples
        logits = (embeddings @ embeddings.T / self.temperature).masked_fill(hidden, -1e4)
        twins = place.roll(len(batch))
        losses = nn.functional.cross_entropy(logits, twins, reduction="none").view(2, -1).mean(0)
        correct = (logits.argmax(1) == twins).view(2, -1).float().mean(0)
        return Outcome(losses * batch.valid, batch.valid, embeddings[: len(batch)].detach(), correct)

    def chance(self, batch_size: int) -> float:
        return 1 / (2 * batch_size - 1)


register(SimClrSettings)

if __name__ == "__main__":
    main()
