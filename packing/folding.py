"""Folding: lay documents out in one pack, as trees where they begin alike. See `tree.py`.

The documents come in the pack's order, each with the number of tokens that it shares with the one
before: `shared`. They may have more in common. 0 starts a new slot, and any other value is at least
2. Sorting documents by their ids gives the smallest trees.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.layout import Layout
from thdpack.packing.pack import Pack
from thdpack.packing.tree import ROOT, Trees, concatenated_ranges


def added_positions(lengths: NDArray[Any], shared: NDArray[Any]) -> NDArray[np.int64]:
    """How many positions each document adds to its tree.

    One that forks repeats its last shared token. One that continues the document before does not.
    """
    added: NDArray[np.int64] = lengths.astype(np.int64) - shared + is_fork(lengths, shared)
    return added


def most_document_tokens(pack_size: int) -> int:
    """The most tokens that the documents of one pack may have together.

    A pack stores each document's mask whole, and the loader walks each one's path. This keeps that
    to about 8 million tokens a pack, or 16 times a pack that is longer than half a million.
    """
    return pack_size * min(256, max(16, (1 << 23) // pack_size))


def fold(
    input_ids: NDArray[Any],
    loss_mask: NDArray[np.bool_],
    lengths: NDArray[Any],
    shared: NDArray[Any],
    origins: NDArray[np.void],
    *,
    layout: Layout,
    pad_id: int,
) -> Pack:
    """The pack of documents that lie end to end in `input_ids`. No first token may be a target."""
    added, firsts = added_positions(lengths, shared), np.flatnonzero(shared == 0)
    filled = np.add.reduceat(added, firsts)
    cu_seqlens = np.append(0, np.cumsum(filled))
    cu_seqlens_padded = np.append(0, np.cumsum(layout.slots(filled)))
    assert cu_seqlens_padded[-1] <= layout.pack_size
    cu_seqlens_padded[-1] = layout.pack_size
    slot = np.cumsum(shared == 0) - 1
    ends = np.cumsum(added) + (cu_seqlens_padded - cu_seqlens)[slot]  # after each last token

    ids = np.full(layout.pack_size, pad_id, dtype=input_ids.dtype)
    new_tokens = concatenated_ranges(np.cumsum(lengths, dtype=np.int64) - added, added)
    ids[concatenated_ranges(ends - added, added)] = input_ids[new_tokens]
    segment_ends, segment_parent = _segments(lengths, shared, added, ends)
    pack = Pack(
        input_ids=ids,
        loss_mask=np.zeros(layout.pack_size, dtype=np.bool_),
        cu_seqlens=cu_seqlens.astype(np.int32),
        cu_seqlens_padded=cu_seqlens_padded.astype(np.int32),
        origins=origins,
        trees=Trees(
            segment_ends=segment_ends.astype(np.int32),
            segment_parent=segment_parent.astype(np.int32),
            leaf=segment_ends.searchsorted(ends).astype(np.int32),
            length=lengths.astype(np.int32),
            document_mask=loss_mask,
        ),
    )
    return replace(pack, loss_mask=merged_mask(pack))


def merged_mask(pack: Pack) -> NDArray[np.bool_]:
    """[T]: true after each position from which any of the pack's documents predicts a target."""
    mask = np.zeros(len(pack.input_ids), dtype=np.bool_)
    mask[pack.paths()[np.flatnonzero(pack.document_mask()) - 1] + 1] = True
    return mask


def is_fork(lengths: NDArray[Any], shared: NDArray[Any]) -> NDArray[np.bool_]:
    """Which documents branch off the one before, and neither start a slot nor continue it."""
    forks: NDArray[np.bool_] = (shared > 0) & (shared != np.roll(lengths, 1))
    return forks


def _segments(
    lengths: NDArray[Any], shared: NDArray[Any], added: NDArray[Any], ends: NDArray[Any]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each segment's end and parent. Every root and every fork starts a run of positions."""
    branches = np.flatnonzero((shared == 0) | is_fork(lengths, shared))
    starts, depths = (ends - added)[branches], (lengths - added)[branches]
    path: list[tuple[int, int]] = []  # the depth and start of each run on the latest path
    attached = []  # the position that each run follows
    for start, depth in zip(starts.tolist(), depths.tolist(), strict=True):
        while path and path[-1][0] >= depth:
            path.pop()
        attached.append(path[-1][1] + depth - 1 - path[-1][0] if path else ROOT)
        path.append((depth, start))
    forked = np.array(attached)[depths > 0]
    segment_ends = np.union1d(ends[np.append(branches[1:], len(ends)) - 1], forked + 1)
    parent = np.arange(len(segment_ends)) - 1
    parent[segment_ends.searchsorted(starts, side="right")] = np.where(
        depths > 0, segment_ends.searchsorted(attached, side="right"), ROOT
    )
    return segment_ends, parent
