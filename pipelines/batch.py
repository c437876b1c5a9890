"""What a loader yields."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Every tensor is on the loader's device, and its first axis is the sample."""

    ids: Tensor  # int64: rows of the index and of the bank
    labels: Tensor  # int64, -1 where there is none
    valid: Tensor  # bool: false for a bad sample, whose pixels are borrowed from a neighbour
    views: dict[str, Tensor]  # normalised, channels last in memory
    targets: dict[str, Tensor]  # what a pretext task predicts

    def __len__(self) -> int:
        return len(self.ids)

    def tensors(self) -> list[Tensor]:
        return [self.ids, self.labels, self.valid, *self.views.values(), *self.targets.values()]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        views, targets = (
            {name: change(x) for name, x in group.items()} for group in (self.views, self.targets)
        )
        return Batch(change(self.ids), change(self.labels), change(self.valid), views, targets)

    def split(self, most: int) -> list["Batch"]:
        """The fewest parts of at most `most` samples, as even in size as can be. They share our memory."""
        count = -(-len(self) // most)
        return [self.map(lambda x, part=part: x.tensor_split(count)[part]) for part in range(count)]  # type: ignore[misc]
