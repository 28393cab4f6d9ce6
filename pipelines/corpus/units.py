"""Units: what the planner moves as one. A unit is a group, or a document that is in none."""

from dataclasses import replace

import numpy as np

from thdpack.packing.layout import Layout
from thdpack.packing.planner import Plan, plan_packs
from thdpack.packing.planner.histogram import Ints, running_sum
from thdpack.pipelines.corpus.groups import first_members
from thdpack.pipelines.corpus.spill import DocumentTable


def number_units(table: DocumentTable) -> Ints:
    """Each document's unit, from 0. Without groups, that is its own number."""
    firsts = first_members(table)
    numbers: Ints = np.cumsum(firsts == np.arange(len(table))) - 1
    return numbers[firsts]


def plan_whole(table: DocumentTable, layout: Layout, seed: int) -> Plan:
    """Plan documents that each have a slot. A group's members are neighbours in one pack."""
    lengths = table["length"].astype(np.int64)
    if not table["group_size"].any():
        return plan_packs(lengths, layout, seed)
    unit = number_units(table)
    plan = plan_units(sum_by(unit, layout.slots(lengths)), np.bincount(unit), layout, seed)
    place = np.argsort(plan.order)[unit]
    offsets = running_sum(np.bincount(place))[plan.offsets]
    return replace(plan, order=np.argsort(place, kind="stable"), offsets=offsets)


def plan_units(positions: Ints, slots: Ints, layout: Layout, seed: int) -> Plan:
    """Plan things that take these positions, and count as these slots towards a pack's limit.

    The planner counts each as one. If that overfills a pack, the limit is divided by the most slots
    that any has, or else those of each number of slots get packs of their own.
    """
    plan, limit = plan_packs(positions, layout, seed), layout.document_limit
    if limit is None or np.diff(running_sum(slots[plan.order])[plan.offsets]).max() <= limit:
        return plan

    def among(chosen: Ints) -> Plan:
        stricter = replace(layout, max_documents=limit // int(slots[chosen].max()))
        own = plan_packs(positions[chosen], stricter, seed)
        return replace(own, order=chosen[own.order])

    best, counts = among(np.arange(len(slots))), np.unique(slots)
    if len(counts) > 1:
        apart = _join([among(np.flatnonzero(slots == count)) for count in counts], seed)
        best = min(best, apart, key=lambda each: each.packs)
    return replace(best, lower_bound=max(plan.lower_bound, -(-int(slots.sum()) // limit)))


def packs_of(plan: Plan) -> Ints:
    """The number of the pack that each planned thing is in."""
    packs = np.empty_like(plan.order)
    packs[plan.order] = np.repeat(np.arange(plan.packs), np.diff(plan.offsets))
    return packs


def sum_by(numbers: Ints, values: Ints, count: int = 0) -> Ints:
    """For each number from 0, the sum of its values."""
    return np.bincount(numbers, values, count).astype(np.int64)  # exact below 2**53


def random_keys(count: int, seed: int) -> Ints:
    """Keys to shuffle by. PCG64 gives the same bits in every release of numpy."""
    return np.asarray(np.random.PCG64(seed).random_raw(count)).view(np.int64)


def _join(plans: list[Plan], seed: int) -> Plan:
    """One plan with the packs of all these, in random order."""
    counts = np.concatenate([np.diff(plan.offsets) for plan in plans])
    keys = random_keys(len(counts), seed)
    shuffled = np.argsort(np.repeat(keys, counts), kind="stable")
    return replace(
        plans[0],
        order=np.concatenate([plan.order for plan in plans])[shuffled],
        offsets=running_sum(counts[np.argsort(keys, kind="stable")]),
    )
