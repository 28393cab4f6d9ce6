"""The invariants of the dataset format: what must be true of every pack, checked by the block."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.format.block import Block
from thdpack.packing.format.extra_invariants import extra_fault
from thdpack.packing.format.manifest import Manifest
from thdpack.packing.layout import Layout
from thdpack.packing.pack import real_token_mask

Violation = tuple[str, NDArray[np.bool_]]
"""What is wrong, and for each pack of the block whether it is wrong there."""


def boundary_violations(block: Block, layout: Layout) -> list[Violation]:
    """Check the boundaries. The other checks make sense only if these find nothing."""
    counts = np.diff(block.slot_bounds)
    if (empty := (counts < 1) | (np.diff(block.bounds) < 1)).any():
        return [("it holds no document", empty)]
    firsts = block.slot_bounds[:-1] + np.arange(len(block))
    lengths, slots = block.filled(), block.slots()
    spare = slots - layout.slots(lengths)
    is_last = np.zeros(len(lengths), np.bool_)
    is_last[block.slot_bounds[1:] - 1] = True
    ends = block.cu_seqlens_padded[firsts + counts]
    return _found(
        ("cu_seqlens does not start at 0", block.cu_seqlens[firsts] != 0),
        ("cu_seqlens_padded does not start at 0", block.cu_seqlens_padded[firsts] != 0),
        (f"cu_seqlens_padded does not end at {layout.pack_size}", ends != layout.pack_size),
        ("a document has no tokens", _any_slot(block, lengths < 1)),
        (
            f"a slot is not its document rounded up to the alignment, {layout.alignment}",
            _any_slot(block, np.where(is_last, spare < 0, spare != 0)),
        ),
    ) or _extra_violations(block)


def content_violations(block: Block, manifest: Manifest) -> list[Violation]:
    """Check the ids, masks and origins of a block whose boundaries are right."""
    ids, mask, slots = block.input_ids, block.loss_mask(), block.slots()
    padding = ~real_token_mask(block.filled(), slots).reshape(ids.shape)
    first_is_target = mask.ravel()[np.cumsum(slots) - slots]
    limit = manifest.layout.document_limit or manifest.layout.pack_size
    return _found(
        (f"it holds more than {limit} documents", np.diff(block.slot_bounds) > limit),
        (
            f"an id is outside the vocabulary of {manifest.vocab_size}",
            (ids.min(axis=1) < 0) | (ids.max(axis=1).astype(np.int64) >= manifest.vocab_size),
        ),
        (
            f"its padding holds another id than {manifest.pad_id}",
            (padding & (ids != manifest.pad_id)).max(axis=1),
        ),
        ("loss_mask is true on padding", (padding & mask).max(axis=1)),
        ("loss_mask is true on a document's first token", _any_slot(block, first_is_target)),
        *_origin_violations(block, len(manifest.sources)),
    )


def index_violations(counted: NDArray[np.void], stored: NDArray[np.void]) -> list[Violation]:
    """Compare the index records counted from a block with the stored ones."""
    names = counted.dtype.names or ()
    faults = {name: f"the index has the wrong {name}" for name in names}
    faults["checksum"] = "its ids do not match their checksum in the index"
    return _found(*((fault, counted[name] != stored[name]) for name, fault in faults.items()))


def _extra_violations(block: Block) -> list[Violation]:
    if not block.extras:
        return []
    faults = np.array([extra_fault(block.pack(number)) or "" for number in range(len(block))])
    return [(fault, faults == fault) for fault in dict.fromkeys(faults.tolist()) if fault]


def _origin_violations(block: Block, sources: int) -> Iterator[Violation]:
    origins = block.origins
    unknown = (origins["source"] < 0) | (origins["source"] >= sources)
    yield "a document's source is not in the manifest", _by_pack(block, unknown)
    for name in ("row", "copy", "piece"):
        yield f"a document's {name} is negative", _by_pack(block, origins[name] < 0)
    uncut = origins["cut_target"] & (origins["piece"] == 0)
    yield "cut_target is true on a document's first piece", _by_pack(block, uncut)


def _by_pack(block: Block, documents: NDArray[Any]) -> NDArray[np.bool_]:
    """From one flag a document to one a pack: true if any of its documents is flagged."""
    packs: NDArray[np.bool_] = np.logical_or.reduceat(documents, block.bounds[:-1])
    return packs


def _any_slot(block: Block, slots: NDArray[Any]) -> NDArray[np.bool_]:
    """The same from one flag a slot."""
    packs: NDArray[np.bool_] = np.logical_or.reduceat(slots, block.slot_bounds[:-1])
    return packs


def _found(*violations: Violation) -> list[Violation]:
    return [violation for violation in violations if violation[1].any()]
