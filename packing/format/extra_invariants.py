"""The invariants of format version 2: what must be true of a pack's trees and other extras."""

from collections.abc import Iterator

import numpy as np

from thdpack.packing.folding import merged_mask
from thdpack.packing.format.extras import DOCUMENT_FIELD, TOKEN_FIELD, WEIGHT, extra_columns
from thdpack.packing.pack import NO_GROUP, Pack, rows_alone
from thdpack.packing.tree import ROOT, Trees

Check = tuple[str, object]
"""What would be wrong, and whether it is."""


def extra_fault(pack: Pack) -> str | None:
    """The first fault of a pack whose slots are right. Each check relies on those before it."""
    return next((fault for fault, found in _checks(pack) if found), None)


def _checks(pack: Pack) -> Iterator[Check]:
    documents, tokens = len(pack.origins), pack.lengths().sum(dtype=np.int64)
    for name, values in extra_columns(pack).items():
        if name in ("leaf", "length", "group") or name.startswith(DOCUMENT_FIELD):
            yield f"{name} does not have an entry for each document", len(values) != documents
        elif name in ("document_mask", WEIGHT) or name.startswith(TOKEN_FIELD):
            yield f"{name} does not have an entry for each token", len(values) != tokens
    if pack.trees:
        yield from _segment_checks(pack, pack.trees)
        yield from _path_checks(pack, pack.trees)
    if pack.weights is not None:
        targets = pack.document_mask().copy()
        targets[np.cumsum(pack.lengths()) - pack.lengths()] = pack.origins["cut_target"]
        yield "a weight is not a finite number", not np.isfinite(pack.weights).all()
        yield "the weights are not 0 just where no target is", ((pack.weights != 0) ^ targets).any()
    if pack.groups is not None:
        outside = (pack.groups < NO_GROUP) | (pack.groups >= documents)
        yield "a group's number is out of range", outside.any()
        groups, origins = pack.groups[pack.groups >= 0], pack.origins[pack.groups >= 0]
        _, firsts, group, sizes = np.unique_all(groups)
        rows = np.stack([origins["source"], rows_alone(origins["row"]), origins["copy"]], axis=1)
        yield "a group has only one document", (sizes < 2).any()
        yield "a group's documents come from different rows", (rows != rows[firsts[group]]).any()


def _segment_checks(pack: Pack, trees: Trees) -> Iterator[Check]:
    ends, parent = trees.segment_ends, trees.segment_parent
    yield "segment_ends and segment_parent differ in length", len(ends) != len(parent)
    roots, slot_starts = np.flatnonzero(parent == ROOT), pack.cu_seqlens_padded[:-1]
    yield "there is not one root for each slot", len(roots) != len(slot_starts) or roots[0]
    yield "the segments are not in depth-first order", not _is_depth_first(parent.tolist())
    last_ends = ends[np.append(roots[1:], len(ends)) - 1]
    yield (
        "a tree does not fill its slot",
        (last_ends - slot_starts != np.diff(pack.cu_seqlens)).any(),
    )
    segments = trees.segments(pack.cu_seqlens_padded)
    yield "a segment has no tokens", (segments.sizes < 1).any()
    children = parent != ROOT
    labels = pack.input_ids[ends[parent[children]]]
    differ = pack.input_ids[segments.starts[children]] != labels
    yield "the children of a segment start with different tokens", differ.any()


def _path_checks(pack: Pack, trees: Trees) -> Iterator[Check]:
    segments, leaf = trees.segments(pack.cu_seqlens_padded), trees.leaf
    yield "a document's leaf is no segment", ((leaf < 0) | (leaf >= len(segments.sizes))).any()
    in_leaf = trees.length - segments.depths[leaf]
    outside = (in_leaf < 1) | (in_leaf > segments.sizes[leaf])
    yield "a document does not end in its leaf", outside.any()
    held = np.bincount(pack.paths(), minlength=len(pack.input_ids)) > 0
    yield "a token belongs to no document", (held != pack.real_mask()).any()
    firsts = trees.document_mask[np.cumsum(trees.length) - trees.length]
    yield "document_mask is true on a document's first token", firsts.any()
    yield (
        "loss_mask does not merge the documents' masks",
        (pack.loss_mask != merged_mask(pack)).any(),
    )


def _is_depth_first(parents: list[int]) -> bool:
    """Whether each segment's parent lies on the path to the segment before it."""
    path = [ROOT]
    for segment, parent in enumerate(parents):
        while path and path[-1] != parent:
            path.pop()
        if not path:
            return False
        path.append(segment)
    return True
