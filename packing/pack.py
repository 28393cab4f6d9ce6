"""A pack: several documents laid end to end in a fixed number of positions.

Each document lies at the start of its *slot*, and padding fills the rest of the slot. Documents and
padding are told apart by the stored boundaries, never by token ids, since the pad id may also be a
real token. A slot may also hold a tree of several documents; see `tree.py`.

In shapes, T is the pack size, S the number of slots, N of documents, and D of all their tokens.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thdpack.packing.errors import ThdpackError, check_number
from thdpack.packing.tree import Trees, concatenated_ranges

IGNORE_INDEX = -100
NO_GROUP = -1

# Where a document came from: its source, its row there, which of a mixture's repeats it is (`copy`)
# and which piece of a split document. A piece's first token is never a target, so `cut_target`
# records whether it was one before the document was split.
ORIGIN = np.dtype(
    [("source", "<i4"), ("row", "<i8"), ("copy", "<i4"), ("piece", "<i4"), ("cut_target", "?")]
)

# A row can give several documents. The high bits of `row` hold the document's number in its row.
_ROW_BITS = 40
DOCUMENTS_IN_A_ROW = 1 << (63 - _ROW_BITS)  # at most


def stored_rows(rows: NDArray[np.int64], documents: NDArray[np.int64]) -> NDArray[np.int64]:
    """The values of `row`, for documents from these rows and with these numbers within them."""
    return rows + (documents << _ROW_BITS)


def rows_alone(stored: NDArray[np.int64]) -> NDArray[np.int64]:
    """The rows for these values of `row`, without the documents' numbers within them."""
    return stored % (1 << _ROW_BITS)


def numbers_in_row(stored: NDArray[np.int64]) -> NDArray[np.int64]:
    """The documents' numbers within their rows, for these values of `row`."""
    return stored >> _ROW_BITS


def row_and_document(stored: int) -> tuple[int, int]:
    """The row, and the document's number within it, for a value of `row`. Both count from 0."""
    document, row = divmod(stored, 1 << _ROW_BITS)
    return row, document


@dataclass(frozen=True, kw_only=True, slots=True)
class Document:
    """One document of a pack, as it would be if it were stored alone. Each array is [length]."""

    input_ids: NDArray[Any]
    loss_mask: NDArray[np.bool_]
    positions: NDArray[np.int64]  # where its tokens lie in the pack
    origin: np.void  # of ORIGIN
    weights: NDArray[np.float32] | None
    group: int | None
    fields: dict[str, Any]  # the kept ones: a float, or an array with one for each token


