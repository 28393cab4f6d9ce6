"""A pack's trees as attention sees them: each token attends to itself and to its ancestors.

Tokens are numbered through the pack, padding left out. Trees lie depth first, so the tokens' depths
alone tell their shape. A branch is a run of tokens in which each is the child of the one before: a
segment, its first child, that one's first child, and so on. A pack has one branch for each leaf.
"""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np

from thdpack.train.backends.torch_split import Indices, ranges
from thdpack.train.data.batch import Batch


@dataclass(frozen=True, eq=False)
class Forest:
    depths: Indices  # of each token

    @classmethod
    def of(cls, batch: Batch) -> Self | None:
        """The batch's trees, or None if none forks, so that each slot is a causal sequence."""
        if batch.segment_ends is None:
            return None
        forest = cls(batch.position_ids.numpy()[batch.real_mask.numpy()])
        return forest if forest.depths[forest.starts].any() else None

    @functools.cached_property
    def starts(self) -> Indices:
        """The first token of each branch."""
        return np.flatnonzero(np.diff(self.depths, prepend=0) != 1)

    @functools.cached_property
    def stops(self) -> Indices:
        return np.append(self.starts[1:], len(self.depths))

    def ancestors(self, tokens: Indices, depths: Indices) -> Indices:
        """Each token's ancestor at the given depth: the last token of that depth, up to itself."""
        count = len(self.depths)
        found = self._by_depth.searchsorted(depths * count + tokens, side="right") - 1
        return self._by_depth[found] % count

    def paths(self, tokens: Indices, firsts: Indices) -> Indices:
        """Concatenate the path to each token, from its ancestor at the depth in `firsts` on."""
        stops = self.depths[tokens] + 1
        return self.ancestors(np.repeat(tokens, stops - firsts), ranges(firsts, stops))

    def first_depths(self, tokens: Indices, window: int | None) -> Indices:
        """The depth of the first key that each token sees."""
        if window is None:
            return np.zeros_like(tokens)
        return np.maximum(self.depths[tokens] - (window - 1), 0)

    @functools.cached_property
    def descendant_stops(self) -> Indices:
        """For each token, where its descendants end. They follow it without a gap."""
        # Where a branch ends, so does every subtree that the next branch does not belong to.
        lasts, next_depths = self.stops - 1, np.append(self.depths[self.starts[1:]], 0)
        stops = np.empty_like(self.depths)
        stops[self.paths(lasts, next_depths)] = np.repeat(
            self.stops, self.depths[lasts] + 1 - next_depths
        )
        return stops

    @functools.cached_property
    def _by_depth(self) -> Indices:
        count = len(self.depths)
        return np.sort(self.depths * count + np.arange(count))
