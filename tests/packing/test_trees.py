"""Folding documents into trees and flattening them, against one document at a time."""

from dataclasses import replace

import numpy as np
import pytest

from thdpack.packing.folding import added_positions, fold
from thdpack.packing.format.block import Block, schema
from thdpack.packing.format.extra_invariants import extra_fault
from thdpack.packing.format.extras import Extras
from thdpack.packing.format.invariants import boundary_violations
from thdpack.packing.layout import Layout
from thdpack.packing.pack import ORIGIN

PAD = 99


def folded(documents, masks, layout):
    common = [
        max(n for n in range(len(ids) + 1) if ids[:n] == before[:n])
        for before, ids in zip([[], *documents], documents, strict=False)
    ]
    lengths, shared = np.array(list(map(len, documents))), np.array(common)
    shared[shared < 2] = 0
    ids, origins = np.concatenate(documents).astype(np.uint8), np.zeros(len(lengths), ORIGIN)
    pack = fold(ids, np.concatenate(masks), lengths, shared, origins, layout=layout, pad_id=PAD)
    assert added_positions(lengths, shared).sum() == pack.cu_seqlens[-1]
    return pack


def visible(pack, position):
    """The positions that one attends to, by the format's description: its segment and ancestors."""
    ends, parents = pack.trees.segment_ends.tolist(), pack.trees.segment_parent.tolist()
    slots = iter(pack.cu_seqlens_padded.tolist())
    starts = [next(slots) if parent == -1 else ends[n - 1] for n, parent in enumerate(parents)]
    segment = next(n for n, end in enumerate(ends) if end > position)
    seen = list(range(starts[segment], position + 1))
    while (segment := parents[segment]) != -1:
        seen[:0] = range(starts[segment], ends[segment])
    return seen


def example():
    documents = [[1, 2, 3, 4, 5], [1, 2, 3, 9], [7, 8]]
    masks = [np.array(mask, bool) for mask in ([0, 0, 0, 1, 1], [0, 0, 1, 1], [0, 1])]
    return folded(documents, masks, Layout(backend="magi", pack_size=12, align=4))


def test_a_fork_comes_one_token_early():
    pack = example()
    assert pack.input_ids.tolist() == [1, 2, 3, 4, 5, 3, 9, PAD, 7, 8, PAD, PAD]
    assert pack.trees.segment_ends.tolist() == [2, 5, 7, 10]
    assert pack.trees.segment_parent.tolist() == [-1, 0, 0, -1]
    assert pack.position_ids().tolist() == [0, 1, 2, 3, 4, 2, 3, 4, 0, 1, 2, 3]
    assert pack.labels().tolist() == [-100, 3, 4, 5, -100, 9, -100, -100, 8, -100, -100, -100]


@pytest.mark.parametrize("seed", range(4))
def test_random_sets_fold_and_flatten(seed):
    """Few ids and short documents give many duplicates, prefixes and nested forks."""
    random = np.random.default_rng(seed)
    layout = Layout(backend="magi", pack_size=240, align=seed + 1)
    columns = schema(layout.pack_size, "uint8", Extras(trees=True))
    for trial in range(60):
        sizes = random.integers(1, 10, random.integers(1, 20))
        documents = [random.integers(0, 2 + trial % 2, size).tolist() for size in sizes]
        if trial % 5:
            documents.sort()
        masks = [np.append(False, random.random(len(ids) - 1) < 0.5) for ids in documents]
        packs = [folded(documents, masks, layout), folded(documents[:1], masks[:1], layout)]
        block = Block.from_arrow(Block.of_packs(packs).to_arrow(columns))
        assert boundary_violations(block, layout) == []
        pack, trained = block.pack(0), set()
        labels, depths = pack.labels(), pack.position_ids()
        for ids, mask, found in zip(documents, masks, pack.documents(), strict=True):
            assert (found.input_ids.tolist(), found.loss_mask.tolist()) == (ids, mask.tolist())
            assert visible(pack, found.positions[-1]) == found.positions.tolist()
            assert depths[found.positions].tolist() == list(range(len(ids)))
            predicting = found.positions[:-1][mask[1:]]
            assert labels[predicting].tolist() == np.array(ids)[mask].tolist()
            trained.update(predicting.tolist())
        assert set(np.flatnonzero(labels != -100).tolist()) == trained
        index = block.index()[0]
        assert index["target_tokens"] == sum(mask.sum() for mask in masks)
        real = np.flatnonzero(pack.real_mask())
        assert index["attention_cost"] == sum(2 * len(visible(pack, at)) - 1 for at in real)


@pytest.mark.parametrize(
    ("column", "values", "fault"),
    [
        ("segment_ends", [2, 5, 7], "differ in length"),
        ("segment_ends", [2, 5, 8, 10], "does not fill its slot"),
        ("segment_ends", [2, 2, 7, 10], "has no tokens"),
        ("segment_ends", [2, 4, 7, 10], "start with different tokens"),
        ("segment_parent", [-1, 0, 0, 0], "one root for each slot"),
        ("segment_parent", [-1, 2, 0, -1], "depth-first"),
        ("leaf", [1, 2], "an entry for each document"),
        ("leaf", [1, 2, 4], "is no segment"),
        ("leaf", [0, 2, 3], "does not end in its leaf"),
        ("leaf", [1, 1, 3], "belongs to no document"),
        ("length", [5, 4, 1], "an entry for each token"),
        ("document_mask", [1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 1], "first token"),
        ("document_mask", [0, 0, 0, 1, 1, 0, 0, 0, 1, 0, 1], "does not merge"),
        ("weights", [1] * 11, "not 0 just where no target is"),
        ("weights", [np.nan] * 11, "not a finite number"),
        ("groups", [0, 1, 1], "only one document"),
    ],
)
def test_a_damaged_pack_is_named(column, values, fault):
    pack = example()
    assert extra_fault(pack) is None
    if column in ("weights", "groups"):
        pack = replace(pack, **{column: np.array(values)})
    else:
        values = np.array(values, getattr(pack.trees, column).dtype)
        pack = replace(pack, trees=replace(pack.trees, **{column: values}))
    assert fault in extra_fault(pack)