@dataclass(frozen=True, kw_only=True, slots=True)
class Pack:
    """One pack of a dataset. Its arrays may be read-only views of a memory-mapped shard."""

    input_ids: NDArray[Any]  # [T], in the stored type
    loss_mask: NDArray[np.bool_]  # [T], true where the token is a target; not shifted
    cu_seqlens: NDArray[np.int32]  # [S + 1], the running sum of the slots' real lengths
    cu_seqlens_padded: NDArray[np.int32]  # [S + 1], where each slot starts, and then T
    origins: NDArray[np.void]  # [N] of ORIGIN
    trees: Trees | None = None  # without them, each slot holds one document
    weights: NDArray[np.float32] | None = None  # [D], 0 where the token is no target
    groups: NDArray[np.int32] | None = None  # [N], from 0 in each pack, or NO_GROUP
    document_fields: dict[str, NDArray[np.float32]] = field(default_factory=dict)  # each [N]
    token_fields: dict[str, NDArray[np.float32]] = field(default_factory=dict)  # each [D]

    @property
    def max_seqlen(self) -> int:
        """The longest slot, padding included."""
        return int(np.diff(self.cu_seqlens_padded).max())

    def labels(self) -> NDArray[np.int64]:
        """For each position, the next token if that is a target, and otherwise -100."""
        labels = np.full(len(self.input_ids), IGNORE_INDEX, dtype=np.int64)
        np.copyto(labels[:-1], self.input_ids[1:], where=self.loss_mask[1:])
        return labels

    def position_ids(self) -> NDArray[np.int64]:
        """Each token's position within its document, from 0.

        The count goes on through the padding, so that padding never looks like a new document.
        """
        offsets = self.cu_seqlens_padded
        if self.trees:
            return self.trees.segments(offsets).position_ids(len(self.input_ids))
        return np.arange(offsets[-1], dtype=np.int64) - np.repeat(offsets[:-1], np.diff(offsets))

    def real_mask(self) -> NDArray[np.bool_]:
        """True on documents' tokens and false on padding."""
        return real_token_mask(np.diff(self.cu_seqlens), np.diff(self.cu_seqlens_padded))

    def lengths(self) -> NDArray[np.int32]:
        """[N]: each document's length."""
        return self.trees.length if self.trees else np.diff(self.cu_seqlens)

    def paths(self) -> NDArray[np.int64]:
        """[D]: the positions of the documents' tokens, one document after another."""
        if self.trees is None:
            return concatenated_ranges(self.cu_seqlens_padded[:-1], self.lengths())
        return self.trees.segments(self.cu_seqlens_padded).paths(self.trees.leaf, self.trees.length)

    def document_mask(self) -> NDArray[np.bool_]:
        """[D]: the documents' own loss masks. In a tree, `loss_mask` merges them."""
        return self.trees.document_mask if self.trees else self.loss_mask[self.real_mask()]

    def documents(self) -> list[Document]:
        """The pack flattened: each document with its own ids, mask, weights and kept fields."""
        paths, mask, ends = self.paths(), self.document_mask(), np.cumsum(self.lengths())
        groups = np.full(len(ends), NO_GROUP) if self.groups is None else self.groups
        return [
            Document(
                input_ids=self.input_ids[paths[span]],
                loss_mask=mask[span],
                positions=paths[span],
                origin=self.origins[n],
                weights=None if self.weights is None else self.weights[span],
                group=None if groups[n] == NO_GROUP else int(groups[n]),
                fields=self._fields(n, span),
            )
            for n, span in enumerate(map(slice, ends - self.lengths(), ends))
        ]

    def _fields(self, document: int, tokens: slice) -> dict[str, Any]:
        """A name may be a document field in one source and a token field in another."""
        fields: dict[str, Any] = {
            n: float(own[document]) for n, own in self.document_fields.items()
        }
        for name, own in self.token_fields.items():
            if np.isnan(fields.get(name, np.nan)):
                fields[name] = own[tokens]
        return fields


def real_token_mask(lengths: NDArray[Any], slots: NDArray[Any]) -> NDArray[np.bool_]:
    """For slots laid end to end, true on the first `lengths` positions of each."""
    runs = np.empty(2 * len(lengths), dtype=np.int64)
    runs[0::2], runs[1::2] = lengths, slots - lengths
    return np.repeat(np.arange(len(runs)) % 2 == 0, runs)


def te_rows(cu_seqlens_padded: ArrayLike, cp_size: int, cp_rank: int) -> NDArray[np.int64]:
    """The positions of a pack that one rank holds under Transformer Engine's context parallelism.

    At CP size C, each slot is cut into 2C equal chunks, and rank r takes chunks r and 2C - 1 - r.
    Pairing an early chunk with a late one gives every rank the same work in causal attention.
    """
    cp_size = check_number("cp_size", cp_size, 1)
    cp_rank = check_number("cp_rank", cp_rank, 0, cp_size - 1)
    offsets = np.asarray(cu_seqlens_padded, dtype=np.int64)
    if cp_size == 1:
        return np.arange(offsets[-1], dtype=np.int64)
    chunk, extra = np.divmod(np.diff(offsets), 2 * cp_size)
    if extra.any():
        slot = np.diff(offsets)[extra.argmax()]
        raise ThdpackError(
            f"A slot of {slot} tokens cannot be cut into {2 * cp_size} equal chunks. "
            f"Build the data with --backend te --cp-size {cp_size}."
        )
    taken = np.array([cp_rank, 2 * cp_size - 1 - cp_rank])
    starts = (offsets[:-1, None] + chunk[:, None] * taken).ravel()
    return concatenated_ranges(starts, np.repeat(chunk, 2))
