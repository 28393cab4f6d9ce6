"""What an encoder returns: a batch of documents as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.format.extras import WEIGHT
from thdpack.packing.pack import DOCUMENTS_IN_A_ROW
from thdpack.pipelines.remarks import Remarks
from thdpack.pipelines.rows import RowError

SPELLS_CONTROL_TOKEN = "spells_control_token"

Document = tuple[NDArray[np.uint32], NDArray[Any] | None]  # ids, and a loss mask or weights
_EMPTY: Document = (np.empty(0, np.uint32), None)


@dataclass(frozen=True, kw_only=True, slots=True)
class Encoded:
    """The documents of a batch of rows, laid end to end in the rows' order.

    A row gives one document, unless `documents_per_row` says how many each gives. A row that is
    empty or in `errors` gives one of length 0. A `loss_mask` of None makes every token a target.

    Each of `values` is parallel to `ids`, under the key "weight", "token.NAME" or "document.NAME".
    A document field is repeated over its document's tokens. A weight that is missing is 1, and a
    field that is missing is NaN.

    `group_sizes` is 0 for a document in no group, and otherwise the size of its row's group.
    """

    ids: NDArray[np.uint32]
    lengths: NDArray[np.int64]  # of each document
    loss_mask: NDArray[np.bool_] | None = None
    documents_per_row: NDArray[np.int64] | None = None
    values: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    group_sizes: NDArray[np.uint8] | None = None  # of each document; None if there is no group
    errors: dict[int, RowError] = field(default_factory=dict)  # by row
    remarks: Remarks = field(default_factory=Remarks)

    @classmethod
    def join(
        cls, results: Sequence[Document | list[Document] | RowError], remarks: Remarks
    ) -> Self:
        """Make a batch from each row's document, list of documents, or error."""
        documents, counts, errors = list[Document](), list[int](), dict[int, RowError]()
        for row, result in enumerate(results):
            own = [result] if isinstance(result, tuple) else result
            if isinstance(own, list) and len(own) > DOCUMENTS_IN_A_ROW:
                fault = (
                    f"The row has {len(own)} documents. Give at most {DOCUMENTS_IN_A_ROW} a row."
                )
                own = RowError("bad_boundaries", fault)
            if isinstance(own, RowError):
                errors[row], own = own, []
            documents += own or [_EMPTY]
            counts.append(len(own) or 1)
        loss_mask = None
        if any(mask is not None for _, mask in documents):
            loss_mask = np.concatenate(
                [np.ones(len(ids), np.bool_) if mask is None else mask for ids, mask in documents]
            )
        return cls(
            ids=np.concatenate([_EMPTY[0], *(ids for ids, _ in documents)]),
            lengths=np.array([len(ids) for ids, _ in documents], np.int64),
            documents_per_row=np.array(counts, np.int64) if len(documents) > len(counts) else None,
            errors=errors,
            remarks=remarks,
        ).with_targets(loss_mask)

    def with_targets(self, targets: NDArray[Any] | None) -> Self:
        """A copy with this loss mask, or with these weights, of which 0 is no target."""
        values = {key: own for key, own in self.values.items() if key != WEIGHT}
        if targets is not None and targets.dtype != np.bool_:
            weights, targets = targets.astype(np.float32), targets != 0
            weights[~targets] = 1  # as if the key were missing, so that batches make no difference
            if (weights != 1).any():
                values[WEIGHT] = weights
        return replace(self, loss_mask=targets, values=values)

    def without(self, documents: NDArray[np.bool_]) -> Self:
        """A copy that lacks these documents. A row that has none left gets an empty one."""
        rows, within_row = self.origins()
        left = np.bincount(rows[~documents], minlength=(within_row == 0).sum())
        listed = ~documents | ((left[rows] == 0) & (within_row == 0))
        tokens, sizes = (~documents).repeat(self.lengths), self.group_sizes
        kept = replace(
            self,
            ids=self.ids[tokens],
            lengths=np.where(documents, 0, self.lengths)[listed],
            loss_mask=None if self.loss_mask is None else self.loss_mask[tokens],
            documents_per_row=np.maximum(left, 1) if left.max(initial=0) > 1 else None,
            values={key: own[tokens] for key, own in self.values.items()},
            group_sizes=None if sizes is None else np.where(documents, 0, sizes)[listed],
        )
        if WEIGHT in kept.values and (kept.values[WEIGHT] == 1).all():
            del kept.values[WEIGHT]
        return kept

    def rejecting(self, errors: dict[int, RowError]) -> Self:
        """A copy in which these rows are bad too."""
        if not errors:
            return self
        kept = self.without(np.isin(self.origins()[0], list(errors)))
        return replace(kept, errors=errors | self.errors)

    def origins(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each document, its row in the batch and its number within that row."""
        documents, counts = np.arange(len(self.lengths)), self.documents_per_row
        if counts is None:
            return documents, np.zeros_like(documents)
        rows = np.repeat(np.arange(len(counts)), counts)
        return rows, documents - (np.cumsum(counts) - counts)[rows]
