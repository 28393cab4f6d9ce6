"""What each of a rank's targets adds to the loss, and to which source's.

This is worked out on the host, while the device is busy. A pack of plain documents from one source
needs nothing on the device.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from thdpack.train.context_parallel import LocalBatch
from thdpack.train.data.batch import IGNORE_INDEX, Batch, upload


def sources_of(batch: Batch) -> NDArray[np.int32]:
    """[N]. A batch that was made by hand may name no sources."""
    if batch.sources is None:
        return np.zeros(len(batch.cu_seqlens) - 1, dtype=np.int32)
    return batch.sources.numpy()


def document_tokens(batch: Batch) -> int:
    """The pack's real tokens, where a shared token counts once for each document that holds it."""
    counts = batch.document_counts
    return int(batch.cu_seqlens[-1] if counts is None else counts.sum())


def documents_with_targets(batch: Batch) -> int:
    return int(np.count_nonzero(np.bincount(batch.targets().documents.numpy())))


class _Terms(NamedTuple):
    """The documents' targets on this rank, on the device. A shared one is listed for each."""

    labels: torch.Tensor  # int64: which of the rank's labels it is
    sources: torch.Tensor  # int64
    weights: torch.Tensor  # float64


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """One rank's part of a pack's loss. Sources are numbered within the pack's dataset."""

    weights: torch.Tensor | None  # float32, for `LocalBatch.target_indices`; None if all are 1
    # For each source up to the pack's last: its targets, and what its loss is a mean over.
    counts: NDArray[np.int64]  # [2, sources]; summed over the CP ranks, they are the pack's
    terms: _Terms | None  # None if the whole loss is the last source's

    @classmethod
    def of(cls, local: LocalBatch, *, by_document: bool) -> Self:
        batch, device = local.batch, local.labels.device
        sources = sources_of(batch)
        size = int(sources.max()) + 1
        mixed = (sources != size - 1).any()
        counts = np.zeros((2, size), dtype=np.int64)
        if not (mixed or by_document or batch.weights is not None):
            counts[:, -1] = len(local.target_indices)
            return cls(weights=None, counts=counts, terms=None)

        local.weights_watch.done = True
        positions, documents, weights = (each.numpy() for each in batch.targets())
        held = _label_numbers(local)[positions]
        own = np.flatnonzero(held >= 0)
        labels, own_sources = held[own], sources[documents[own]].astype(np.int64)
        counts[:] = np.bincount(own_sources, minlength=size)
        if by_document:
            weights = weights / np.bincount(documents)[documents]
            firsts = own[np.diff(documents, prepend=-1)[own] > 0]  # so one rank counts a document
            counts[1] = np.bincount(sources[documents[firsts]], minlength=size)
        weights = weights[own].astype(np.float64)

        def on_device(values: NDArray[np.generic]) -> torch.Tensor:
            return upload(torch.from_numpy(values), device)

        weighted = by_document or batch.weights is not None
        return cls(
            weights=on_device(np.bincount(labels, weights).astype("f4")) if weighted else None,
            counts=counts,
            terms=_Terms(*map(on_device, (labels, own_sources, weights))) if mixed else None,
        )

    def add_by_source(self, sums: torch.Tensor, loss: torch.Tensor, losses: torch.Tensor) -> None:
        """Add the weighted `loss` to the sources' float64 `sums`. `losses` has each label's own."""
        if self.terms is None:
            sums[self.counts.shape[1] - 1].add_(loss)
        else:
            labels, sources, weights = self.terms
            sums.index_add_(0, sources, losses.index_select(0, labels) * weights)


def _label_numbers(local: LocalBatch) -> NDArray[np.int64]:
    """For each position of the pack, its place in `local.target_indices`, or -1."""
    positions, labels = local.positions.numpy(), local.batch.labels.numpy()
    positions = positions[(positions >= 0) & (labels[positions] != IGNORE_INDEX)]
    numbers = np.full(len(labels), -1)
    numbers[positions] = np.arange(len(positions))
    return numbers
