"""A block: consecutive packs as flat arrays, stored as one Arrow record batch.

In shapes, T is the pack size, P the number of packs in the block, S of slots and N of documents.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from thdpack.packing.format.extras import Extras, extra_columns, pack_attributes
from thdpack.packing.layout import Layout
from thdpack.packing.pack import ORIGIN, Pack, real_token_mask

TOKEN_TYPES = ("uint8", "uint16", "int32")
_ORIGIN_COLUMNS = ORIGIN.names or ()
_VERSION_1_COLUMNS = 4 + len(_ORIGIN_COLUMNS)

# One pack's record in the index, from which the loader orders an epoch without opening a shard.
# `attention_cost` is the sum of the documents' squared lengths, with a shared token counted once.
# `checksum` is of the ids, so that damage to a shard can be traced to a pack.
INDEX = np.dtype(
    [
        ("real_tokens", "<i4"),
        ("target_tokens", "<i4"),
        ("documents", "<i4"),
        ("checksum", "<u4"),
        ("attention_cost", "<i8"),
    ]
)


def token_type_for(vocab_size: int) -> str:
    """The narrowest type that holds every id below `vocab_size`."""
    return next(name for name in TOKEN_TYPES if vocab_size - 1 <= np.iinfo(name).max)


def schema(pack_size: int, token_type: str, extras: Extras) -> pa.Schema:
    """The Arrow schema of a shard."""
    return pa.schema(
        [
            ("input_ids", pa.list_(pa.type_for_alias(token_type), pack_size)),
            ("loss_mask", pa.list_(pa.bool_(), pack_size)),
            ("cu_seqlens", pa.list_(pa.int32())),
            ("cu_seqlens_padded", pa.list_(pa.int32())),
            *((name, pa.list_(pa.from_numpy_dtype(ORIGIN[name]))) for name in _ORIGIN_COLUMNS),
            *((name, pa.list_(pa.type_for_alias(kind))) for name, kind in extras.columns().items()),
        ]
    )


def slot_starts(lengths: NDArray[Any], bounds: NDArray[Any], layout: Layout) -> NDArray[np.int64]:
    """Where each document starts in its pack, if pack p holds documents `bounds[p]:bounds[p+1]`."""
    slots = layout.slots(lengths.astype(np.int64))
    before = np.cumsum(slots) - slots
    starts: NDArray[np.int64] = before - np.repeat(before[bounds[:-1]], np.diff(bounds))
    return starts


class Column(NamedTuple):
    """A column of lists: pack p has `values[bounds[p]:bounds[p + 1]]`."""

    values: NDArray[Any]
    bounds: NDArray[Any]

    @classmethod
    def join(cls, lists: Sequence[NDArray[Any]]) -> "Column":
        return cls(np.concatenate(lists), np.cumsum([0, *map(len, lists)]))

    def of_pack(self, number: int) -> NDArray[Any]:
        return self.values[self.bounds[number] : self.bounds[number + 1]]


@dataclass(frozen=True, kw_only=True, slots=True)
class Block:
    """Consecutive packs of a shard, with each field of all of them in one array."""

    input_ids: NDArray[Any]  # [P, T]
    mask_bits: NDArray[np.uint8]  # [P * T / 8], least significant bit first
    bounds: NDArray[Any]  # [P + 1]: pack p holds documents bounds[p]:bounds[p + 1]
    slot_bounds: NDArray[Any]  # [P + 1], the same for slots; without trees it equals `bounds`
    cu_seqlens: NDArray[np.int32]  # [S + P], pack after pack
    cu_seqlens_padded: NDArray[np.int32]  # [S + P]
    origins: NDArray[np.void]  # [N]
    extras: dict[str, Column] = field(default_factory=dict)

    @classmethod
    def assemble(
        cls,
        *,
        input_ids: NDArray[Any],
        loss_mask: NDArray[np.bool_],
        bounds: NDArray[Any],
        lengths: NDArray[Any],
        origins: NDArray[np.void],
        layout: Layout,
    ) -> "Block":
        """Make a block from [P, T] ids and masks, with each document at its `slot_starts`."""
        ends = np.cumsum(lengths, dtype=np.int64)
        ends -= np.repeat((ends - lengths)[bounds[:-1]], np.diff(bounds))
        starts = slot_starts(lengths, bounds, layout)
        return cls(
            input_ids=input_ids,
            mask_bits=np.packbits(loss_mask, bitorder="little"),
            bounds=bounds,
            slot_bounds=bounds,
            cu_seqlens=np.insert(ends, bounds[:-1], 0).astype(np.int32),
            cu_seqlens_padded=np.insert(starts, bounds[1:], layout.pack_size).astype(np.int32),
            origins=origins,
        )

    @classmethod
    def of_packs(cls, packs: Sequence[Pack]) -> "Block":
        """Make a block of packs that all have the same extras."""
        origins = Column.join([pack.origins for pack in packs])
        cu_seqlens = Column.join([pack.cu_seqlens for pack in packs])
        extras = [extra_columns(pack) for pack in packs]
        return cls(
            input_ids=np.stack([pack.input_ids for pack in packs]),
            mask_bits=np.packbits([pack.loss_mask for pack in packs], bitorder="little"),
            bounds=origins.bounds,
            slot_bounds=cu_seqlens.bounds - np.arange(len(packs) + 1),
            cu_seqlens=cu_seqlens.values,
            cu_seqlens_padded=np.concatenate([pack.cu_seqlens_padded for pack in packs]),
            origins=origins.values,
            extras={name: Column.join([own[name] for own in extras]) for name in extras[0]},
        )

    @property
    def has_trees(self) -> bool:
        return "leaf" in self.extras

    def __len__(self) -> int:
        return len(self.input_ids)

    def pack(self, number: int) -> Pack:
        size = self.input_ids.shape[1]
        first, stop = self.bounds[number : number + 2].tolist()
        first_slot, stop_slot = self.slot_bounds[number : number + 2].tolist()
        slots = slice(first_slot + number, stop_slot + number + 1)
        extras = {name: column.of_pack(number) for name, column in self.extras.items()}
        byte, bit = divmod(number * size, 8)
        bits = np.unpackbits(self.mask_bits[byte : byte + size // 8 + 2], bitorder="little")
        return Pack(
            input_ids=self.input_ids[number],
            loss_mask=bits[bit : bit + size].view(np.bool_),
            cu_seqlens=self.cu_seqlens[slots],
            cu_seqlens_padded=self.cu_seqlens_padded[slots],
            origins=self.origins[first:stop],
            **(pack_attributes(extras) if extras else {}),
        )

    def loss_mask(self) -> NDArray[np.bool_]:
        """[P, T]: the loss masks, one boolean a token."""
        bits = np.unpackbits(self.mask_bits, count=self.input_ids.size, bitorder="little")
        return bits.view(np.bool_).reshape(self.input_ids.shape)

    def flattened(self) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The ids and loss masks of all documents, end to end. Both are copies."""
        if not self.has_trees:
            real = real_token_mask(self.filled(), self.slots())
            return self.input_ids.ravel()[real], self.loss_mask().ravel()[real]
        packs = map(self.pack, range(len(self)))
        ids = np.concatenate([pack.input_ids[pack.paths()] for pack in packs])
        return ids, self.extras["document_mask"].values.copy()

    def lengths(self) -> NDArray[np.int64]:
        """[N]: the documents' lengths."""
        return self.extras["length"].values.astype(np.int64) if self.has_trees else self.filled()

    def filled(self) -> NDArray[np.int64]:
        """[S]: the real tokens in each slot."""
        return self._spans(self.cu_seqlens)

    def slots(self) -> NDArray[np.int64]:
        """[S]: the slots' sizes. Laid end to end they cover `input_ids`."""
        return self._spans(self.cu_seqlens_padded)

    def _spans(self, running: NDArray[np.int32]) -> NDArray[np.int64]:
        between_packs = self.slot_bounds[1:-1] + np.arange(len(self) - 1)
        return np.delete(np.diff(running.astype(np.int64)), between_packs)

    def index(self) -> NDArray[np.void]:
        """[P] of INDEX: the packs' records for the index."""
        filled, index = self.filled(), np.empty(len(self), dtype=INDEX)
        index["real_tokens"] = np.add.reduceat(filled, self.slot_bounds[:-1])
        if self.has_trees:
            for number, pack in enumerate(map(self.pack, range(len(self)))):
                assert pack.trees
                segments = pack.trees.segments(pack.cu_seqlens_padded)
                index["attention_cost"][number] = segments.attention_cost()
                index["target_tokens"][number] = np.count_nonzero(pack.trees.document_mask)
        else:
            index["attention_cost"] = np.add.reduceat(filled * filled, self.slot_bounds[:-1])
            index["target_tokens"] = [np.count_nonzero(mask) for mask in self.loss_mask()]
        index["checksum"] = [xxhash.xxh3_64_intdigest(ids) % 2**32 for ids in self.input_ids]
        index["documents"] = np.diff(self.bounds)
        return index

    def to_arrow(self, schema: pa.Schema) -> pa.RecordBatch:
        packs, size = self.input_ids.shape
        mask = pa.Array.from_buffers(pa.bool_(), packs * size, [None, pa.py_buffer(self.mask_bits)])
        boundaries = self.slot_bounds + np.arange(packs + 1)
        lists = [
            Column(self.cu_seqlens, boundaries),
            Column(self.cu_seqlens_padded, boundaries),
            *(Column(self.origins[name], self.bounds) for name in _ORIGIN_COLUMNS),
            *(self.extras[name] for name in schema.names[_VERSION_1_COLUMNS:]),
        ]
        columns = [
            pa.FixedSizeListArray.from_arrays(_arrow(self.input_ids.ravel()), size),
            pa.FixedSizeListArray.from_arrays(mask, size),
            *(
                pa.ListArray.from_arrays(_arrow(bounds.astype(np.int32)), _arrow(values))
                for values, bounds in lists
            ),
        ]
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> "Block":
        """Read a record batch without copying tokens. Raises ValueError if it is malformed."""
        batch.validate(full=True)
        bounds, one_more = _numpy(batch["source"].offsets), np.arange(len(batch) + 1)
        names = batch.schema.names
        extras = {
            name: Column(_numpy(batch[name].values), _numpy(batch[name].offsets))
            for name in names[_VERSION_1_COLUMNS:]
        }
        slot_bounds = _numpy(batch["cu_seqlens"].offsets) - one_more if "leaf" in extras else bounds
        for name in names[2:_VERSION_1_COLUMNS]:
            expected = slot_bounds + one_more if name.startswith("cu_") else bounds
            if expected[0] or not np.array_equal(_numpy(batch[name].offsets), expected):
                raise ValueError(f"{name} does not have an entry for each document")
        if any(column.null_count or column.values.null_count for column in batch.columns):
            raise ValueError("it holds nulls")
        origins = np.empty(bounds[-1], dtype=ORIGIN)
        for name in _ORIGIN_COLUMNS:
            origins[name] = _numpy(batch[name].values)
        return cls(
            input_ids=_numpy(batch["input_ids"].values).reshape(len(batch), -1),
            mask_bits=np.frombuffer(batch["loss_mask"].values.buffers()[1], dtype=np.uint8),
            bounds=bounds,
            slot_bounds=slot_bounds,
            cu_seqlens=_numpy(batch["cu_seqlens"].values),
            cu_seqlens_padded=_numpy(batch["cu_seqlens_padded"].values),
            origins=origins,
            extras=extras,
        )


# These two avoid `pa.array` and `to_numpy`, which import pandas if it is installed. That import
# takes longer than writing a shard.
def _arrow(values: NDArray[Any]) -> pa.Array:
    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else values
    buffer = pa.py_buffer(np.ascontiguousarray(data))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def _numpy(array: pa.Array) -> NDArray[Any]:
    buffer, stop = array.buffers()[1] or b"", array.offset + len(array)
    if array.type == pa.bool_():
        bits = np.unpackbits(np.frombuffer(buffer, dtype=np.uint8), bitorder="little")
        return bits[array.offset : stop].view(np.bool_)
    dtype = "float32" if array.type == pa.float32() else str(array.type)
    return np.frombuffer(buffer, dtype=dtype, count=stop)[array.offset :]
