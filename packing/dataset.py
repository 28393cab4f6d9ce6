"""An open dataset: its manifest, its index and its packs."""

import functools
import itertools
import math
import operator
import os
import shlex
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError, check_number
from thdpack.packing.format.block import INDEX
from thdpack.packing.format.checksums import read_checked
from thdpack.packing.format.manifest import VALIDATION, read_manifest
from thdpack.packing.format.shard import Shard
from thdpack.packing.layout import (
    CONTIGUOUS_FLAG,
    TE_ALL_GATHER_DOCUMENT_LIMIT,
    Layout,
    is_contiguous,
    needed_alignment,
    takes_trees,
)
from thdpack.packing.pack import Pack
from thdpack.packing.storage import Location


class Dataset:
    """A packed dataset in a folder or at a URL: a sequence of packs."""

    def __init__(self, path: str | os.PathLike[str] | Location) -> None:
        self.location = Location(path)
        self.manifest = read_manifest(self.location)
        self.layout = self.manifest.layout
        counts = (shard.packs for shard in self.manifest.shards)
        self.shard_starts = np.array([0, *itertools.accumulate(counts)], dtype=np.int64)
        self._last: tuple[int, Shard] | None = None

    def __reduce__(self) -> tuple[type["Dataset"], tuple[Location]]:
        return Dataset, (self.location,)  # mapped files cannot go to another process

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    def __getitem__(self, number: int) -> Pack:
        """Read one pack. Only one shard is kept open, so read in order, or use the loader."""
        if not -len(self) <= number < len(self):
            raise IndexError(f"{self.location} has packs 0 to {len(self) - 1}, not {number}")
        number = operator.index(number) % len(self)
        shard = int(np.searchsorted(self.shard_starts, number, side="right")) - 1
        if (last := self._last) is None or last[0] != shard:
            last = self._last = shard, self.open_shard(shard)
        return last[1][number - int(self.shard_starts[shard])]

    def open_shard(self, number: int, copy: Location | None = None) -> Shard:
        """Check a shard against its checksum and open it, from a local `copy` if one is given."""
        entry = self.manifest.shards[number]
        return Shard(copy or self.location / entry.file, entry, self.manifest)

    @functools.cached_property
    def index(self) -> NDArray[np.void]:
        """For each pack: real_tokens, target_tokens, documents, checksum and attention_cost."""
        return self.open_index()

    def open_index(self, copy: Location | None = None) -> NDArray[np.void]:
        """Check the index and open it, from a local `copy` if one is given."""
        location = copy or self.location / self.manifest.index.file
        data = read_checked(location, self.manifest.index)
        header = index_header(len(self))
        if data[: len(header)] != header or len(data) != len(header) + len(self) * INDEX.itemsize:
            raise ThdpackError(f"{location} is not an index of {len(self)} packs. Rebuild it.")
        return np.frombuffer(data, dtype=INDEX, offset=len(header))

    def validation(self) -> "Dataset | None":
        """The validation split, if the build held one out."""
        if self.manifest.validation is None:
            return None
        split = Dataset(self.location / VALIDATION)
        if split.manifest.fingerprint != self.manifest.validation:
            raise ThdpackError(f"{split.location} belongs to another build. Run the build again.")
        return split

    def tokenizer_json(self) -> str | None:
        """The stored `tokenizer.json`. None for `bytes`, and for ids that came without one."""
        stored = self.manifest.tokenizer.stored if self.manifest.tokenizer else None
        return bytes(read_checked(self.location / stored.file, stored)).decode() if stored else None

    def serves(self, backend: str, cp_size: int = 1) -> bool:
        """Whether this backend can read the packs as they are, at this CP size."""
        return self._obstacle(backend, cp_size) is None

    def require(
        self, backend: str, cp_size: int = 1, options: Mapping[str, str] | None = None
    ) -> None:
        """Raise an error that gives the command to repack, unless the backend can read the packs.

        `options` are the backend's. Without them this asks what `serves` does.
        """
        if not takes_trees(backend):
            self.require_flat(f"The {backend} backend", backend, cp_size)
        if not (obstacle := self._obstacle(backend, cp_size)):
            self._require_gather_limit(backend, cp_size, options or {})
            return
        hint = ""
        if backend == "te" and cp_size > 1:
            other = self._contiguous_obstacle(cp_size)
            if is_contiguous(backend, options):
                if not other:
                    return
                obstacle = f"{obstacle}; with {CONTIGUOUS_FLAG}, {other}"
            elif not other:
                hint = f"With {CONTIGUOUS_FLAG}, thdpack's te backend needs no alignment. "
        raise ThdpackError(
            f"{self.location} cannot be read by {backend} at CP size {cp_size}: {obstacle}. {hint}"
            f"Repack it, without tokenizing again:\n  {self.repack_command(backend, cp_size)}"
        )

    def require_flat(
        self, who: str, backend: str | None = None, cp_size: int | None = None
    ) -> None:
        """Refuse trees, which `who` cannot take, with the command that flattens them.

        That repacks for this backend and CP size, or else for those that the data was built for.
        """
        if self.manifest.extras.trees:
            command = self.repack_command(
                backend or self.layout.backend, cp_size or self.layout.cp_size
            )
            raise ThdpackError(
                f"{who} cannot take the trees of {self.location}, which was built with "
                f"--share-prefixes. Repack it to flatten them, without tokenizing:\n  {command}"
            )

    def _require_gather_limit(self, backend: str, cp_size: int, options: Mapping[str, str]) -> None:
        """Refuse packs that suit TE's ring, but have too many documents for its all-gather."""
        gathers = is_contiguous(backend, options) or options.get("cp_comm") == "all_gather"
        most, limit = self.manifest.totals.most_documents, TE_ALL_GATHER_DOCUMENT_LIMIT
        if backend == "te" and cp_size > 1 and gathers and most > limit:
            raise ThdpackError(
                f"A pack of {self.location} holds {most} documents, but te takes at most {limit} "
                "with cp_comm=all_gather or split=contiguous. Leave that option out, or repack "
                f"with --max-documents {limit}."
            )

    def _contiguous_obstacle(self, cp_size: int) -> str | None:
        """Why TE cannot give each CP rank one run of every pack, or None if it can."""
        if self.layout.pack_size % cp_size:
            return f"the pack size, {self.layout.pack_size}, must divide by the CP size"
        if (most := self.manifest.totals.most_documents) > TE_ALL_GATHER_DOCUMENT_LIMIT:
            return f"a pack may hold {TE_ALL_GATHER_DOCUMENT_LIMIT} documents, and one has {most}"
        return None

    def _obstacle(self, backend: str, cp_size: int) -> str | None:
        """Why this backend cannot read the packs at this CP size, or None if it can."""
        wanted = self._layout_for(backend, cp_size)
        if self.manifest.extras.trees and not takes_trees(backend):
            return "it holds trees"
        needed, limit = wanted.alignment, wanted.document_limit
        if self.layout.alignment % needed:
            return f"that needs an alignment of {needed}, and the data has {self.layout.alignment}"
        most = self.manifest.totals.most_documents
        if limit and most > limit:
            return f"a pack holds {most} documents, and {backend} takes at most {limit}"
        return None

    def _layout_for(self, backend: str, cp_size: int) -> Layout:
        """The nearest layout for this backend. Its pack size is rounded up, so documents fit."""
        align, cp_size = self.layout.align, check_number("--cp-size", cp_size, 1)
        step = math.lcm(needed_alignment(backend, cp_size), align)
        pack_size = -(-self.layout.pack_size // step) * step
        return Layout(backend=backend, cp_size=cp_size, pack_size=pack_size, align=align)

    def repack_command(self, backend: str, cp_size: int) -> str:
        """The shell command that repacks this dataset for a backend and CP size, without trees."""
        layout, source = self._layout_for(backend, cp_size), self.location.absolute()
        words = ["thdpack", "build", source, "--pack-size", layout.pack_size]
        words += ["--backend", backend, "--cp-size", cp_size]
        if layout.align > 1:
            words += ["--align", layout.align]
        if self.layout.max_documents:
            words += ["--max-documents", self.layout.max_documents]
        words += ["--out", f"{str(source).rstrip('/')}-{backend}-cp{cp_size}"]
        return shlex.join(map(str, words))


def index_header(packs: int) -> bytes:
    """The `.npy` header of the index, written by hand so that it is the same with any numpy."""
    text = f"{{'descr': {INDEX.descr}, 'fortran_order': False, 'shape': ({packs},)}}"
    body = text.ljust(245).encode() + b"\n"
    return b"\x93NUMPY\x01\x00" + len(body).to_bytes(2, "little") + body
