"""A layout: the backend, CP size and pack size that data is packed for."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from typing import Any

import click
from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError
from thdpack.packing.options import check_options, option

MAX_PACK_SIZE = 1 << 24
# TE's THD kernels keep a pack's boundaries in 48 KiB of shared memory.
TE_DOCUMENT_LIMIT = 12_287
TE_ALL_GATHER_DOCUMENT_LIMIT = TE_DOCUMENT_LIMIT // 2
CONTIGUOUS_FLAG = "--backend-option split=contiguous"


@dataclass(frozen=True, kw_only=True)
class _Needs:
    """What a backend asks of a pack."""

    chunks: int | None = None  # equal chunks of every slot that each CP rank takes
    document_limit: int | None = None
    trees: bool = True  # whether it can attend over them


# The one list of backends. Each name is a module in thdpack.train.backends.
_NEEDS = {
    "te": _Needs(chunks=2, document_limit=TE_DOCUMENT_LIMIT, trees=False),
    "magi": _Needs(),
    "torch": _Needs(),
}
BACKENDS = tuple(_NEEDS)


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ThdpackError(f"--backend is {backend!r}; use one of {', '.join(BACKENDS)}.")


def needed_alignment(backend: str, cp_size: int) -> int:
    """What every slot must be a multiple of, for this backend to split it over the CP ranks."""
    check_backend(backend)
    chunks = _NEEDS[backend].chunks
    return chunks * cp_size if chunks and cp_size > 1 else 1


def takes_trees(backend: str) -> bool:
    check_backend(backend)
    return _NEEDS[backend].trees


def is_contiguous(backend: str, options: Mapping[str, str] | None) -> bool:
    """Whether this is TE giving each CP rank one run of the pack, which needs no alignment."""
    return backend == "te" and (options or {}).get("split") == "contiguous"


@dataclass(frozen=True, kw_only=True)
class Layout:
    backend: str = option(
        "The attention backend that will read it.", default=MISSING, type=click.Choice(BACKENDS)
    )
    pack_size: int = option(
        "Tokens in a pack, padding included.",
        default=MISSING,
        least=2,
        most=MAX_PACK_SIZE,
        metavar="N",
    )
    cp_size: int = option("The context-parallel size.", default=1, least=1, metavar="C")
    align: int = option("Make slots a multiple of N too.", default=1, least=1, metavar="N")
    max_documents: int | None = option("At most N documents in a pack.", least=1, metavar="N")

    def __post_init__(self) -> None:
        check_backend(self.backend)
        check_options(self)
        if extra := self.pack_size % self.alignment:
            below = self.pack_size - extra
            near = " or ".join(str(size) for size in (below, below + self.alignment) if size)
            raise ThdpackError(
                f"--pack-size {self.pack_size} is not a multiple of the alignment, "
                f"{self.alignment} (backend {self.backend}, CP size {self.cp_size}, "
                f"--align {self.align}). Use --pack-size {near}."
            )

    @property
    def alignment(self) -> int:
        """Every document's slot is a multiple of this."""
        return math.lcm(needed_alignment(self.backend, self.cp_size), self.align)

    @property
    def document_limit(self) -> int | None:
        """The most documents that a pack may hold, if there is a limit."""
        own = _NEEDS[self.backend].document_limit
        return min(filter(None, (own, self.max_documents)), default=None)

    def slots(self, lengths: NDArray[Any]) -> NDArray[Any]:
        """Each length, rounded up to the alignment."""
        alignment = self.alignment
        return lengths if alignment == 1 else (lengths + (alignment - 1)) // alignment * alignment
