"""A pool: the spills that one task reads, and the copying of words out of them.

Words are read with `pread`, one file open at a time. Nothing is mapped, so a task's memory is what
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
from thdpack.pipelines.stages.spill import KEY, TABLE, Spill, Table, starts_of

_CHUNK_WORDS = 1 << 24
_DOWNLOAD_BYTES = 1 << 26


@dataclass(frozen=True, kw_only=True)
class Pool:
    """All of `spills`, or one `section` of each, or only `entries` (first, stop) of each."""

    scratch: Location
    spills: Sequence[Spill]
    section: int | None = None
    entries: tuple[int, int] | None = None

    @property
    def width(self) -> int:
        return max((spill.width for spill in self.spills), default=2)

    @property
    def words(self) -> int:
        """Roughly, for showing progress."""
        if self.entries:
            spill = self.spills[0]
            return spill.words * (self.entries[1] - self.entries[0]) // spill.entries
        return sum(spill.words for spill in self.spills)

    def table(self) -> Table:
        tables = [np.empty(0, dtype=TABLE)]
        for number, spill in enumerate(self.spills):
            if self.section is not None:
                first, stop = spill.section(self.scratch, self.section)
            else:
                first, stop = self.entries or (0, spill.entries)
            tables.append(spill.read_table(self.scratch, first, stop))
            tables[-1]["spill"] = number
        return np.concatenate(tables)

    @contextlib.contextmanager
    def reader(self, table: Table) -> Iterator["WordReader"]:
        """A reader of these entries. From a remote store it first downloads what spans them."""
        if self.scratch.is_local:
            yield WordReader(self, [((self.scratch / s.name).path, 0) for s in self.spills])
            return
        first = np.full(len(self.spills), np.iinfo(np.int64).max)
        stop = np.zeros(len(self.spills), dtype=np.int64)
        np.minimum.at(first, table["spill"], table["offset"])
        np.maximum.at(stop, table["spill"], table["offset"] + table["length"])
        with tempfile.TemporaryFile() as copy:  # nameless, so that no kill leaves it behind
            places = []
            for spill, low, high in zip(self.spills, first.tolist(), stop.tolist(), strict=True):
                low, high = low * spill.width, high * spill.width
                places.append((f"/dev/fd/{copy.fileno()}", copy.tell() - low))
                for at in range(low, high, _DOWNLOAD_BYTES):
                    copy.write(
                        (self.scratch / spill.name).read(at, min(at + _DOWNLOAD_BYTES, high))
                    )
            copy.flush()
            yield WordReader(self, places)

    def read_one(self, entry: np.void) -> NDArray[Any]:
        spill, start = self.spills[entry["spill"]], int(entry["offset"])
        span = (at * spill.width for at in (start, start + int(entry["length"])))
        return np.frombuffer((self.scratch / spill.name).read(*span), dtype=f"<u{spill.width}")


class WordReader:
    def __init__(self, pool: Pool, places: list[tuple[str, int]]) -> None:
        self._pool = pool
        self._places = places  # for each spill: a local file, and where the spill starts in it

    def gather(self, table: Table, starts: NDArray[Any], out: NDArray[Any]) -> None:
        """Copy the words of `table[i]` to `out[starts[i]:]`, reading each file front to back."""
        order = np.lexsort((table["offset"], table["spill"]))
        spills, offsets, lengths = (table[name][order] for name in ("spill", "offset", "length"))
        starts = starts[order]
        cuts = [*np.flatnonzero(np.diff(spills, prepend=-1)).tolist(), len(order)]
        for first, stop in pairwise(cuts):
            run = slice(first, stop)
            self._copy(spills[first], offsets[run], lengths[run], starts[run], out)

    def _copy(
        self,
        spill: int,
        offsets: NDArray[Any],
        lengths: NDArray[Any],
        starts: NDArray[Any],
        out: NDArray[Any],
    ) -> None:
        (path, base), width = self._places[spill], self._pool.spills[spill].width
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
            raise ThdpackError(
                f"{path} was cut short. Delete {self._pool.scratch} and build again."
            )

    def end_to_end(self, table: Table) -> NDArray[Any]:
        words = np.empty(table["length"].sum(dtype=np.int64), dtype=f"<u{self._pool.width}")
        self.gather(table, starts_of(table["length"]), words)
        return words


def _ints(values: NDArray[Any]) -> Iterator[int]:
    """As Python integers, which take ten times the memory, a few at a time."""
    for at in range(0, len(values), 1 << 16):
        yield from values[at : at + (1 << 16)].tolist()


def chunks(lengths: NDArray[Any]) -> list[tuple[int, int]]:
    """Cut entries into runs (first, stop) whose words fit in memory."""
    firsts = np.flatnonzero(np.diff(starts_of(lengths) // _CHUNK_WORDS, prepend=-1))
    return list(pairwise([*firsts.tolist(), len(lengths)]))


def in_key_order(table: Table) -> Table:
    """By source, row, copy and piece: an order that does not depend on how work was cut."""
    return table[np.lexsort([table[name] for name in reversed(KEY)])]
