import torch

from ninefold.models import Bank, unit


def test_an_update_blends_exactly_the_valid_rows_and_keeps_them_unit():
    torch.manual_seed(0)
    bank = Bank(20, 8)
    before, ids, embeddings = bank.rows.clone(), torch.tensor([4, 9, 2, 11, 15]), unit(torch.randn(5, 8))
    embeddings[3], embeddings[4] = torch.nan, -before[15]  # the last would blend to nothing
    bank.update(ids, embeddings, torch.tensor([True, True, False, True, True]), momentum=0.5)
    assert (bank.rows != before).any(1).nonzero().flatten().tolist() == [4, 9]
    torch.testing.assert_close(
        bank.rows[[4, 9]], torch.nn.functional.normalize(before[[4, 9]] + embeddings[:2])
    )
    for rows in before, bank.rows:
        torch.testing.assert_close(rows.norm(dim=1), torch.ones(20))


def test_of_twins_the_last_valid_one_wins():
    bank = Bank(5, 3)
    bank.update(torch.tensor([1, 1, 1]), torch.eye(3), torch.tensor([True, True, False]), momentum=0)
    assert bank.rows[1].tolist() == [0, 1, 0]
