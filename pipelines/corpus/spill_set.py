"""A spill set: the documents that one task reads, and the copying of their tokens out of spills.

Tokens are read with `pread`, one file open at a time. Nothing is mapped, so a task's memory is what
it asks for, however large the spills are.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location
from thdpack.pipelines.corpus.spill import (
    DOCUMENT,
    DocumentTable,
    Spill,
    Values,
    absent_values,
    starts_of,
)

CHUNK_TOKENS = 1 << 24  # copied at a time
_DOWNLOAD_BYTES = 1 << 26

# For a spill's number and a value's name, or None for the tokens: a local file, where entry 0
# would be in it, and the bytes of an entry.
_Places = dict[tuple[int, str | None], tuple[str, int, int]]


@dataclass(frozen=True, kw_only=True)
class SpillSet:
    """All of `spills`, or one `section` of each, or only the `documents` (first, stop) of each."""

    scratch: Location
    spills: Sequence[Spill]
    section: int | None = None
    documents: tuple[int, int] | None = None

    @property
    def token_bytes(self) -> int:
        return max((spill.token_bytes for spill in self.spills), default=2)

    @property
    def values(self) -> list[str]:
        """The names of the weights and kept fields that any of its spills has."""
        return sorted({name for spill in self.spills for name in spill.values})

    @property
    def tokens(self) -> int:
        """An estimate, for showing progress."""
        tokens = sum(spill.size.tokens for spill in self.spills)
        if self.documents:
            return tokens * len(range(*self.documents)) // self.spills[0].size.documents
        return tokens if self.section is None else tokens // len(self.spills)

    def table(self) -> DocumentTable:
        tables = [np.empty(0, dtype=DOCUMENT)]
        for number, spill in enumerate(self.spills):
            if self.section is not None:
                first, stop = spill.section(self.scratch, self.section)
            else:
                first, stop = self.documents or (0, spill.size.documents)
            tables.append(spill.read_table(self.scratch, first, stop))
            tables[-1]["spill"] = number
        return np.concatenate(tables)

    @contextlib.contextmanager
    def reader(self, table: DocumentTable) -> Iterator["TokenReader"]:
        """A reader of these documents. From a remote store it first downloads what spans them."""
        files = {
            (number, value): file
            for number, spill in enumerate(self.spills)
            for value, file in spill.files.items()
        }
        if self.scratch.is_local:
            paths = {key: ((self.scratch / n).path, 0, width) for key, (n, width) in files.items()}
            yield TokenReader(self, paths)
            return
        first = np.full(len(self.spills), np.iinfo(np.int64).max)
        stop = np.zeros(len(self.spills), dtype=np.int64)
        np.minimum.at(first, table["spill"], table["offset"])
        np.maximum.at(stop, table["spill"], table["offset"] + table["length"])
        with tempfile.TemporaryFile() as copy:  # nameless, so that no kill leaves it behind
            places: _Places = {}
            for (number, value), (name, width) in files.items():
                low = max(int(first[number]), 0) * width  # the table may be damaged
                high = min(int(stop[number]), self.spills[number].size.tokens) * width
                places[number, value] = f"/dev/fd/{copy.fileno()}", copy.tell() - low, width
                for at in range(low, high, _DOWNLOAD_BYTES):
                    copy.write((self.scratch / name).read(at, min(at + _DOWNLOAD_BYTES, high)))
            copy.flush()
            yield TokenReader(self, places)

    def read_document(self, document: np.void) -> NDArray[Any]:
        spill, start = self.spills[document["spill"]], int(document["offset"])
        span = (at * spill.token_bytes for at in (start, start + int(document["length"])))
        data = (self.scratch / spill.name).read(*span)
        return np.frombuffer(data, dtype=f"<u{spill.token_bytes}")


class TokenReader:
    """Copies documents' tokens and values out of a spill set's files."""

    def __init__(self, spill_set: SpillSet, places: _Places) -> None:
        self.token_bytes = spill_set.token_bytes
        self._places, self._values = places, spill_set.values

    def end_to_end(self, table: DocumentTable) -> NDArray[Any]:
        count = table["length"].sum(dtype=np.int64)
        tokens = np.empty(count, dtype=f"<u{self.token_bytes}")
        self.gather(table, starts_of(table["length"]), tokens)
        return tokens

    def values(self, table: DocumentTable, names: Sequence[str] = ()) -> Values:
        """The values that go with `end_to_end(table)`: all that the spills have, and `names`."""
        count = table["length"].sum(dtype=np.int64)
        values = {name: absent_values(name, count) for name in (*names, *self._values)}
        for name, out in values.items():
            self.gather(table, starts_of(table["length"]), out, name)
        return values

    def gather(
        self,
        table: DocumentTable,
        starts: NDArray[Any],
        out: NDArray[Any],
        value: str | None = None,
    ) -> None:
        """Copy the tokens of `table[i]`, or a value, to `out[starts[i]:]`, each file in order."""
        order = np.lexsort((table["offset"], table["spill"]))
        spills, offsets, lengths = (table[name][order] for name in ("spill", "offset", "length"))
        starts = starts[order]
        cuts = [*np.flatnonzero(np.diff(spills, prepend=-1)).tolist(), len(order)]
        for first, stop in pairwise(cuts):
            run = slice(first, stop)
            if place := self._places.get((int(spills[first]), value)):
                self._copy(place, offsets[run], lengths[run], starts[run], out)

    def _copy(
        self,
        place: tuple[str, int, int],
        offsets: NDArray[Any],
        lengths: NDArray[Any],
        starts: NDArray[Any],
        out: NDArray[Any],
    ) -> None:
        path, base, width = place
        spans = zip(*map(_ints, (base + offsets * width, starts, starts + lengths)), strict=True)
        with open(path, "rb", buffering=0) as file:
            descriptor, view, read = file.fileno(), out.data, 0
            if width == out.itemsize:
                for at, start, stop in spans:
                    read += os.preadv(descriptor, (view[start:stop],), at)
            else:
                for at, start, stop in spans:
                    data = os.pread(descriptor, (stop - start) * width, at)
                    out[start : start + len(data) // width] = np.frombuffer(data, f"<u{width}")
                    read += len(data)
        if read != int(lengths.sum(dtype=np.int64)) * width:
            raise ThdpackError(f"{path} is damaged. Run the same command again.")


def _ints(values: NDArray[Any]) -> Iterator[int]:
    """The values as Python integers, a few at a time, since those take ten times the memory."""
    for at in range(0, len(values), 1 << 16):
        yield from values[at : at + (1 << 16)].tolist()


def chunks(lengths: NDArray[Any]) -> list[tuple[int, int]]:
    """Cut documents into runs (first, stop) whose tokens fit in memory."""
    firsts = np.flatnonzero(np.diff(starts_of(lengths) // CHUNK_TOKENS, prepend=-1))
    return list(pairwise([*firsts.tolist(), len(lengths)]))
