"""What happens to a document that is longer than a pack."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

POLICIES = (
    "split",  # cut it into full packs and a rest; no token is added or lost
    "truncate",  # keep its first pack
    "drop",  # leave it out
    "error",  # end the build
)


def default_policy(kind: str) -> str:
    """A piece of a conversation would teach an answer without its question."""
    return "drop" if kind in ("chat", "pairs") else "split"


def too_long(length: int, pack_size: int) -> str:
    return (
        f"the document has {length} tokens and --pack-size is {pack_size}. "
        "Raise it, or choose --overlong split, truncate or drop."
    )


def expand(counts: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For items that each yield `counts` outputs: each output's item, and its number within it."""
    item = np.repeat(np.arange(len(counts)), counts)
    return item, np.arange(len(item)) - (np.cumsum(counts) - counts)[item]


def split_lengths(
    lengths: NDArray[Any], pack_size: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Each piece's document, its number within it, and its length."""
    document, piece = expand(-(-lengths.astype(np.int64) // pack_size))
    return document, piece, np.minimum(lengths[document] - piece * pack_size, pack_size)
