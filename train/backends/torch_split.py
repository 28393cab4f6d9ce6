"""How the torch backend splits documents of any length over C ranks.

Tokens are numbered through the pack's documents, padding left out. A long document's body is
cut into 2C equal pieces, and rank r takes pieces r and 2C-1-r, which evens out the causal
triangle. What remains is cheap: short documents, and the first `length % 2C` tokens of long
ones. These heads form one stream, cut into C equal runs. So all ranks hold equally many tokens,
whatever the alignment, and the ranks' query-key pairs add up to the documents' triangles.

A tree's branches are split as documents are. All tokens of a branch see the same keys above it, so
equal pieces share that work equally too.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.tree import concatenated_ranges

Indices = NDArray[np.int64]

# A kernel pays for a whole tile on any piece, so shorter pieces gain nothing.
_SHORTEST_PIECE = 16
_SPARE_LENGTH = 128


@dataclass(frozen=True, kw_only=True)
class Segments:
    """Runs of tokens. Run i is [starts[i], stops[i]), in a document that begins at firsts[i]."""

    firsts: Indices
    starts: Indices
    stops: Indices

    def queries(self) -> Indices:
        return ranges(self.starts, self.stops)

    def keys(self) -> Indices:
        return ranges(self.firsts, self.stops)

    def in_window(self, window: int | None) -> "Segments":
        """The same runs, each with only the keys that its first query's window reaches."""
        if window is None:
            return self
        return replace(self, firsts=np.maximum(self.firsts, self.starts - (window - 1)))


def ranges(starts: Indices, stops: Indices) -> Indices:
    """Concatenate `arange(start, stop)` for each pair."""
    return concatenated_ranges(starts, stops - starts)


def spare_depths(count: int) -> Indices:
    """Each spare token's place in its document, if `split_documents` has added this many."""
    return np.arange(count) % _SPARE_LENGTH


def split_documents(
    lengths: Indices, cp_size: int, least_tokens: int = 1, depths: Indices | None = None
) -> list[Segments]:
    """Each rank's segments, none of them empty.

    Tokens from `lengths.sum()` on are spare: short documents that bring the total to
    `least_tokens`, and then to a multiple of `cp_size`. For branches, `depths` has the number of
    tokens above each.
    """
    total = int(lengths.sum())
    wanted = max(total, least_tokens)
    whole, rest = divmod(wanted + -wanted % cp_size - total, _SPARE_LENGTH)
    lengths = np.append(lengths, [_SPARE_LENGTH] * whole + [rest])
    firsts = np.cumsum(lengths) - lengths
    pieces = lengths // (2 * cp_size)
    pieces[(pieces < _SHORTEST_PIECE) | (cp_size == 1)] = 0
    heads = lengths - 2 * cp_size * pieces
    bodies = firsts + heads

    # Sort the heads by a token's cost and assign them to ranks in turn, so each gets the same mix.
    costs = heads if depths is None else heads + 2 * np.pad(depths, (0, whole + 1))
    by_cost = np.argsort(costs, kind="stable")
    stream = np.concatenate([by_cost[rank::cp_size] for rank in range(cp_size)])
    offsets = np.empty_like(heads)
    offsets[stream] = np.cumsum(heads[stream]) - heads[stream]
    run = int(heads.sum()) // cp_size

    def segments(rank: int) -> Segments:
        early, late = bodies + rank * pieces, bodies + (2 * cp_size - 1 - rank) * pieces
        head_start = firsts + np.clip(rank * run - offsets, 0, heads)
        head_stop = firsts + np.clip((rank + 1) * run - offsets, 0, heads)
        starts = np.stack([head_start, early, late], axis=1).ravel()
        stops = np.stack([head_stop, early + pieces, late + pieces], axis=1).ravel()
        kept = stops > starts
        return Segments(firsts=np.repeat(firsts, 3)[kept], starts=starts[kept], stops=stops[kept])

    return [segments(rank) for rank in range(cp_size)]
