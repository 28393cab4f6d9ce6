"""Spill files, which carry tokens from one stage to the next.

A spill holds its documents' tokens end to end, and then a table with a record for each document
(or each piece, once documents are split). A spill that is cut into sections ends with the number
of the first document of each section.

A token is stored as its id. In a 32-bit spill the top bit is set if the token is not a target.
In a 16-bit spill every token is a target.

Weights and kept fields are a spill's *values*. Each has a file beside the spill, with one float32
for each token, and is named as its column in a shard. A document field is repeated over its
document's tokens, so that values are cut and copied just as tokens are.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.format.checksums import ChecksumWriter, checksummed
from thdpack.packing.format.extras import WEIGHT
from thdpack.packing.format.ledger import Count
from thdpack.packing.storage import Location

NOT_TARGET = np.uint32(1 << 31)
KEY = ("source", "row", "copy", "piece")  # the columns that identify a piece within a build

Values = dict[str, NDArray[np.float32]]
DocumentTable = NDArray[np.void]
DOCUMENT = np.dtype(
    [
        ("row", "<i8"),
        ("offset", "<i8"),  # in tokens, from the start of the spill
        ("source", "<i4"),
        ("copy", "<i4"),
        ("piece", "<i4"),
        ("length", "<i4"),
        ("targets", "<i4"),  # the first token is never counted
        ("spill", "<i4"),  # which spill of a SpillSet holds the tokens
        ("held_out", "?"),  # belongs to the validation split
        ("group_size", "u1"),  # of the group that it is a member of, or 0
        ("shared", "<i4"),  # in a plan: the tokens that it shares with the one before, in a tree
    ]
)


@dataclass(frozen=True, kw_only=True)
class Spill:
    """The description of a spill file.

    A task cannot know what precedes it, so it numbers its sources and rows from 0. The driver then
    sets `first_source` and `first_row`, which are added when the table is read.
    """

    name: str
    token_bytes: int
    size: Count
    held_out: Count
    first_row: int = 0
    first_source: int = 0
    source_count: int = 1
    values: tuple[str, ...] = ()  # their names, in the order of their files
    has_groups: bool = False

    @property
    def sources(self) -> range:
        """The sources whose documents it may hold."""
        return range(self.first_source, self.first_source + self.source_count)

    @property
    def files(self) -> dict[str | None, tuple[str, int]]:
        """For each value, and None for the tokens: the file's name and the bytes of an entry."""
        files: dict[str | None, tuple[str, int]] = {None: (self.name, self.token_bytes)}
        for number, value in enumerate(self.values):
            files[value] = _value_file(self.name, number), 4
        return files

    def read_table(self, scratch: Location, first: int, stop: int) -> DocumentTable:
        start = self.size.tokens * self.token_bytes
        data = (scratch / self.name).read(*(start + n * DOCUMENT.itemsize for n in (first, stop)))
        table = np.frombuffer(data, dtype=DOCUMENT).copy()
        table["source"] += self.first_source
        table["row"] += self.first_row
        return table

    def section(self, scratch: Location, number: int) -> tuple[int, int]:
        """The first document of a section, and that of the next."""
        table_end = self.size.tokens * self.token_bytes + self.size.documents * DOCUMENT.itemsize
        start = table_end + 8 * number
        first, stop = np.frombuffer((scratch / self.name).read(start, start + 16), dtype="<i8")
        return int(first), int(stop)


