"""Seeded hashes of entries' keys: random choices that need no state and no order."""

from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from thdpack.pipelines.stages.spill import Table


def derive_seed(seed: int, purpose: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed} {purpose}".encode())


def hash_entries(
    table: Table, columns: Sequence[str], seed: int, buckets: int
) -> NDArray[np.int64]:
    """A bucket for each entry. Each column is folded in with SplitMix64's mixing function."""
    state = np.full(len(table), seed, dtype=np.uint64)
    for column in columns:
        state += table[column].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state % np.uint64(buckets)).astype(np.int64)
