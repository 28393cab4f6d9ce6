import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from thdpack.packing import shares
from thdpack.packing.shares import Shares


def normalized(weights):
    total = sum(map(Fraction, weights))
    return [Fraction(weight) / total for weight in weights]


def checked_counts(weights, global_batch, steps, debts=None):
    """The running counts at these steps, checked against the exact shares."""
    found = Shares(weights, global_batch, debts or [0] * len(weights))
    counts = np.array([found.taken(step) for step in steps])
    unit = math.lcm(*(weight.denominator for weight in weights))
    each = np.array([int(weight * unit) * global_batch for weight in weights], dtype=object)
    exact = counts.astype(object) * unit
    assert counts.sum(axis=1).tolist() == [step * global_batch for step in steps]
    assert abs(exact - np.outer(np.array(steps, dtype=object), each)).max() < unit
    assert abs(np.diff(exact, axis=0) - each).max() < unit
    return counts


WEIGHT = st.integers(1, 9) | st.integers(1, 1000) | st.floats(1e-4, 1)
WEIGHTS = st.lists(WEIGHT, min_size=1, max_size=9).map(normalized)
BATCH = st.sampled_from([1, 2, 3, 4, 7, 8, 32, 100])


@given(WEIGHTS, BATCH, st.sampled_from([0, 1000, 10**12]), st.data())
def test_every_step_and_every_running_count_is_within_one_pack(weights, batch, start, data):
    debts = [data.draw(st.fractions(-2, 2, max_denominator=9)) for _ in weights]
    checked_counts(weights, batch, range(start, start + 90), debts)


@pytest.mark.parametrize(
    "weights",
    [[1] * 199 + [900], [1 / n**2 for n in range(1, 201)], [0.9**n for n in range(200)]],
    ids=["one heavy", "squares", "geometric"],
)
@pytest.mark.parametrize(("batch", "start"), [(1, 0), (32, 0), (256, 4000)])
def test_200_skewed_weights(weights, batch, start):
    checked_counts(normalized(weights), batch, range(start, start + 70))


@given(WEIGHTS, BATCH, st.data())
def test_the_direct_counts_are_those_of_a_replay(weights, batch, data):
    """Earliest deadline first, one pack at a time."""
    rates = [weight * batch % 1 for weight in weights]
    debts = [data.draw(st.fractions(-1, 1, max_denominator=9)) for _ in weights]
    found, counts = Shares(weights, batch, debts), [0] * len(weights)
    advances = [Fraction(advance, found._unit) for advance in found._advances]
    for step in range(1, 40):
        for _ in range(int(sum(rates))):
            ready = [n for n, rate in enumerate(rates) if counts[n] < rate * step]
            due = {n: math.ceil((counts[n] + 1 - advances[n]) / rates[n]) for n in ready}
            counts[min(ready, key=lambda n: (due[n], found._deadline(n, counts[n])))] += 1
        assert found._by_deadline(step).tolist() == counts


@given(st.lists(st.tuples(WEIGHT, WEIGHT, BATCH, st.integers(1, 50)), min_size=2, max_size=6))
def test_two_datasets_stay_within_one_pack_through_all_stages(stages):
    debts = np.array([Fraction(0)] * 2)
    for *weights, batch, steps in stages:
        weights = normalized(weights)
        counts = checked_counts(weights, batch, range(steps + 1), debts.tolist())
        running = debts + np.outer(range(steps + 1), weights) * batch - counts.astype(object)
        assert abs(running).max() < 1
        debts = running[-1]


@pytest.mark.parametrize(("rare", "steps"), [(1, 50), (1, 700), (2, 700)])
def test_datasets_that_are_owed_under_a_pack_a_stage_catch_up(rare, steps):
    behind = np.array([Fraction(0)] * (rare + 1))
    for stage in range(20):
        weights = normalized([1] * rare + [2 * steps + stage])
        counts = checked_counts(weights, 1, range(steps - 1, steps + 1), behind.tolist())
        behind += np.array(weights) * steps - counts[-1].astype(object)
        assert abs(behind).max() < rare


@pytest.mark.parametrize(
    ("weights", "batch", "start"),
    [([2, 997, 1000, 3], 2, 90697), ([1, 997, 3, 1, 2, 3, 1000, 2, 1, 1000], 9, 22401)],
)
def test_shares_that_are_nearly_whole_packs(weights, batch, start):
    checked_counts(normalized(weights), batch, range(start, start + 130))


def test_one_very_rare_dataset_causes_no_look_back(monkeypatch):
    looked_at, spare_room = [], Shares._spare_room
    monkeypatch.setattr(
        Shares,
        "_spare_room",
        lambda self, steps: looked_at.append(len(steps)) or spare_room(self, steps),
    )
    checked_counts(normalized([0.3, 0.7, 1e-3, 1e-15]), 32, range(10**9, 10**9 + 2))
    assert max(looked_at) < 100


def test_large_products_are_exact():
    numbers, above, below = range(10**9, 10**9 + 3000), 3 * 10**30 + 1, 10**30 + 1
    expected = [number * above // below for number in numbers]
    assert shares._scale_down(numbers, above, below).tolist() == expected


def test_the_counts_never_change():
    """Saved states of every release resume by them."""
    found = Shares(
        normalized([37, 21, 5, 0.3, 36.7]), 3, [Fraction(n, 5) for n in (2, -3, 0, 4, -3)]
    )
    counts = np.diff([found.taken(step) for step in range(1000, 1021)], axis=0)
    assert " ".join("".join(map(str, step)) for step in counts) == (
        "11001 10011 20001 11001 11001 10101 11001 11001 11001 10002 11001 20001 11001 10101 "
        "11001 11001 10002 11001 10101 11001"
    )
