"""Trees: documents that begin alike, with their common prefixes stored once.

A tree fills one slot, depth first, in unbranched runs called *segments*. A document is a *path*
from a root, and a token's *depth* on it is its position id. Here `a b c d e` and `a b c x`:

    position   0 1   2 3 4   5 6
    token      a b   c d e   c x
    segment    0     1       2        1 and 2 are children of 0

A fork comes one token early, so its children all start with the same token. Then each position has
one label, the token after it, whichever document passes through. That costs a position a branch.

In shapes, G is the number of segments, N of documents, and D of all the documents' tokens.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = -1  # the parent of a slot's first segment


@dataclass(frozen=True, kw_only=True, slots=True)
class Trees:
    """The trees of one pack. The fields are named as the shard's columns."""

    segment_ends: NDArray[np.int32]  # [G], positions in the pack; padding is in no segment
    segment_parent: NDArray[np.int32]  # [G], an earlier segment or ROOT
    leaf: NDArray[np.int32]  # [N], the segment that holds each document's last token
    length: NDArray[np.int32]  # [N]
    document_mask: NDArray[np.bool_]  # [D], each document's own loss mask

    def segments(self, cu_seqlens_padded: NDArray[Any]) -> "Segments":
        return Segments.locate(self.segment_ends, self.segment_parent, cu_seqlens_padded)


@dataclass(frozen=True, kw_only=True, slots=True)
class Segments:
    """Where a pack's segments lie, in the pack and on their paths. Each array is [G]."""

    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]
    parent: NDArray[np.int64]
    depths: NDArray[np.int64]  # of each one's first token

    @classmethod
    def locate(
        cls, ends: NDArray[Any], parent: NDArray[Any], cu_seqlens_padded: NDArray[Any]
    ) -> "Segments":
        starts = np.roll(ends, 1).astype(np.int64)
        starts[parent == ROOT] = cu_seqlens_padded[:-1]
        sizes = ends - starts
        reached: list[int] = []  # the depth after each segment
        for size, above in zip(sizes.tolist(), parent.tolist(), strict=True):
            reached.append(size if above == ROOT else reached[above] + size)
        return cls(
            starts=starts, sizes=sizes, parent=parent.astype(np.int64), depths=reached - sizes
        )

    def position_ids(self, pack_size: int) -> NDArray[np.int64]:
        """[T]: each token's depth. The count goes on through the padding after a segment."""
        spans = np.diff(self.starts, append=pack_size)
        return concatenated_ranges(self.depths, spans)

    def paths(self, leaf: NDArray[Any], length: NDArray[Any]) -> NDArray[np.int64]:
        """[D]: the positions of these documents' tokens, one document after another."""
        documents, segments = [np.arange(len(leaf))], [leaf.astype(np.int64)]
        while (climbing := self.parent[segments[-1]] != ROOT).any():
            documents.append(documents[-1][climbing])
            segments.append(self.parent[segments[-1][climbing]])
        document, segment = np.concatenate(documents), np.concatenate(segments)
        order = np.lexsort((segment, document))  # a parent comes before its children
        document, segment = document[order], segment[order]
        taken = np.minimum(self.sizes[segment], length[document] - self.depths[segment])
        return concatenated_ranges(self.starts[segment], taken)

    def attention_cost(self) -> int:
        """What the sum of squared lengths is to whole documents: 2 * depth + 1 for each token."""
        return int(((self.depths + self.sizes) ** 2 - self.depths**2).sum())


def concatenated_ranges(starts: NDArray[Any], sizes: NDArray[Any]) -> NDArray[np.int64]:
    """For starts [4, 9] and sizes [2, 3]: [4, 5, 9, 10, 11]."""
    before = np.cumsum(sizes, dtype=np.int64) - sizes
    values: NDArray[np.int64] = np.repeat(starts - before, sizes)
    return values + np.arange(len(values))
