"""A selection: the rules that turn whole documents into the pieces that get packed.

In order, it takes one side of the validation split, applies the overlong policy, repeats or samples
for the mixture, and splits. Every document is entered in its source's ledger on the way. Only
tables are read, unless a document with a loss mask has to be cut.

A group is taken or left out as a whole. It is overlong if its members' slots do not fit one pack.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.ledger import Count, Ledger
from thdpack.packing.pack import row_and_document
from thdpack.pipelines.config.band import LengthBand
from thdpack.pipelines.corpus.groups import find_groups, over_groups
from thdpack.pipelines.corpus.hashing import derive_seed, hash_documents
from thdpack.pipelines.corpus.spill import DocumentTable, count_targets
from thdpack.pipelines.options import Overlong
from thdpack.pipelines.wording import row_name

SAMPLING_HASHES = 1 << 24  # a document's sampling hash is below this


class Documents(Protocol):
    """What a selection chooses from, such as a SpillSet."""

    def table(self) -> DocumentTable: ...

    def read_document(self, document: np.void) -> NDArray[Any]: ...


@dataclass(frozen=True, kw_only=True)
class SourceRule:
    """How much of one source to take.

    Each document is taken `copies` times, and once more if its sampling hash is below `threshold`.
    """

    name: str
    overlong: Overlong
    copies: int = 1
    threshold: int = 0
    distinct: bool = False  # leave out the repeats that an earlier mixture made
    share: float | None = None  # of the real tokens, if the mixture asked for one

    @property
    def repeats(self) -> float:
        """How often each document is taken, on average."""
        return self.copies + self.threshold / SAMPLING_HASHES


@dataclass(frozen=True, kw_only=True)
class Selection:
    rules: Sequence[SourceRule]  # by the number in a table's `source` column
    pack_size: int
    seed: int
    validation: bool = False  # which side of the split to take
    alignment: int = 1  # this and the limit matter only to groups
    document_limit: int | None = None

    def eligible(self, documents: Documents) -> "Selected":
        """The documents that a mixture may draw from. None has been cut yet."""
        selected = Selected(documents.table(), [Ledger()] * len(self.rules))
        if self.validation:
            selected.table = selected.table[selected.table["held_out"]]
        selected.count("read")
        if not self.validation:
            selected.drop("held_out", selected.table["held_out"])
        distinct = self._rule_values("distinct", selected.table)
        selected.drop("earlier_repeat", distinct & (selected.table["copy"] > 0))
        self._refuse_overlong(selected.table)
        selected.drop("overlong", self._overlong(selected.table, Overlong.DROP))
        if (grouped := selected.table["group_size"] > 0).any():  # which cannot be split
            selected.drop(
                "overlong_group", grouped & self._overlong(selected.table, Overlong.SPLIT)
            )
        table, lengths = selected.table, self.usable_lengths(selected.table)
        truncated = lengths < table["length"]
        masked = (table["targets"] < table["length"] - 1) & (lengths > 0)
        for at in np.flatnonzero(truncated & masked):
            tokens = documents.read_document(table[at])[: lengths[at]]
            table["targets"][at] = count_targets(tokens, lengths[at : at + 1])[0]
        table["targets"][truncated & ~masked] = np.maximum(lengths[truncated & ~masked] - 1, 0)
        if (emptied := truncated & (table["targets"] == 0)).any():
            selected.drop("no_targets", over_groups(np.logical_or, emptied, table))
        return selected

    def pieces(self, documents: Documents) -> "Selected":
        """The pieces to pack: the eligible documents, sampled, cut and repeated."""
        selected = self.eligible(documents)
        selected.drop("not_sampled", self._copies(selected.table) == 0)
        table, lengths = selected.table, self.usable_lengths(selected.table)
        selected.count("truncated", lengths < table["length"], table["length"] - lengths)
        table["length"] = lengths
        selected.count("kept")
        selected.count("split", lengths > self.pack_size)
        copies = self._copies(table)
        selected.count("repeated", times=copies - 1)
        document_of_piece, selected.table = self._split(documents, table)
        if (copies > 1).any():
            piece, copy = _expand(copies[document_of_piece])
            selected.table = selected.table[piece]
            selected.table["copy"] += copy
        return selected

    def usable_lengths(self, table: DocumentTable) -> NDArray[np.int32]:
        """Each document's length once it is truncated, if its source asks for that."""
        overlong = self._overlong(table, Overlong.TRUNCATE)
        lengths = np.where(overlong, self.pack_size, table["length"])
        if len(places := np.flatnonzero(overlong & (table["group_size"] > 0))):
            members, sizes = find_groups(table[places])
            for group in np.split(places[members], np.cumsum(sizes)[:-1]):
                lengths[group] = self._cut_to_fit(table["length"][group])
        return lengths

    def sampling_hashes(self, table: DocumentTable) -> NDArray[np.int64]:
        seed = derive_seed(self.seed, "mixture")
        return hash_documents(table, ("source", "row", "copy"), seed, SAMPLING_HASHES)

    def _cut_to_fit(self, lengths: NDArray[np.int32]) -> NDArray[np.int32]:
        """The lengths of a group's members, with the longest cut to one length at which all fit."""
        room, waiting = self.pack_size, sorted(self._slots(lengths).tolist())
        while waiting[0] * len(waiting) <= room:
            room -= waiting.pop(0)
        most: int = room // len(waiting) // self.alignment * self.alignment
        return np.minimum(lengths, most)

    def _refuse_overlong(self, table: DocumentTable) -> None:
        """Raise for a group of too many documents, or for what is overlong under `error`."""
        limit = self.document_limit or np.inf
        refused = (table["group_size"] > limit) | self._overlong(table, Overlong.ERROR)
        for at in np.flatnonzero(refused)[:1]:
            source, stored, length, size = table[["source", "row", "length", "group_size"]][
                at
            ].item()
            row, document = row_and_document(stored)
            where = f"{self.rules[source].name}, {row_name(row, 0 if size else document)}"
            fault = f"its {size} documents stay in one pack, and "
            if not size:
                fault = too_long(length, self.pack_size)
            elif size > limit:
                fault += f"--max-documents is {limit}. Raise it."
            else:
                fault += (
                    f"need {self._positions(table)[at]} positions. --pack-size is "
                    f"{self.pack_size}. Raise it, or choose --overlong truncate or drop."
                )
            raise ThdpackError(f"{where}: {fault}")

    def _split(
        self, documents: Documents, table: DocumentTable
    ) -> tuple[NDArray[np.int64], DocumentTable]:
        """Each piece's place in `table`, and the pieces."""
        long = table["length"] > self.pack_size
        if not long.any():
            return np.arange(len(table)), table
        document, piece, lengths = _split_lengths(table["length"], self.pack_size)
        pieces = table[document]
        pieces["piece"], pieces["length"] = piece, lengths
        pieces["offset"] += piece * self.pack_size
        pieces["targets"] = np.where(long[document], lengths - 1, pieces["targets"])
        firsts = np.flatnonzero(piece == 0)
        for at in np.flatnonzero(long & (table["targets"] < table["length"] - 1)):
            targets = self._piece_targets(documents, table[at])
            pieces["targets"][firsts[at] : firsts[at] + len(targets)] = targets
        return document, pieces

    def _piece_targets(self, documents: Documents, document: np.void) -> NDArray[np.int64]:
        """The number of targets in each piece of a document that has a loss mask."""
        _, _, lengths = _split_lengths(np.array([document["length"]]), self.pack_size)
        return count_targets(documents.read_document(document), lengths)

    def _overlong(self, table: DocumentTable, policy: Overlong) -> NDArray[np.bool_]:
        """Which documents are too long, and from a source with this policy."""
        applies = np.array([rule.overlong == policy for rule in self.rules])
        if not applies.any():
            return np.zeros(len(table), dtype=np.bool_)
        too_many = self._positions(table) > self.pack_size
        found: NDArray[np.bool_] = applies[table["source"]] & too_many
        return found

    def _positions(self, table: DocumentTable) -> NDArray[np.int64]:
        """For each document, the positions that it needs, together with the rest of its group."""
        return over_groups(np.add, self._slots(table["length"]), table)

    def _slots(self, lengths: NDArray[np.int32]) -> NDArray[np.int64]:
        slots = lengths.astype(np.int64)
        return slots if self.alignment == 1 else -(-slots // self.alignment) * self.alignment

    def _copies(self, table: DocumentTable) -> NDArray[np.int64]:
        copies = self._rule_values("copies", table)
        if any(rule.threshold for rule in self.rules):
            copies += self.sampling_hashes(table) < self._rule_values("threshold", table)
        return copies

    def _rule_values(self, field: str, table: DocumentTable) -> NDArray[Any]:
        """For each document, a field of its source's rule."""
        return np.array([getattr(rule, field) for rule in self.rules]).take(table["source"])


@dataclass
class Selected:
    """A table of documents or pieces, and for each source the ledger that accounts for them."""

    table: DocumentTable
    ledgers: list[Ledger]

    def drop(self, reason: str, which: NDArray[np.bool_]) -> None:
        if which.any():
            for source, count in self._counts(which, None):
                self.ledgers[source] += Ledger(dropped={reason: count})
            self.table = self.table[~which]

    def drop_all(self, by_reason: Mapping[str, NDArray[np.bool_]]) -> None:
        """Drop each document under the first reason that holds for it."""
        left = np.ones(len(self.table), dtype=np.bool_)
        for reason, which in by_reason.items():
            self.drop(reason, which[left])
            left &= ~which

    def count(
        self,
        line: str,
        times: NDArray[np.bool_ | np.int64] | None = None,
        tokens: NDArray[np.int32] | None = None,
    ) -> None:
        """Add each document to a line of its ledger, `times` over, with `tokens` or its length."""
        if times is None or times.any():
            for source, count in self._counts(times, tokens):
                self.ledgers[source] += Ledger(**{line: count})  # type: ignore[arg-type]

    def _counts(
        self, times: NDArray[np.bool_ | np.int64] | None, tokens: NDArray[np.int32] | None
    ) -> list[tuple[int, Count]]:
        weights = np.ones(len(self.table)) if times is None else times.astype(np.float64)
        tokens = self.table["length"] if tokens is None else tokens
        documents = np.bincount(self.table["source"], weights)  # exact below 2**53
        sums = np.bincount(self.table["source"], weights * tokens)
        present = np.flatnonzero(documents).tolist()
        return [(s, Count(int(documents[s]), int(sums[s]))) for s in present]


def add_ledgers(by_task: Iterable[Sequence[Ledger]]) -> list[Ledger]:
    """Each source's ledger, summed over the tasks that selected."""
    return [sum(of_source, Ledger()) for of_source in zip(*filter(None, by_task), strict=True)]


def outside_band(table: DocumentTable, band: LengthBand) -> dict[str, NDArray[np.bool_]]:
    """Which documents are not in the band, by reason. A group has the length of its longest."""
    return band.outside(over_groups(np.maximum, table["length"], table))


def too_long(length: int, pack_size: int) -> str:
    return (
        f"the document has {length} tokens and --pack-size is {pack_size}. "
        "Raise it, or choose --overlong split, truncate or drop."
    )


def _split_lengths(
    lengths: NDArray[Any], pack_size: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Each piece's document, its number within that document, and its length."""
    document, piece = _expand(-(-lengths.astype(np.int64) // pack_size))
    return document, piece, np.minimum(lengths[document] - piece * pack_size, pack_size)


def _expand(counts: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For counts [2, 1]: which item each output is from, [0, 0, 1], and its number, [0, 1, 0]."""
    item = np.repeat(np.arange(len(counts)), counts)
    return item, np.arange(len(item)) - (np.cumsum(counts) - counts)[item]