class SpillWriter:
    def __init__(
        self, create: Callable[[str], ChecksumWriter], name: str, token_bytes: int
    ) -> None:
        self._create, self._name, self._token_bytes = create, name, token_bytes
        self._file, self._value_files = create(name), dict[str, ChecksumWriter]()
        self._tables: list[DocumentTable] = []
        self._sections, self._held_out = b"", Count()
        self.size = Count()

    def add(self, tokens: NDArray[Any], table: DocumentTable, values: Values | None = None) -> None:
        """Append documents that lie end to end in `tokens`. The writer keeps and edits `table`."""
        table["offset"] = self.size.tokens + starts_of(table["length"])
        self._file.write(tokens.astype(f"<u{self._token_bytes}", copy=False).data)
        self._add_values(values or {}, len(tokens))
        self._tables.append(table)
        held_out = table["length"][table["held_out"]]
        self._held_out += Count(len(held_out), int(held_out.sum(dtype=np.int64)))
        self.size += Count(len(table), len(tokens))

    def _add_values(self, values: Values, count: int) -> None:
        for name in sorted(values.keys() - self._value_files.keys()):
            if np.array_equal(values[name], absent_values(name, count), equal_nan=True):
                continue
            file = self._create(_value_file(self._name, len(self._value_files)))
            self._value_files[name] = file
            for table in self._tables:  # the earlier documents have no such value
                file.write(absent_values(name, table["length"].sum(dtype=np.int64)).data)
        for name, file in self._value_files.items():
            own = values[name] if name in values else absent_values(name, count)
            file.write(np.ascontiguousarray(own, dtype="<f4").data)

    def cut_into_sections(self, sizes: NDArray[Any]) -> None:
        self._sections = np.concatenate([[0], np.cumsum(sizes)]).astype("<i8").tobytes()

    def write_end(self) -> None:
        for table in self._tables:
            self._file.write(table.tobytes())
        self._file.write(self._sections)

    @property
    def spill(self) -> Spill:
        return Spill(
            name=self._name,
            token_bytes=self._token_bytes,
            size=self.size,
            held_out=self._held_out,
            values=tuple(self._value_files),
            has_groups=any(table["group_size"].any() for table in self._tables),
        )


@contextlib.contextmanager
def write_spill(scratch: Location, name: str, token_bytes: int) -> Iterator[SpillWriter]:
    """Write a spill. It need not reach the disk, since one that is damaged is made again."""
    with contextlib.ExitStack() as files:

        def create(file: str) -> ChecksumWriter:
            return files.enter_context(checksummed(scratch / file, durable=False))

        writer = SpillWriter(create, name, token_bytes)
        yield writer
        writer.write_end()


def _value_file(spill: str, number: int) -> str:
    return f"{spill}.values-{number}"


def absent_values(name: str, count: Any) -> NDArray[np.float32]:
    """What stands where none was given: 1 for a weight, also off the targets, and else NaN."""
    return np.full(count, 1 if name == WEIGHT else np.nan, dtype="<f4")


def token_bytes_for(vocab_size: int | None, *, masked: bool) -> int:
    """Two bytes hold a token only if the vocabulary is small and no bit is needed for a mask."""
    return 2 if vocab_size is not None and vocab_size <= 1 << 16 and not masked else 4


def starts_of(lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Where each document starts if they lie end to end."""
    starts: NDArray[np.int64] = np.cumsum(lengths, dtype=np.int64) - lengths
    return starts


def to_tokens(ids: NDArray[Any], loss_mask: NDArray[np.bool_] | None) -> NDArray[Any]:
    """Ids and their loss mask, as a spill stores them."""
    if loss_mask is None:
        return ids
    tokens: NDArray[np.uint32] = ids.astype(np.uint32) | (~loss_mask * NOT_TARGET)
    return tokens


def count_targets(tokens: NDArray[Any], lengths: NDArray[Any]) -> NDArray[Any]:
    """The number of targets in each document, leaving out its first token. None is empty."""
    if tokens.itemsize < 4 or not len(tokens) or tokens.max() < NOT_TARGET:
        return np.asarray(lengths - 1)
    starts, is_target = starts_of(lengths), tokens < NOT_TARGET
    is_target[starts] = False
    targets: NDArray[np.int32] = np.add.reduceat(is_target, starts, dtype=np.int32)
    return targets


def in_key_order(table: DocumentTable) -> DocumentTable:
    """Sorted by source, row, copy and piece: an order that does not depend on how work was cut."""
    return table[np.lexsort([table[name] for name in reversed(KEY)])]
