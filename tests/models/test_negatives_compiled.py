"""Inductor takes arithmetic on an `arange` for an index, and a GPU kernel's indices are int32."""

import re

import pytest
import torch

from ninefold.models.negatives import own_negatives, shared_negatives


class Lowered(BaseException):
    pass


def test_no_large_product_becomes_an_index(monkeypatch):
    indices = []

    def collect(scheduler):
        for node in (part for fused in scheduler.nodes for part in fused.get_nodes()):
            indices.extend(map(str, node._body.indexing_exprs.values()))
        raise Lowered

    def draw(key, ids):
        own = own_negatives(key, ids, 2, 1_281_167, 32_000)
        # On a GPU a long reduction is split like this, which multiplies an index's constants again.
        return shared_negatives(key, 1_281_167, 32_000), own.view(2, 32, 4, 8000).sum(-1)

    monkeypatch.setattr("torch._inductor.scheduler.Scheduler.codegen", collect)
    with pytest.raises(Lowered):
        torch.compile(draw, dynamic=False)(torch.tensor(5), torch.arange(32))
    assert indices and not [index for index in indices if re.search(r"\d{7,}\*", index)]
