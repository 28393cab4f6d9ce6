"""The size of a partition, which is as much as one task holds the table of at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from thdpack.packing.format.ledger import Count
from thdpack.packing.pack import row_and_document
from thdpack.packing.storage import Location
from thdpack.pipelines.corpus.spill import Spill
from thdpack.pipelines.corpus.spill_set import SpillSet

PARTITION_TOKENS = 1 << 30


@dataclass(frozen=True, kw_only=True)
class PartitionLimit:
    """A partition holds at most `documents` documents and PARTITION_TOKENS tokens."""

    documents: int
    pack_size: int | None = None  # given if documents will be split, which makes more of them

    def partitions_for(self, size: Count) -> int:
        return max(1, math.ceil(self._fill(size)))

    def spill_sets(
        self,
        scratch: Location,
        spills: Sequence[Spill],
        repeats_of: Callable[[Spill], float] = lambda spill: 1.0,
    ) -> list[SpillSet]:
        """Group small spills, and slice large ones, into sets that each fill about one partition.

        `repeats_of` says how often a spill's documents are taken, at most.
        """
        sets, group, size, repeats = [], list[Spill](), Count(), 1.0
        for spill in spills:
            own_repeats, documents = max(repeats_of(spill), 1), spill.size.documents
            if (slices := min(math.ceil(own_repeats * self._fill(spill.size)), documents)) > 1:
                even = (documents * k // slices for k in range(1, slices))
                cuts = {0, documents, *(_before_group(scratch, spill, at) for at in even)}
                spans = pairwise(sorted(cuts))
                sets += [SpillSet(scratch=scratch, spills=[spill], documents=s) for s in spans]
                continue
            if group and max(repeats, own_repeats) * self._fill(size + spill.size) > 1:
                sets.append(SpillSet(scratch=scratch, spills=group))
                group, size, repeats = [], Count(), 1.0
            group.append(spill)
            size, repeats = size + spill.size, max(repeats, own_repeats)
        return [*sets, SpillSet(scratch=scratch, spills=group)] if group or not sets else sets

    def _fill(self, size: Count) -> float:
        """How many partitions these documents fill."""
        pieces = size.documents + (size.tokens / self.pack_size if self.pack_size else 0)
        return max(pieces / self.documents, size.tokens / PARTITION_TOKENS)


def _before_group(scratch: Location, spill: Spill, cut: int) -> int:
    """A cut between documents, moved back if it parts a group. Members lie side by side."""
    if not spill.has_groups:
        return cut
    (document,) = spill.read_table(scratch, cut, cut + 1)
    _, member = row_and_document(int(document["row"]))
    return min(max(cut - member, 0), cut) if document["group_size"] else cut
