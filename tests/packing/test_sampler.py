import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from thdpack.packing.format.block import INDEX
from thdpack.packing.sampler import Order, Sampler


def make_sampler(shard_sizes, attention_cost=0, **order):
    index = np.zeros(sum(shard_sizes), dtype=INDEX)
    index["attention_cost"] = attention_cost
    return Sampler(np.cumsum([0, *shard_sizes]), index, Order(**order))


def epoch_of(sampler, epoch):
    steps = sampler.steps_per_epoch
    return [sampler.packs(epoch * steps + step).tolist() for step in range(steps)]


@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=20),
    global_batch=st.integers(1, 12),
    balance_window=st.integers(1, 5),
    shuffle=st.booleans(),
    seed=st.integers(0, 2**64 - 1),
    epoch=st.sampled_from([0, 1, 2**33]),
)
def test_an_epoch_holds_each_pack_once_however_it_is_entered(sizes, epoch, **order):
    costs, owner = np.arange(sum(sizes)) * 7 % 11, np.repeat(np.arange(len(sizes)), sizes)
    sampler = make_sampler(sizes, costs, **order)
    steps = epoch_of(sampler, epoch)
    assert sorted(pack for step in steps for pack in step) == list(range(sum(sizes)))
    assert all(len(step) == order["global_batch"] for step in steps[:-1])
    for number, packs in reversed(list(enumerate(steps, epoch * len(steps)))):
        assert sampler.packs(number).tolist() == packs
        assert set(owner[packs]) <= set(sampler.shards(number, None))


def test_the_order_never_changes():
    """Saved states of every release resume by it."""
    sizes, costs = [3, 3, 3, 3, 3, 2], np.arange(17) * 5 % 17
    steps = [[2, 15, 7, 1], [8, 13, 14, 16], [12, 6, 0, 11], [4, 5, 3, 10], [9]]
    assert epoch_of(make_sampler(sizes, costs, global_batch=4, seed=7), 1) == steps
    windowed = make_sampler(sizes, costs, global_batch=2, seed=7, balance_window=4)
    steps = [[1, 8], [16, 13], [15, 2], [7, 14], [11, 5], [3, 10], [0, 4], [12, 6], [9]]
    assert epoch_of(windowed, 1) == steps


def test_epochs_and_seeds_differ_and_no_shuffle_keeps_the_stored_order():
    orders = [
        str(epoch_of(make_sampler([10] * 9, global_batch=4, seed=seed), epoch))
        for seed in (0, 1, 2**32)
        for epoch in (0, 1)
    ]
    assert len(set(orders)) == 6
    stored = make_sampler([2, 1, 1, 1, 2], global_batch=3, shuffle=False)
    assert epoch_of(stored, 1) == [[0, 1, 2], [3, 4, 5], [6]]


def test_a_shard_is_announced_before_it_is_needed_and_few_at_a_time():
    sampler, announced = make_sampler([10] * 30, global_batch=3), set()
    for step in range(2 * sampler.steps_per_epoch):
        assert step == 0 or set(sampler.packs(step) // 10) <= announced
        announced = set(sampler.shards(step, 2))
        assert len(announced) <= 12
    assert len(announced) == 2  # the last group, and nothing of an epoch that will not come


def test_a_window_groups_like_costs_and_moves_no_pack_out_of_it():
    costs = np.random.default_rng(0).permutation(640)
    plain = np.array(epoch_of(make_sampler([64] * 10, costs, global_batch=8), 0))
    grouped = make_sampler([64] * 10, costs, global_batch=8, balance_window=16)
    windows = np.array(epoch_of(grouped, 0)).reshape(5, 16, 8)
    for before, after in zip(plain.reshape(5, -1), windows, strict=True):
        expected = np.sort(costs[before]).reshape(16, 8).tolist()
        steps = np.sort(costs[after]).tolist()
        assert sorted(steps) == expected
        assert steps != expected  # or training would sweep from cheap packs to costly ones


@pytest.mark.parametrize("step", [0, 10**6, 10**12])
def test_the_work_to_find_a_step_does_not_grow_with_its_number(step, monkeypatch):
    shuffled = []

    class Counting(np.random.RandomState):
        def shuffle(self, values):
            shuffled.append(len(values))
            super().shuffle(values)

    monkeypatch.setattr(np.random, "RandomState", Counting)
    index = np.broadcast_to(np.zeros(1, dtype=INDEX), 10**7)
    sampler = Sampler(np.arange(0, 10**7 + 1, 4000), index, Order(global_batch=8))
    assert len(sampler.packs(step)) == 8
    assert shuffled == [2500, 16000]
