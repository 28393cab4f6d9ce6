"""One pack of a local shard, checked by the index alone, without reading the rest of the shard.

A blend's first step may take one pack from each of many shards, and their checksums would delay it.
The index records a checksum of each pack's ids, three sums over its lengths, and its number of
targets. That misses damage to a mask that keeps the number, so check the shard afterwards.
"""

import numpy as np
import pyarrow as pa
import xxhash

from thdpack.packing.dataset import Dataset
from thdpack.packing.format.block import Block
from thdpack.packing.pack import Pack


def read_single_pack(dataset: Dataset, number: int) -> Pack | None:
    """The pack, or None if the index cannot vouch for it. Then open its shard, which says why."""
    if dataset.manifest.extras or not dataset.location.is_local:
        return None
    record = dataset.index[number]
    shard = int(dataset.shard_starts.searchsorted(number, side="right")) - 1
    place = number - int(dataset.shard_starts[shard])
    try:
        with pa.memory_map((dataset.location / dataset.manifest.shards[shard].file).path) as file:
            reader = pa.ipc.open_file(file.read_buffer())
        block, place = divmod(place, len(reader.get_batch(0)))  # all but the last are as long
        pack = Block.from_arrow(reader.get_batch(block)).pack(place)
        return pack if _is_intact(pack, record, dataset) else None
    except (ArithmeticError, LookupError, OSError, TypeError, ValueError, pa.ArrowException):
        return None


def _is_intact(pack: Pack, record: np.void, dataset: Dataset) -> bool:
    lengths = np.diff(pack.cu_seqlens).astype(np.int64)
    counted = {
        "real_tokens": pack.cu_seqlens[-1],
        "target_tokens": np.count_nonzero(pack.loss_mask),
        "documents": len(lengths),
        "attention_cost": lengths @ lengths,
        "checksum": xxhash.xxh3_64_intdigest(pack.input_ids.data) % 2**32,
    }
    offsets = [0, *dataset.layout.slots(lengths[:-1]).cumsum().tolist(), dataset.layout.pack_size]
    if any(record[name] != value for name, value in counted.items()):
        return False
    if pack.cu_seqlens_padded.tolist() != offsets:
        return False
    may_be_target, sources = pack.real_mask(), pack.origins["source"]
    may_be_target[offsets[:-1]] = False
    known = (sources >= 0) & (sources < len(dataset.manifest.sources))
    return bool(may_be_target[pack.loss_mask].all() and known.all())
