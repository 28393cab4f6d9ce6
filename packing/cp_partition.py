"""Which rows of a pack each rank holds under Transformer Engine's context parallelism."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thdpack.packing.errors import ThdpackError


def te_rows(cu_seqlens_padded: ArrayLike, cp_size: int, cp_rank: int) -> NDArray[np.int64]:
    """Rank r takes pieces r and 2C-1-r of each slot's 2C equal pieces, which evens causal work."""
    assert 0 <= cp_rank < cp_size
    offsets = np.asarray(cu_seqlens_padded, dtype=np.int64)
    if cp_size == 1:
        return np.arange(offsets[-1], dtype=np.int64)
    piece, extra = np.divmod(np.diff(offsets), 2 * cp_size)
    if extra.any():
        slot = np.diff(offsets)[extra.argmax()]
        raise ThdpackError(
            f"A slot of {slot} rows cannot be cut into {2 * cp_size} equal pieces. "
            f"Build the data with --backend te --cp-size {cp_size}."
        )
    taken = np.array([cp_rank, 2 * cp_size - 1 - cp_rank])
    starts = (offsets[:-1, None] + piece[:, None] * taken).ravel()
    sizes = np.repeat(piece, 2)
    rows: NDArray[np.int64] = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
    return rows + np.arange(len(rows))
