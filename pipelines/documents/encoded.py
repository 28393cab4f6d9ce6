"""What an encoder returns: a batch of documents as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.pack import DOCUMENTS_IN_A_ROW
from thdpack.pipelines.remarks import Remarks
from thdpack.pipelines.rows import RowError

SPELLS_CONTROL_TOKEN = "spells_control_token"

Document = tuple[NDArray[np.uint32], NDArray[np.bool_] | None]  # ids, and which are targets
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
            loss_mask=loss_mask,
            documents_per_row=np.array(counts, np.int64) if len(documents) > len(counts) else None,
            errors=errors,
            remarks=remarks,
        )

    def origins(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each document, its row in the batch and its number within that row."""
        documents, counts = np.arange(len(self.lengths)), self.documents_per_row
        if counts is None:
            return documents, np.zeros_like(documents)
        rows = np.repeat(np.arange(len(counts)), counts)
        return rows, documents - (np.cumsum(counts) - counts)[rows]
