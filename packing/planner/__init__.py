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
from thdpack.packing.planner.histogram import Histogram, Ints, running_sum
from thdpack.packing.planner.search import solve

__all__ = ["Plan", "plan_packs"]

_CHUNK = 2**15  # words that stay in the cache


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
    bits = np.random.PCG64(seed)
    ranked = _sort_with_random_ties(sizes, np.arange(len(sizes)), bits)[::-1]
    places = _sort_with_random_ties(
        np.zeros(solution.packs, np.int64), np.arange(solution.packs), bits
    )
    documents = np.empty(solution.packs, np.int64)
    documents[places] = np.bincount(solution.assignment)
    return Plan(
        order=_sort_with_random_ties(places[solution.assignment], ranked, bits),
        offsets=running_sum(documents),
        lower_bound=solution.lower_bound,
        method=solution.method,
    )


def _sizes(lengths: NDArray[np.integer[Any]], layout: Layout) -> Ints:
    """Each slot in units of the alignment."""
    for length in (int(lengths.min()), int(lengths.max())):
        if not 1 <= length <= layout.pack_size:
            raise ThdpackError(
                f"A document of {length:,} tokens cannot be planned: lengths must be from 1 to "
                f"the pack size, {layout.pack_size:,}. Cut or drop it first."
            )
    sizes = lengths.astype(np.int64)
    if layout.alignment > 1:
        sizes += layout.alignment - 1
        sizes //= layout.alignment
    return sizes


def _sort_with_random_ties(keys: Ints, documents: Ints, bits: np.random.PCG64) -> Ints:
    """The documents in the order of their keys. Overwrites `keys`.

    Key, random bits and document share one word, and sorting words is several times as fast as a
    shuffle and a stable sort. The bits of PCG64 are the same in every release of numpy.
    """
    key_bits, document_bits = int(keys.max()).bit_length(), len(keys).bit_length()
    assert key_bits + document_bits < 63
    for start in range(0, len(keys), _CHUNK):
        words = keys[start : start + _CHUNK]
        noise = np.asarray(bits.random_raw(len(words))) >> (1 + key_bits + document_bits)
        words <<= 63 - key_bits
        words |= noise.view(np.int64) << document_bits
        words |= documents[start : start + _CHUNK]
    keys.sort()
    keys &= 2**document_bits - 1
    return keys
