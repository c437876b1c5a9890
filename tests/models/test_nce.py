"""The losses against the papers' formulas, written out plainly in float64."""

import math

import pytest
import torch

from ninefold.models import nce, unit
from ninefold.models.negatives import own_negatives, shared_negatives, step_key

SAMPLES, TAU, Z = 600, 0.07, 1300.0


def plain(name, query, rows, own, negatives):
    positive, others = torch.exp(query @ rows[own] / TAU), torch.exp(rows[negatives] @ query / TAU)
    if name == "constant":
        noise = len(negatives) / len(rows)
        return (
            -torch.log(positive / Z / (positive / Z + noise)) - torch.log(noise / (others / Z + noise)).sum()
        )

    def h(score):
        return score / (score + others.sum())

    return -torch.log(h(positive)) - (torch.log(1 - h(others)).sum() if name == "paper" else 0)


def ours(name, outputs, ids, rows, negatives):
    logits = nce.logits(unit(outputs), ids, rows, negatives, TAU, mask_own=name != "constant")
    if name == "constant":
        return nce.constant_nce(*logits, torch.tensor(math.log(Z)), len(rows))
    return nce.paper_nce(*logits) if name == "paper" else nce.info_nce(*logits)


# With 8 negatives a sample they are gathered; with 90 the whole bank is scored.
@pytest.mark.parametrize("shape", [(90,), (2, 5, 8), (2, 5, 90)])
@pytest.mark.parametrize("name", ["paper", "constant", "infonce"])
@pytest.mark.parametrize("autocast", [False, True])
def test_loss_and_gradient_match_float64(name, shape, autocast):
    torch.manual_seed(0)
    rows, ids, negatives = (
        unit(torch.randn(SAMPLES, 16)),
        torch.tensor([3, 77, 5, 599, 0]),
        torch.randint(SAMPLES, shape),
    )
    negatives[..., 0] = 77
    outputs = (rows[ids] + 0.3 * torch.randn(2, 5, 16)).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        losses = ours(name, outputs, ids, rows, negatives)
    losses.sum().backward()

    wide = outputs.detach().double().requires_grad_()
    expected = torch.zeros(2, 5, dtype=torch.float64)
    for term in range(2):
        for i, own in enumerate(ids):
            mine = negatives.expand(2, 5, -1)[term, i]
            query = wide[term, i] / wide[term, i].norm()
            expected[term, i] = plain(
                name, query, rows.double(), own, mine if name == "constant" else mine[mine != own]
            )
    expected.sum().backward()
    torch.testing.assert_close(losses.double(), expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(outputs.grad.double(), wide.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["paper", "constant", "infonce"])
def test_a_zero_embedding_whose_only_negative_is_itself_stays_finite(name):
    outputs = torch.zeros(2, 2, 4, dtype=torch.bfloat16, requires_grad=True)
    losses = ours(name, outputs, torch.tensor([0, 1]), torch.eye(2, 4), torch.tensor([1]))
    losses.sum().backward()
    assert losses.isfinite().all() and outputs.grad.isfinite().all()


def key(step, seed=0):
    return step_key(seed, torch.tensor(step))


@pytest.mark.parametrize(
    ("samples", "count"), [(2, 1), (50, 49), (50, 30), (1_281_167, 32_000), (10**8, 32_000)]
)
def test_shared_negatives_are_distinct_rows(samples, count):
    rows = shared_negatives(key(4), samples, count)
    assert len(rows.unique()) == count and rows.min() >= 0 and rows.max() < samples


def test_negatives_are_uniform_and_follow_seed_and_step():
    shared = torch.stack([shared_negatives(key(step), 50, 30) for step in range(1000)])
    assert (shared.flatten().bincount() - 600).abs().max() < 60
    assert torch.equal(shared[7], shared_negatives(key(7), 50, 30))
    assert not torch.equal(
        shared_negatives(key(0, seed=1), 5000, 30), shared_negatives(key(1, seed=0), 5000, 30)
    )

    own = own_negatives(key(3), torch.arange(40), 2, 100, 500)
    assert ((own.flatten().bincount() - 400) ** 2 / 400).sum() < 150  # chi-squared with 99 degrees of freedom
    assert len(own.flatten(0, 1).unique(dim=0)) == 80
    assert torch.equal(own_negatives(key(3), torch.tensor([9]), 2, 100, 500)[:, 0], own[:, 9])


@pytest.mark.gpu
def test_compiled_for_a_gpu_negatives_are_the_same_at_imagenets_size():
    def draw(step):
        start, ids = step_key(0, step), torch.arange(1_281_160, 1_281_167, device=step.device)
        return shared_negatives(start, 1_281_167, 32_000), own_negatives(start, ids, 2, 1_281_167, 32_000)

    step = torch.tensor(900_000)
    torch.testing.assert_close(
        torch.compile(draw)(step.cuda()), draw(step), rtol=0, atol=0, check_device=False
    )
