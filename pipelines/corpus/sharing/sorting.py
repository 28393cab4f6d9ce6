"""Sorting documents by their ids, which puts those with a common prefix side by side.

A partition's tokens do not fit in memory. First only each document's head is read, and a document
whose head no other has is left out, so data with nothing in common costs little. The
rest are sorted in memory, if need be after a sample of them has cut them into ranges that fit.

A mixture's copies are kept apart: a document has something in common only with those of the same
`copy`. All copies in one tree would be seen in one step, which is a weight and not a repeat.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from thdpack.packing.planner.histogram import Ints
from thdpack.pipelines.corpus.spill import NOT_TARGET, DocumentTable, starts_of
from thdpack.pipelines.corpus.spill_set import TokenReader

# A shorter common prefix is taken for chance, so that unrelated documents still meet at random.
SHORTEST_PREFIX = 16
TOKENS_IN_MEMORY = 1 << 22

_Key = tuple[int, bytes, int]  # a document's copy, its ids as big-endian bytes, and its number
_ID = np.dtype(">u4")
_SPLITTERS_A_RANGE = 4
_LONGEST_GAP = 1024  # tokens between heads that take less time to read than to skip


def with_common_head(reader: TokenReader, table: DocumentTable) -> NDArray[np.bool_]:
    """Which documents begin with the same SHORTEST_PREFIX ids as another.

    Heads are compared by a hash. A collision only has two documents sorted for nothing.
    """
    long_enough = np.flatnonzero(table["length"] >= SHORTEST_PREFIX)
    hashes = table["copy"].astype(np.uint64)
    factors = np.random.PCG64(0).random_raw(SHORTEST_PREFIX) | np.uint64(1)
    for documents, heads in _heads(reader, table, long_enough):
        hashes[documents] += heads @ factors
    ordered = np.sort(hashes[long_enough])
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    return np.isin(hashes, repeated) & (table["length"] >= SHORTEST_PREFIX)


def sort_by_ids(reader: TokenReader, table: DocumentTable, documents: Ints) -> tuple[Ints, Ints]:
    """These documents in order of their ids, and each one's common prefix with the one before."""
    order, common = np.empty_like(documents), np.empty_like(documents)
    copy_before, before = 0, b""
    for at, (copy, ids, document) in enumerate(_sorted_keys(reader, table, documents)):
        order[at], common[at] = document, _common_prefix(before, ids) if copy == copy_before else 0
        copy_before, before = copy, ids
    return order, common


def common_among(common: Ints, ranks: Ints, is_first: NDArray[np.bool_] | None = None) -> Ints:
    """For runs of ascending places in the order, each one's common prefix with the one before.

    That is the least of `common` between the two, which two spans of a power of two cover. The
    first of a run gets 0.
    """
    found, first, last = np.zeros(len(ranks), dtype=np.int64), np.roll(ranks, 1), ranks
    waiting = np.arange(1, len(ranks)) if is_first is None else np.flatnonzero(~is_first)
    width = 1
    while len(waiting):  # here common[i] is the least of `width` values from i on
        is_near = last[waiting] - first[waiting] < 2 * width
        near, waiting = waiting[is_near], waiting[~is_near]
        found[near] = np.minimum(common[first[near] + 1], common[last[near] + 1 - width])
        common, width = np.minimum(common[:-width], common[width:]), 2 * width
    return found


def _heads(
    reader: TokenReader, table: DocumentTable, documents: Ints
) -> Iterator[tuple[Ints, NDArray[Any]]]:
    """Batches of these documents, each with a matrix of their first ids.

    Heads that lie close together are read in one span, which is faster than a read for each.
    """
    places = (table["spill"].astype(np.int64) << 40 | table["offset"])[documents]
    order = np.argsort(places, kind="stable")
    documents, gaps = documents[order], np.diff(places[order], prepend=-1 - _LONGEST_GAP)
    batches = (
        np.cumsum(np.where(gaps > _LONGEST_GAP, 0, gaps) + SHORTEST_PREFIX) // TOKENS_IN_MEMORY
    )
    for first, stop in pairwise([*np.flatnonzero(np.diff(batches, prepend=-1)), len(documents)]):
        own, is_first = documents[first:stop], gaps[first:stop] > _LONGEST_GAP
        is_first[0] = True
        spans, offsets = table[own[is_first]], table["offset"][own]
        spans["length"] = offsets[np.roll(is_first, -1)] + SHORTEST_PREFIX - spans["offset"]
        starts = offsets + (starts_of(spans["length"]) - spans["offset"])[np.cumsum(is_first) - 1]
        yield own, _ids(sliding_window_view(reader.end_to_end(spans), SHORTEST_PREFIX)[starts])


def _sorted_keys(reader: TokenReader, table: DocumentTable, documents: Ints) -> Iterator[_Key]:
    lengths = table["length"][documents]
    tokens = int(lengths.sum(dtype=np.int64))
    if tokens <= TOKENS_IN_MEMORY or len(documents) <= 2:
        yield from sorted(_keys(reader, table, documents))
        return
    sample = np.random.default_rng(len(documents)).permutation(len(documents))
    sample = sample[: min(_SPLITTERS_A_RANGE * tokens // TOKENS_IN_MEMORY, len(documents) // 2)]
    sample = sample[starts_of(lengths[sample]) < TOKENS_IN_MEMORY]
    splitters = sorted(_keys(reader, table, documents[sample]))
    # Each splitter is a range of its own, so every range is smaller than the whole.
    ranges = np.fromiter(
        (_range_of(key, splitters) for key in _keys(reader, table, documents)), dtype=np.int64
    )
    del splitters
    ends = np.cumsum(np.bincount(ranges))
    for part in np.split(documents[np.argsort(ranges, kind="stable")], ends[:-1]):
        yield from _sorted_keys(reader, table, part)


def _range_of(key: _Key, splitters: list[_Key]) -> int:
    at = bisect_right(splitters, key)
    return 2 * at - (at > 0 and splitters[at - 1][-1] == key[-1])


def _keys(reader: TokenReader, table: DocumentTable, documents: Ints) -> Iterator[_Key]:
    batches = starts_of(table["length"][documents]) // TOKENS_IN_MEMORY
    for batch in np.split(documents, np.flatnonzero(np.diff(batches)) + 1):
        part = table[batch]
        data = _ids(reader.end_to_end(part)).astype(_ID).tobytes()
        edges = [*(starts_of(part["length"]) * _ID.itemsize).tolist(), len(data)]
        ids = (data[start:stop] for start, stop in pairwise(edges))
        yield from zip(part["copy"].tolist(), ids, batch.tolist(), strict=True)


def _ids(tokens: NDArray[Any]) -> NDArray[Any]:
    """A spill's tokens without their loss mask, which is cleared in place."""
    if tokens.itemsize == 4:
        tokens &= ~NOT_TARGET
    return tokens


def _common_prefix(a: bytes, b: bytes) -> int:
    count = min(len(a), len(b)) // _ID.itemsize
    if not count:
        return 0
    differs = np.frombuffer(a, np.uint32, count) != np.frombuffer(b, np.uint32, count)
    first = int(differs.argmax())
    return first if differs[first] else count
