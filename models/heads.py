"""Heads: from a trunk's pooled features to an embedding, not yet of unit length."""

from torch import Tensor, nn


def projection(width: int, size: int, hidden: int) -> nn.Module:
    """One linear layer or, given a `hidden` width, two with a ReLU between."""
    if not hidden:
        return nn.Linear(width, size)
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, size))


def standardised(head: nn.Module, size: int) -> nn.Module:
    """The head, with each output at zero mean and unit variance over the batch."""
    return nn.Sequential(head, nn.BatchNorm1d(size, affine=False))


class TileHead(nn.Module):
    """PIRL's g: one projection shared by the tiles, then a linear layer over all of them in their order."""

    def __init__(self, width: int, size: int, hidden: int, tiles: int) -> None:
        super().__init__()
        joined = nn.ReLU() if hidden and tiles > 1 else nn.Identity()
        self.each = nn.Sequential(projection(width, size, hidden), joined)
        self.together = nn.Linear(tiles * size, size) if tiles > 1 else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        """(B, tiles, width) -> (B, size)"""
        return self.together(self.each(features).flatten(1))
