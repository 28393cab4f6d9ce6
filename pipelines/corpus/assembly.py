"""Assemble planned packs from the spills, as the blocks of a shard.

Plain packs are gathered many at a time. Packs with extras are folded one by one, even without
trees, since a document alone is a tree of one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.folding import fold
from thdpack.packing.format.block import Block, slot_starts
from thdpack.packing.format.extras import DOCUMENT_FIELD, TOKEN_FIELD, WEIGHT, Extras, with_prefix
from thdpack.packing.format.shard import BLOCK_TOKENS
from thdpack.packing.layout import Layout
from thdpack.packing.pack import NO_GROUP, ORIGIN, Pack, real_token_mask, rows_alone
from thdpack.pipelines.corpus.spill import KEY, NOT_TARGET, DocumentTable, starts_of
from thdpack.pipelines.corpus.spill_set import TokenReader

_BLOCKS_A_GATHER = 4  # few enough that their memory is reused, which is faster than getting more


@dataclass(frozen=True, kw_only=True)
class Assembler:
    """Makes blocks. Pack p holds the pieces `table[bounds[p]:bounds[p + 1]]`."""

    layout: Layout
    token_type: str
    pad_id: int
    extras: Extras

    def blocks(
        self, reader: TokenReader, table: DocumentTable, bounds: NDArray[Any]
    ) -> Iterator[Block]:
        if self.extras:
            return self._folded_blocks(reader, table, bounds)
        return self._plain_blocks(reader, table, bounds)

    def _plain_blocks(
        self, reader: TokenReader, table: DocumentTable, bounds: NDArray[Any]
    ) -> Iterator[Block]:
        size = self.layout.pack_size
        width = max(reader.token_bytes, np.dtype(self.token_type).itemsize)
        step = max(1, BLOCK_TOKENS // size)
        for _, pieces, own_bounds in _runs_of_packs(table, bounds, _BLOCKS_A_GATHER * step):
            tokens = np.full((len(own_bounds) - 1, size), self.pad_id, dtype=f"<u{width}")
            reader.gather(pieces, self._starts(pieces, own_bounds), tokens.ravel())
            for first, block_pieces, block_bounds in _runs_of_packs(pieces, own_bounds, step):
                yield self._plain_block(tokens[first : first + step], block_pieces, block_bounds)

    def _plain_block(
        self, tokens: NDArray[Any], table: DocumentTable, bounds: NDArray[Any]
    ) -> Block:
        starts = self._starts(table, bounds)
        loss_mask = real_token_mask(table["length"], np.diff(starts, append=tokens.size))
        ids = self._take_out_mask(tokens, loss_mask)
        origins = _origins(table, loss_mask[starts])
        loss_mask[starts] = False
        return Block.assemble(
            input_ids=ids,
            loss_mask=loss_mask.reshape(tokens.shape),
            bounds=bounds,
            lengths=table["length"],
            origins=origins,
            layout=self.layout,
        )

    def _starts(self, table: DocumentTable, bounds: NDArray[Any]) -> NDArray[np.int64]:
        """Where each piece starts if the packs lie end to end."""
        pack = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        return pack * self.layout.pack_size + slot_starts(table["length"], bounds, self.layout)

    def _take_out_mask(self, tokens: NDArray[Any], loss_mask: NDArray[np.bool_]) -> NDArray[Any]:
        """The ids of a spill's tokens. `loss_mask` is cleared where they are no targets."""
        if tokens.itemsize == 4:
            if tokens.max() >= NOT_TARGET:
                loss_mask &= tokens.ravel() < NOT_TARGET
                tokens &= ~NOT_TARGET
            tokens = tokens.view("<i4")
        return tokens.astype(self.token_type, copy=False)

    def _folded_blocks(
        self, reader: TokenReader, table: DocumentTable, bounds: NDArray[Any]
    ) -> Iterator[Block]:
        tokens = np.add.reduceat(table["length"], bounds[:-1], dtype=np.int64)
        blocks = starts_of(np.maximum(tokens, self.layout.pack_size)) // BLOCK_TOKENS
        firsts = np.flatnonzero(np.diff(blocks, prepend=-1))
        for first, stop in pairwise([*firsts, len(blocks)]):
            packs = pairwise(bounds[first : stop + 1])
            yield Block.of_packs([self._pack(reader, table[slice(*pack)]) for pack in packs])

    def _pack(self, reader: TokenReader, table: DocumentTable) -> Pack:
        tokens, values = reader.end_to_end(table), reader.values(table, self.extras.values)
        mask, starts = np.ones(len(tokens), dtype=np.bool_), starts_of(table["length"])
        ids = self._take_out_mask(tokens, mask)
        origins = _origins(table, mask[starts])
        mask[starts] = origins["cut_target"]  # its weight is kept, for a repack
        weights = values[WEIGHT] * mask if self.extras.weights else None
        mask[starts] = False
        pack = fold(
            ids,
            mask,
            table["length"],
            table["shared"],
            origins,
            layout=self.layout,
            pad_id=self.pad_id,
        )
        return replace(
            pack,
            trees=pack.trees if self.extras.trees else None,
            weights=weights,
            groups=_group_numbers(table) if self.extras.groups else None,
            document_fields={n: v[starts] for n, v in with_prefix(DOCUMENT_FIELD, values).items()},
            token_fields=with_prefix(TOKEN_FIELD, values),
        )


def _origins(table: DocumentTable, first_is_target: NDArray[np.bool_]) -> NDArray[np.void]:
    origins = np.empty(len(table), dtype=ORIGIN)
    for name in KEY:
        origins[name] = table[name]
    origins["cut_target"] = first_is_target & (table["piece"] > 0)
    return origins


def _group_numbers(table: DocumentTable) -> NDArray[np.int32]:
    """For a pack's pieces, the number of each one's group. They count up as they first appear."""
    groups, numbers = np.full(len(table), NO_GROUP, dtype=np.int32), dict[tuple[int, ...], int]()
    members = table[table["group_size"] > 0]
    columns = (members["source"], rows_alone(members["row"]), members["copy"])
    keys = zip(*(column.tolist() for column in columns), strict=True)
    groups[table["group_size"] > 0] = [numbers.setdefault(key, len(numbers)) for key in keys]
    return groups


def _runs_of_packs(
    table: DocumentTable, bounds: NDArray[Any], step: int
) -> Iterator[tuple[int, DocumentTable, NDArray[Any]]]:
    """Each run of `step` packs: the number of its first pack, its pieces and its bounds."""
    packs = len(bounds) - 1
    for first in range(0, packs, step):
        yield first, *slice_packs(table, bounds, first, min(first + step, packs))


def slice_packs(
    table: DocumentTable, bounds: NDArray[Any], first: int, stop: int
) -> tuple[DocumentTable, NDArray[Any]]:
    """The pieces and bounds of packs `first` to `stop`."""
    return table[bounds[first] : bounds[stop]], bounds[first : stop + 1] - bounds[first]
