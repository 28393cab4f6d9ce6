"""A dataset's totals: how many positions of its packs are real tokens, targets and padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Totals:
    """Counts over all packs. Real tokens and both kinds of padding add up to all positions."""

    packs: int
    documents: int  # each piece and each copy counts
    real: int  # positions, so a shared token counts once
    targets: int  # a shared one counts once for each document
    alignment_padding: int
    tail_padding: int
    most_documents: int  # slots in one pack, so a tree counts as one
    length_histogram: list[int]  # item k counts the lengths over 2**(k-1), up to 2**k
    shared: int = 0  # how many more tokens the documents have than `real`


def count_totals(
    lengths: NDArray[Any],
    bounds: NDArray[Any],
    targets: int,
    layout: Layout,
    documents: NDArray[Any] | None = None,
) -> Totals:
    """Count the totals, where pack p holds slots with `lengths[bounds[p]:bounds[p + 1]]` tokens.

    If the slots hold trees, `documents` has the lengths of the documents in them.
    """
    documents = lengths if documents is None else documents
    packs = len(bounds) - 1
    real = int(lengths.sum(dtype=np.int64))
    slots = int(layout.slots(lengths).sum(dtype=np.int64))
    return Totals(
        packs=packs,
        documents=len(documents),
        real=real,
        targets=targets,
        alignment_padding=slots - real,
        tail_padding=packs * layout.pack_size - slots,
        most_documents=int(np.diff(bounds).max(initial=0)),
        length_histogram=np.bincount(np.frexp(documents - 1.0)[1]).tolist(),
        shared=int(documents.sum(dtype=np.int64)) - real,
    )


def add_totals(parts: Sequence[Totals]) -> Totals:
    histograms = zip_longest(*(part.length_histogram for part in parts), fillvalue=0)
    return Totals(
        packs=sum(part.packs for part in parts),
        documents=sum(part.documents for part in parts),
        real=sum(part.real for part in parts),
        targets=sum(part.targets for part in parts),
        alignment_padding=sum(part.alignment_padding for part in parts),
        tail_padding=sum(part.tail_padding for part in parts),
        most_documents=max((part.most_documents for part in parts), default=0),
        length_histogram=[sum(counts) for counts in histograms],
        shared=sum(part.shared for part in parts),
    )
