"""Shards: the Arrow IPC files that hold the packs, one pack in each Arrow row."""

import bisect
import itertools
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.block import Block, schema
from thdpack.packing.format.checksums import checksummed, read_checked
from thdpack.packing.format.extras import NO_EXTRAS, Extras
from thdpack.packing.format.manifest import SHARDS, Manifest, ShardFile
from thdpack.packing.pack import Pack
from thdpack.packing.storage import Location

BLOCK_TOKENS = 1 << 20  # the most positions in a record batch, unless one pack is longer


def write_shard(
    location: Location,
    number: int,
    blocks: Iterable[Block],
    *,
    pack_size: int,
    token_type: str,
    extras: Extras = NO_EXTRAS,
) -> tuple[ShardFile, NDArray[np.void]]:
    """Write shard `number` at `location`. Returns its manifest entry and its part of the index."""
    indexes, columns = [], schema(pack_size, token_type, extras)
    with (
        checksummed(location) as file,
        pa.ipc.new_file(pa.PythonFile(file, mode="w"), columns) as writer,
    ):
        for block in blocks:
            writer.write_batch(block.to_arrow(columns))
            indexes.append(block.index())
    index = np.concatenate(indexes)
    stored = file.stored_as(f"{SHARDS}/{number:06d}", ".arrow")
    return ShardFile(**vars(stored), packs=len(index)), index


class Shard:
    """An open shard, checked against its checksum. A local one is memory-mapped."""

    def __init__(self, location: Location, entry: ShardFile, manifest: Manifest) -> None:
        data = read_checked(location, entry)
        try:
            reader = pa.ipc.open_file(pa.py_buffer(data))
            columns = schema(manifest.layout.pack_size, manifest.token_type, manifest.extras)
            if reader.schema != columns:
                raise ValueError("its columns are not those of the manifest's layout")
            batches = map(reader.get_batch, range(reader.num_record_batches))
            self.blocks = [Block.from_arrow(batch) for batch in batches]
            self._starts = [0, *itertools.accumulate(map(len, self.blocks))]
            if len(self) != entry.packs:
                raise ValueError(f"it holds {len(self)} packs, not {entry.packs}")
        except (ValueError, OSError, pa.ArrowException) as error:
            raise ThdpackError(f"{location} is not a valid shard: {error}. Rebuild it.") from None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: int) -> Pack:
        if not 0 <= number < len(self):
            raise IndexError(number)
        block = bisect.bisect_right(self._starts, number) - 1
        return self.blocks[block].pack(number - self._starts[block])
