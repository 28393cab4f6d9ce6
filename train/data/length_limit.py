"""A limit on the length of documents, and whether a dataset keeps to it."""

from dataclasses import dataclass

import numpy as np

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError


@dataclass(frozen=True, kw_only=True)
class LengthLimit:
    """The longest document that a model runs exactly, why, and the flags that lift the limit."""

    tokens: int
    reason: str
    remedies: tuple[str, ...] = ()

    def check_length(self, length: int, holder: str) -> None:
        """Refuse a longer document. `holder` names the pack or the dataset that has it."""
        if length > self.tokens:
            remedies = (*self.remedies, f"data built with --pack-size {self.tokens}")
            raise ThdpackError(
                f"The model takes documents of {self.tokens} tokens at most ({self.reason}), and "
                f"{holder} has one of {length} or more. Use {', or '.join(remedies)}."
            )

    def check_dataset(self, dataset: Dataset) -> None:
        self.check_length(length_beyond(dataset, self.tokens) or 0, str(dataset.location))


def length_beyond(dataset: Dataset, limit: int) -> int | None:
    """A length over `limit` that some document reaches, or None if none is that long.

    The manifest or the index nearly always tells. Only packs that they leave in doubt are read.
    """
    bins = [k for k, count in enumerate(dataset.manifest.totals.length_histogram) if count]
    if min(2 ** max(bins, default=0), dataset.layout.pack_size) <= limit:
        return None
    documents, tokens, squares = (
        dataset.index[name].astype(float) for name in ("documents", "real_tokens", "attention_cost")
    )
    if dataset.manifest.extras.trees:
        # The cost is 2 * depth + 1 for each position, and no less than that of any one path.
        at_least, at_most = (squares / tokens + 1) / 2, np.sqrt(squares)
    else:
        # Samuelson's inequality bounds the largest of some numbers by their mean and variance.
        spread = np.sqrt((documents - 1) * np.maximum(documents * squares - tokens**2, 0))
        at_least, at_most = squares / tokens, (tokens + spread) / documents
    if (longest := int(at_least.max())) > limit:
        return longest
    for pack in np.flatnonzero(at_most > limit + 0.5):
        if (longest := int(dataset[int(pack)].lengths().max())) > limit:
            return longest
    return None
