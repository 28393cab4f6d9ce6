"""Cutting sorted units into trees that fit in a pack.

A family that fits is one tree. One that does not is cut into branches where they leave its trunk,
which is where they share least, and so again for each branch that is still too large. Then, from
the deepest trunk up, the planner fills the room that a pack has after the trunk with branches. So
branches that share only the trunk meet by their sizes and at random, and not in order of their ids.

Sizes here allow a position wherever there may be a fork, so folding never needs more.
"""

from dataclasses import dataclass, field

import numpy as np

from thdpack.packing.folding import most_document_tokens
from thdpack.packing.planner.best_fit import best_fit
from thdpack.packing.planner.histogram import Histogram, Ints, running_sum
from thdpack.packing.planner.search import solve
from thdpack.pipelines.corpus.sharing.sorting import SHORTEST_PREFIX
from thdpack.pipelines.corpus.units import random_keys, sum_by

_HANDED_UP = 8  # a trunk's emptiest trees, to which the trunk above may add its own branches
# Best fit will do, but for a trunk with more packs than this and with this share of all positions.
_SEARCHED_PACKS, _SEARCHED_SHARE = 16, 1 / 64


@dataclass(kw_only=True)
class _Trunk:
    """The units from `first` to `stop`, which are too large for one pack."""

    first: int
    stop: int
    above: "_Trunk | None" = None
    depth: int = 0  # the tokens that they all share
    branches: list[Ints] = field(default_factory=list)  # each fits, and is named by a unit in it


def cut_into_trees(
    positions: Ints, tokens: Ints, common: Ints, pack_size: int, seed: int
) -> tuple[Ints, Ints]:
    """The tree of each unit, from 0, and the positions to reserve for each tree.

    A unit takes `positions` alone, its documents have `tokens`, and it has `common` tokens in
    common with the one before.
    """
    cutter = _Cutter(positions, tokens, common, pack_size, seed)
    trunks = [_Trunk(first=0, stop=len(positions))]
    for trunk in trunks:  # which grows
        trunks += cutter.divide(trunk)
    for trunk in reversed(trunks[1:]):
        cutter.combine(trunk)
    return cutter.trees()


class _Cutter:
    def __init__(
        self, positions: Ints, tokens: Ints, common: Ints, pack_size: int, seed: int
    ) -> None:
        self._common, self._pack_size = common, pack_size
        self._most_tokens = most_document_tokens(pack_size)
        self._saved = common - ((common > 0) & (common < positions))  # a duplicate has no fork
        self._running_positions = running_sum(positions - self._saved)
        self._running_tokens = running_sum(tokens)
        self._keys = random_keys(len(positions), seed)
        # By unit: one that it has joined, or itself; and if itself, the size of what it names.
        self._joined = np.arange(len(positions))
        self._positions, self._tokens = positions.copy(), tokens.copy()

    def divide(self, trunk: _Trunk) -> list[_Trunk]:
        """Give the trunk its branches that fit, and return the others."""
        edges = self._edges(trunk)
        firsts, counts = edges[:-1], np.diff(edges)
        positions = np.diff(self._running_positions[edges]) + self._saved[firsts]
        tokens = np.diff(self._running_tokens[edges])
        fits = self._reserved(positions, tokens) <= self._pack_size
        self._positions[firsts[fits]], self._tokens[firsts[fits]] = positions[fits], tokens[fits]
        joins = np.repeat(fits, counts)
        self._joined[trunk.first : trunk.stop][joins] = np.repeat(firsts[fits], counts[fits])
        trunk.branches.append(firsts[fits])
        large = zip(firsts[~fits].tolist(), edges[1:][~fits].tolist(), strict=True)
        return [_Trunk(first=first, stop=stop, above=trunk) for first, stop in large]

    def combine(self, trunk: _Trunk) -> None:
        """Pack the trunk's branches into trees."""
        branches, stem = np.concatenate(trunk.branches), trunk.depth - 1  # forks come a token early
        room, own = self._pack_size - stem, self._positions[branches] - stem
        sizes = np.clip(self._reserved(own, self._tokens[branches], room), 1, room)
        order = np.lexsort((self._keys[branches], -sizes))
        branches, tree = branches[order], self._assign(sizes, room)
        names = branches[np.unique(tree, return_index=True)[1]]
        self._joined[branches] = names[tree]
        self._positions[names] = stem + sum_by(tree, own[order])
        self._tokens[names] = sum_by(tree, self._tokens[branches])
        assert trunk.above is not None
        emptiest = np.argsort(self._positions[names], kind="stable")[:_HANDED_UP]
        trunk.above.branches.append(names[emptiest])

    def trees(self) -> tuple[Ints, Ints]:
        joined = self._joined
        while ((further := joined[joined]) != joined).any():
            joined = further
        names, tree = np.unique(joined, return_inverse=True)
        return tree, self._reserved(self._positions[names], self._tokens[names])

    def _edges(self, trunk: _Trunk) -> Ints:
        """Set the trunk's depth, and return where its branches start, and its end."""
        common = self._common[trunk.first + 1 : trunk.stop]

        def cut_below(depth: int) -> Ints:
            inner = trunk.first + 1 + np.flatnonzero(common < depth)
            return np.concatenate([[trunk.first], inner, [trunk.stop]])

        trunk.depth = int(common.min()) if trunk.above else 0
        edges = cut_below(trunk.depth + 1)
        if not trunk.above or 2 * np.diff(edges).max() > len(common) + 1:
            return edges  # a few leave, and the trunk of the rest goes on
        return cut_below(trunk.depth + SHORTEST_PREFIX)

    def _reserved(self, positions: Ints, tokens: Ints, room: int | None = None) -> Ints:
        """The positions, or the share of the room that the tokens have of a pack's most tokens."""
        return np.maximum(positions, -(-tokens * (room or self._pack_size) // self._most_tokens))

    def _assign(self, sizes: Ints, room: int) -> Ints:
        """The tree of each size, from the largest."""
        distinct, counts = np.unique(sizes, return_counts=True)
        histogram = Histogram.of(distinct[::-1], counts[::-1], room, None)
        least = max(_SEARCHED_PACKS * room, _SEARCHED_SHARE * self._running_positions[-1])
        found = solve(histogram).assignment if histogram.volume > least else best_fit(histogram)
        return found.astype(np.int64)
