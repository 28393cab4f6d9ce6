"""A build's random choices. Each is a hash, so it needs no state and no order of the documents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from thdpack.pipelines.corpus.groups import group_rows
from thdpack.pipelines.corpus.spill import NOT_TARGET, DocumentTable, starts_of


def derive_seed(seed: int, purpose: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed} {purpose}".encode())


def hash_documents(
    table: DocumentTable, columns: Sequence[str], seed: int, buckets: int
) -> NDArray[np.int64]:
    """A bucket for each document, and the same one for all members of a group.

    Each column is folded in with SplitMix64's mixing function.
    """
    state = np.full(len(table), seed, dtype=np.uint64)
    for column in columns:
        values = group_rows(table) if column == "row" else table[column]
        state += values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state % np.uint64(buckets)).astype(np.int64)


def hold_out(tokens: NDArray[Any], lengths: NDArray[Any], fraction: float) -> NDArray[np.bool_]:
    """Choose validation documents by their ids alone, so that equal documents go the same way."""
    if not fraction:
        return np.zeros(len(lengths), dtype=np.bool_)
    ids = (tokens.astype("<u4") & ~NOT_TARGET).data
    spans = zip(starts_of(lengths).tolist(), lengths.tolist(), strict=True)
    hashes = [xxhash.xxh3_64_intdigest(ids[at : at + length]) for at, length in spans]
    return np.array(hashes, dtype=np.uint64) < np.uint64(fraction * 2.0**64)
