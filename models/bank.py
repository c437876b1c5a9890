"""The memory bank: one unit-length row for each training image, addressed by sample id."""

import torch
from torch import Tensor, nn


def unit(vectors: Tensor) -> Tensor:
    """Rows scaled to length 1, in at least float32, where the epsilon does not round to zero."""
    return nn.functional.normalize(vectors.to(torch.promote_types(vectors.dtype, torch.float32)), dim=-1)


class Bank(nn.Module):
    rows: Tensor  # (samples, size) float32
    log_z: Tensor  # the logarithm of the constant normaliser, for the loss that has one

    def __init__(self, samples: int, size: int) -> None:
        super().__init__()
        rows = torch.empty(samples, size).uniform_(-1, 1)
        self.register_buffer("rows", rows.div_(rows.norm(dim=1, keepdim=True)))
        self.register_buffer("log_z", torch.zeros(()))

    @torch.no_grad()
    def update(self, ids: Tensor, embeddings: Tensor, valid: Tensor, momentum: float) -> None:
        """Moves each valid id's row towards its unit embedding. If an id comes twice, its last valid one wins."""
        old = self.rows.index_select(0, ids)
        blend = momentum * old + (1 - momentum) * embeddings
        length = blend.norm(dim=1, keepdim=True)
        usable = valid[:, None] & length.isfinite() & (length > 1e-6)
        # Twins all write the winner's value, so the order of the writes cannot matter.
        standing = (ids[:, None] == ids) * (1 + usable.T * torch.arange(1, len(ids) + 1, device=ids.device))
        self.rows.index_copy_(
            0, ids, torch.where(usable, blend / length, old).index_select(0, standing.argmax(1))
        )
