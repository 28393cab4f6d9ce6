"""A length band: the token lengths of the documents that are taken from a source."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class LengthBand:
    """Both ends are included. A band with neither takes every document, and is false."""

    min_length: int | None = None
    max_length: int | None = None

    def __bool__(self) -> bool:
        return bool(self.settings)

    def __str__(self) -> str:
        if self.max_length is None:
            return f"{self.min_length or 1} tokens or more"
        return f"{self.min_length or 1} to {self.max_length} tokens"

    @property
    def settings(self) -> dict[str, int]:
        """The options that were given for it."""
        return {name: length for name, length in vars(self).items() if length is not None}

    def outside(self, lengths: NDArray[Any]) -> dict[str, NDArray[np.bool_]]:
        """Which lengths are not in the band, under the ledger's reason for each side."""
        return {
            "below_min_length": lengths < (self.min_length or 0),
            "above_max_length": lengths > (self.max_length or np.inf),
        }
