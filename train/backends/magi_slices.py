"""A pack's mask as Magi takes it: slices, each a range of queries that sees a range of keys.

No two slices cover the same pair. A CAUSAL slice hides what is above the diagonal from its bottom
right corner, an INVCAUSAL one what is below the diagonal from its top left corner, a BICAUSAL one
both, and a FULL one nothing.

Magi's forward kernel merges a query's result once for each slice that holds it. So trees are cut by
branches and not by segments: a query is in one slice for each branch on its path.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from thdpack.train.backends.forest import Forest
from thdpack.train.data.batch import Batch

Range = tuple[int, int]
Slice = tuple[Range, Range, str]  # queries, keys, and the name of Magi's AttnMaskType


class Fork(NamedTuple):
    """A branch that leaves another, in positions of the pack."""

    branch: Range
    subtree_stop: int  # where the branch and all that descends from it end
    trunk: Range  # the other branch, as far as this one follows it


def branches_of(batch: Batch) -> tuple[list[Range], list[Fork]]:
    """Each causal run of the pack, and the forks among them. A plain document is one branch.

    Magi needs at least one range, so a filler gets (0, 1).
    """
    forest = Forest.of(batch)
    if forest is None:
        starts = batch.cu_seqlens_padded[:-1]
        stops = starts + batch.cu_seqlens.diff().clamp(min=1)
        return list(zip(starts.tolist(), stops.tolist(), strict=True)), []
    positions = np.flatnonzero(batch.real_mask.numpy())
    firsts, lasts = positions[forest.starts], positions[forest.stops - 1]
    branches = list(zip(firsts.tolist(), (lasts + 1).tolist(), strict=True))
    forked = np.flatnonzero(forest.depths[forest.starts])
    tokens = forest.starts[forked]
    parents = positions[forest.ancestors(tokens, forest.depths[tokens] - 1)]
    columns = (
        forked,
        positions[forest.descendant_stops[tokens] - 1] + 1,
        firsts[firsts.searchsorted(parents, side="right") - 1],
        parents + 1,
    )
    rows = np.stack(columns, axis=1).tolist()
    return branches, [Fork(branches[n], stop, (a, b)) for n, stop, a, b in rows]


def mask_slices(
    branches: Iterable[Range], window: int | None, forks: Iterable[Fork] = ()
) -> list[Slice]:
    """The slices in which each token sees its path, or the last `window` tokens of it."""
    if window is None:
        above = [((fork.branch[0], fork.subtree_stop), fork.trunk, "FULL") for fork in forks]
    else:
        above = list(_trunks_in_window(list(forks), window))
    return sorted([*_within_branches(branches, window), *_join_neighbours(above)])


def _within_branches(branches: Iterable[Range], window: int | None) -> Iterator[Slice]:
    """A branch's first `window` queries see a triangle, and the rest a band."""
    for start, stop in branches:
        band = stop if window is None else min(start + window, stop)
        yield (start, band), (start, band), "CAUSAL"
        if band < stop:
            yield (band, stop), (start + 1, stop), "BICAUSAL"


def _trunks_in_window(forks: list[Fork], window: int) -> Iterator[Slice]:
    """A branch's first queries see all of a trunk on their path, and the next ever less of it."""
    trunk_of = {fork.branch[0]: fork.trunk for fork in forks}
    for fork in forks:
        start, stop = fork.branch
        trunk: Range | None = fork.trunk
        reach = window - 1  # how many keys the branch's first query sees, from this trunk's end
        while trunk and reach > 0:
            first, last = trunk
            blind = min(start + reach, stop)
            partial = min(max(start + reach - (last - first) + 1, start), blind)
            if start < partial:
                yield (start, partial), trunk, "FULL"
            if partial < blind:
                yield (partial, blind), (last - (start + reach - partial), last), "INVCAUSAL"
            trunk, reach = trunk_of.get(first), reach - (last - first)


def _join_neighbours(slices: Iterable[Slice]) -> list[Slice]:
    """Join FULL slices that have the same keys and adjacent queries, which fills Magi's tiles."""
    joined: list[Slice] = []
    for queries, keys, kind in sorted(slices, key=lambda each: (each[1], each[2], each[0])):
        if joined and joined[-1][1:] == (keys, "FULL") == (keys, kind):
            start, stop = joined[-1][0]
            if stop == queries[0]:
                joined[-1] = (start, queries[1]), keys, kind
                continue
        joined.append((queries, keys, kind))
    return joined
