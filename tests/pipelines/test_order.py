import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninefold.pipelines.order import Order, permute
from ninefold.pipelines.window import WindowOrder
from ninefold.shards import NinefoldError

quick = settings(max_examples=60, derandomize=True, deadline=None)


def whole_epoch(order, epoch=0):
    return np.concatenate([order.ids(epoch, batch) for batch in range(len(order))])


@quick
@given(st.integers(1, 3000), st.integers(0, 2**62))
def test_permute_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))


def test_permute_needs_no_table_at_100_million():
    ids = permute(np.arange(50_000_000, 50_004_096), 100_000_000, 0)
    assert len(set(ids)) == 4096 and ids.min() < 10**6 and 99 * 10**6 < ids.max() < 10**8


@quick
@given(st.integers(1, 400), st.integers(1, 9), st.integers(1, 5), st.booleans())
def test_ranks_split_the_same_batches_whatever_their_number(samples, each, ranks, drop_last):
    common = {"samples": samples, "batch_size": each * ranks, "seed": 1, "shuffle": True}
    common["drop_last"] = drop_last and each * ranks <= samples
    one, parts = Order(**common), [Order(**common, rank=r, world_size=ranks) for r in range(ranks)]
    for batch in range(len(one)):
        assert np.array_equal(np.concatenate([part.ids(3, batch) for part in parts]), one.ids(3, batch))
    assert len(set(seen := whole_epoch(one, 3))) == len(seen) == samples - one.dropped


def test_sorted_classes_mix_as_under_a_uniform_shuffle():
    order = Order(samples=20_000, batch_size=100, seed=0, shuffle=True, drop_last=True)
    classes = [len(set(order.ids(0, batch) // 200)) for batch in range(len(order))]
    assert np.mean(classes) == pytest.approx(100 * (1 - 0.99**100), abs=1)


def test_every_sample_is_as_likely_in_every_place():
    places = permute(np.tile(np.arange(10), 20_000), 10, 0, salt=np.arange(20_000).repeat(10)).reshape(-1, 10)
    counts = np.array([np.bincount(column, minlength=10) for column in places.T])
    assert ((counts - 2000) ** 2 / 2000).sum() < 135  # 90 is expected, give or take 14


def test_seed_and_epoch_do_not_stand_in_for_each_other():
    def order(seed):
        return Order(samples=99, batch_size=9, seed=seed, shuffle=True, drop_last=True)

    assert not np.array_equal(whole_epoch(order(0), 1), whole_epoch(order(1), 0))


@pytest.mark.parametrize(("batch", "ranks", "cause"), [(20, 1, "only 10 samples"), (5, 2, "multiple of 2")])
def test_impossible_batches_are_refused(batch, ranks, cause):
    with pytest.raises(NinefoldError, match=cause):
        Order(samples=10, batch_size=batch, seed=0, shuffle=True, drop_last=True, world_size=ranks)


def windowed(sizes, **options):
    starts = np.cumsum([0, *sizes])
    return WindowOrder(
        samples=int(starts[-1]), starts=starts, seed=5, shuffle=True, drop_last=True, **options
    )


@quick
@given(
    st.lists(st.integers(0, 40), max_size=20), st.sampled_from([2, 4]), st.integers(1, 3), st.integers(1, 5)
)
def test_window_order_sees_each_sample_once_on_any_number_of_ranks(sizes, lanes, each, window):
    common = {"sizes": [12, *sizes], "batch_size": lanes * each, "lanes": lanes, "window": window}
    one, parts = windowed(**common), [windowed(**common, rank=rank, world_size=2) for rank in range(2)]
    seen = whole_epoch(one, 1)
    assert len(set(seen)) == len(seen) == one.samples - one.dropped
    assert {*seen, *one.ids_from(1, one.samples - one.batch_size)} == set(range(one.samples))
    for batch in range(len(one)):
        assert np.array_equal(np.concatenate([part.ids(1, batch) for part in parts]), one.ids(1, batch))
        for part in parts:
            touched = part.starts.searchsorted(part.ids(1, batch), "right") - 1
            assert set(touched) <= set(part.shards_in(1, part.window_of(batch)))


def test_window_order_reads_each_shard_about_once_and_a_few_at_a_time():
    reads = 0
    for rank in range(4):
        order = windowed([50] * 256, batch_size=64, lanes=8, window=4, rank=rank, world_size=4)
        windows = [order.shards_in(0, number) for number in range(order.window_of(len(order) - 1) + 1)]
        assert max(map(len, windows)) <= 2 * (4 + 1)
        reads += len({shard for shards in windows for shard in shards})
        assert order.shards_in(0, len(windows)) == order.shards_in(1, 0) != windows[0]
    assert 256 <= reads <= 256 + 4
