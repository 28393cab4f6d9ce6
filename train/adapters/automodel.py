"""NeMo Automodel: packs in the form that its `packed_sequence_thd_collater` takes."""

import os

import numpy as np
from torch.utils.data import Dataset

from thdpack.packing.blend import BlendSource, open_blend
from thdpack.packing.cache import DEFAULT_CACHE_BYTES
from thdpack.train.data.random_access import RandomAccess, require_plain

__all__ = ["PackedDataset"]


class PackedDataset(Dataset[dict[str, list[int]]]):
    """A recipe's `dataset._target_`. Labels are shifted, and -100 where there is no target.

    Name the `backend` and `cp_size` that the recipe uses, and data that is not aligned for them is
    refused: nothing later checks it. A blend whose stages have `steps` needs `global_batch`.
    """

    def __init__(
        self,
        path: BlendSource,
        *,
        backend: str = "te",
        cp_size: int = 1,
        global_batch: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        blend = open_blend(path, cache_dir, cache_bytes)
        require_plain(blend, "NeMo Automodel", backend, cp_size)
        blend.require(backend, cp_size)
        self._packs = RandomAccess(blend, global_batch)

    def __len__(self) -> int:
        return len(self._packs)

    def __getitem__(self, number: int) -> dict[str, list[int]]:
        pack = self._packs[number]
        return {
            "input_ids": pack.input_ids.tolist(),
            "labels": pack.labels().tolist(),
            "position_ids": pack.position_ids().tolist(),
            "seq_lens": np.diff(pack.cu_seqlens).tolist(),
            "seq_lens_padded": np.diff(pack.cu_seqlens_padded).tolist(),
        }
