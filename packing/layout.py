"""A layout: the back end, CP size and pack size that data is packed for."""

import math
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError

BACKENDS = ("te", "magi", "torch")
MAX_PACK_SIZE = 1 << 24
# TE's THD kernels keep a pack's boundaries in 48 KiB of shared memory.
TE_DOCUMENT_LIMIT = 12_287


def needed_alignment(backend: str, cp_size: int) -> int:
    """Under TE each rank takes two equal pieces of every slot. The others split as they like."""
    return 2 * cp_size if backend == "te" and cp_size > 1 else 1


@dataclass(frozen=True, kw_only=True)
class Layout:
    backend: str
    pack_size: int
    cp_size: int = 1
    align: int = 1
    max_documents: int | None = None

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise ThdpackError(f"--backend is {self.backend!r}; use one of {', '.join(BACKENDS)}.")
        for name in ("pack_size", "cp_size", "align", "max_documents"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                flag = name.replace("_", "-")
                raise ThdpackError(f"--{flag} is {value!r}; give a whole number of 1 or more.")
        if not 2 <= self.pack_size <= MAX_PACK_SIZE:
            raise ThdpackError(f"--pack-size is {self.pack_size}; give 2 to {MAX_PACK_SIZE}.")
        if extra := self.pack_size % self.alignment:
            below = self.pack_size - extra
            near = " or ".join(str(size) for size in (below, below + self.alignment) if size)
            raise ThdpackError(
                f"--pack-size {self.pack_size} is not a multiple of the alignment, "
                f"{self.alignment} (back end {self.backend}, CP size {self.cp_size}, "
                f"--align {self.align}). Use --pack-size {near}."
            )

    @property
    def alignment(self) -> int:
        """Every document's slot is a multiple of this."""
        return math.lcm(needed_alignment(self.backend, self.cp_size), self.align)

    @property
    def document_limit(self) -> int | None:
        """The most documents that a pack may hold, if there is a limit."""
        own = TE_DOCUMENT_LIMIT if self.backend == "te" else None
        return min(filter(None, (own, self.max_documents)), default=None)

    def slots(self, lengths: NDArray[Any]) -> NDArray[Any]:
        """Each length, rounded up to the alignment."""
        alignment = self.alignment
        return lengths if alignment == 1 else (lengths + (alignment - 1)) // alignment * alignment
