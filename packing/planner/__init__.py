"""Decide which documents share a pack, from their lengths alone.

The methods see only the histogram of slots. Chance comes in at the end: it picks which document of
a size takes which place, the order inside a pack, and the order of the packs.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError
from thdpack.packing.layout import Layout
from thdpack.packing.planner.histogram import Assignment, Histogram, Ints, count_packs, running_sum
from thdpack.packing.planner.search import solve

__all__ = ["Plan", "plan_packs"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Pack `i` holds the documents `order[offsets[i] : offsets[i + 1]]`."""

    order: Ints
    offsets: Ints
    lower_bound: int
    """No plan for these lengths has fewer packs."""
    method: str

    @property
    def packs(self) -> int:
        return len(self.offsets) - 1


def plan_packs(lengths: NDArray[np.integer[Any]], layout: Layout, seed: int) -> Plan:
    """Plan documents of these real lengths. The seed changes who meets whom, never a count."""
    if not len(lengths):
        nothing = np.zeros(0, np.int64)
        return Plan(order=nothing, offsets=running_sum(nothing), lower_bound=0, method="best fit")
    sizes = _sizes(np.asarray(lengths), layout)
    counts = np.bincount(sizes)
    present = np.flatnonzero(counts)[::-1]
    capacity = layout.pack_size // layout.alignment
    solution = solve(Histogram.of(present, counts[present], capacity, layout.document_limit))
    # Unlike Generator, RandomState gives the same stream in every release of numpy.
    order, offsets = _draw(sizes, solution.assignment, np.random.RandomState(np.random.PCG64(seed)))
    return Plan(
        order=order, offsets=offsets, lower_bound=solution.lower_bound, method=solution.method
    )


def _sizes(lengths: NDArray[np.integer[Any]], layout: Layout) -> NDArray[np.integer[Any]]:
    """Each slot in units of the alignment, in the narrowest type, which sorts fastest."""
    for length in (int(lengths.min()), int(lengths.max())):
        if not 1 <= length <= layout.pack_size:
            raise ThdpackError(
                f"A document of {length:,} tokens cannot be planned: lengths must be from 1 to "
                f"the pack size, {layout.pack_size:,}. Cut or drop it first."
            )
    sizes = (lengths.astype(np.uint32) - 1) // layout.alignment + 1
    return sizes.astype(np.uint16) if sizes.max() < 2**16 else sizes


def _draw(
    sizes: NDArray[np.integer[Any]], assignment: Assignment, rng: np.random.RandomState
) -> tuple[Ints, Ints]:
    shuffled = rng.permutation(len(sizes))
    # One sort of (pack, place in the shuffle) gathers the packs and leaves each in random order.
    keys = rng.permutation(count_packs(assignment))[assignment]
    offsets = running_sum(np.bincount(keys))
    keys <<= 32
    keys |= np.argsort(sizes[shuffled], kind="stable")[::-1]
    keys.sort()
    keys &= 2**32 - 1
    return shuffled[keys], offsets
