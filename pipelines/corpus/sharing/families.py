"""The plan of a partition whose documents share their prefixes.

Every step decides only which pack a document is in. Within a pack, all that begin alike are then
folded into one tree, which never takes more positions or slots than were reserved for them.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.folding import added_positions, most_document_tokens
from thdpack.packing.layout import Layout
from thdpack.packing.planner import Plan
from thdpack.packing.planner.bounds import counting_bound
from thdpack.packing.planner.histogram import Histogram, Ints, running_sum
from thdpack.pipelines.corpus.hashing import derive_seed
from thdpack.pipelines.corpus.sharing.cutting import cut_into_trees
from thdpack.pipelines.corpus.sharing.emptying import Emptier, Loads
from thdpack.pipelines.corpus.sharing.forks import gather_forks
from thdpack.pipelines.corpus.sharing.sorting import (
    SHORTEST_PREFIX,
    common_among,
    sort_by_ids,
    with_common_head,
)
from thdpack.pipelines.corpus.spill import DocumentTable
from thdpack.pipelines.corpus.spill_set import TokenReader
from thdpack.pipelines.corpus.units import (
    number_units,
    packs_of,
    plan_units,
    plan_whole,
    random_keys,
    sum_by,
)

_LEAST_SAVING = 0.005  # of a partition's tokens


@dataclass(frozen=True, kw_only=True)
class Families:
    """A partition's documents, with each family together and in order of its ids."""

    order: Ints  # their numbers in the table
    lengths: Ints
    common: Ints  # with the one before; 0 starts a family
    unit: Ints

    def fold(self, part: Ints) -> tuple[Ints, Ints]:
        """The documents sorted by `part`, and what each shares with the one before in its part."""
        ranks = np.argsort(part, kind="stable")
        return ranks, common_among(self.common, ranks, np.diff(part[ranks], prepend=-1) != 0)

    def loads(self, part: Ints, layout: Layout) -> Loads:
        """What each part would take if its documents were folded."""
        ranks, shared = self.fold(part)
        sorted_part = part[ranks]
        return Loads(
            positions=_folded_positions(self.lengths[ranks], shared, sorted_part, layout),
            slots=np.bincount(sorted_part[shared == 0]),
            tokens=sum_by(part, self.lengths),
        )


def plan_shared(
    reader: TokenReader, table: DocumentTable, layout: Layout, seed: int
) -> tuple[Plan, Ints]:
    """The plan, and in its order what each document shares with the one before."""
    families = _find_families(reader, table)
    # Trees take longer to write and not every trainer takes them, so chance alone makes none.
    least = 0 if table["group_size"].any() else _LEAST_SAVING * table["length"].sum(dtype=np.int64)
    if families is None or families.common.sum() <= least:
        return plan_whole(table, layout, seed), np.zeros(len(table), dtype=np.int64)
    bound = _lower_bound(families, layout)
    pack, method = _plan_trees(families, layout, seed)
    pack = _empty_packs(families, pack, layout, bound)
    if pack.max() * layout.pack_size >= families.lengths.sum():  # whole documents may do better
        whole = plan_whole(table, layout, seed)
        if whole.packs <= pack.max():
            pack = _empty_packs(families, packs_of(whole)[families.order], layout, bound)
            method = whole.method
    ranks, shared = families.fold(pack)
    shared = _gather_where_there_is_room(families.lengths[ranks], shared, pack[ranks], layout)
    slot = np.cumsum(shared == 0) - 1
    keys = random_keys(int(slot[-1]) + 1, derive_seed(seed, "slots"))
    shuffled = np.lexsort((keys[slot], pack[ranks]))
    plan = Plan(
        order=families.order[ranks[shuffled]],
        offsets=running_sum(np.bincount(pack)),
        lower_bound=bound,
        method=method,
    )
    return plan, shared[shuffled]


def _find_families(reader: TokenReader, table: DocumentTable) -> Families | None:
    related = with_common_head(reader, table) | (table["group_size"] > 0)
    if not related.any():
        return None
    order, common = sort_by_ids(reader, table, np.flatnonzero(related))
    order = np.concatenate([order, np.flatnonzero(~related)])
    common = np.pad(common, (0, len(table) - len(common)))
    unit = number_units(table)[order]
    common[(common < SHORTEST_PREFIX) & ~_within_a_prompt(common, unit)] = 0
    lengths = table["length"][order].astype(np.int64)
    return Families(order=order, lengths=lengths, common=common, unit=unit)


def slot_lengths(lengths: Ints, shared: Ints) -> Ints:
    """The positions that each slot fills, for documents in a plan's order."""
    edges = np.append(np.flatnonzero(shared == 0), len(shared))
    filled: Ints = np.diff(running_sum(added_positions(lengths, shared))[edges])
    return filled


def _folded_positions(lengths: Ints, shared: Ints, part: Ints, layout: Layout) -> Ints:
    """The positions that each part's slots take, with alignment padding."""
    return sum_by(part[shared == 0], layout.slots(slot_lengths(lengths, shared)))


def _within_a_prompt(common: Ints, unit: Ints) -> NDArray[np.bool_]:
    """Where a group has members on both sides that share a prompt, however short it is."""
    if len(unit) == unit.max(initial=-1) + 1:
        return np.zeros(len(unit), dtype=np.bool_)
    ranks = np.argsort(unit, kind="stable")
    later = np.flatnonzero(common_among(common, ranks, np.diff(unit[ranks], prepend=-1) != 0) >= 2)
    changes = np.zeros(len(unit) + 1, dtype=np.int64)
    changes[ranks[later - 1] + 1] += 1
    changes[ranks[later] + 1] -= 1
    return np.cumsum(changes[:-1]) > 0


def _plan_trees(families: Families, layout: Layout, seed: int) -> tuple[Ints, str]:
    """Each document's pack, and the planner's method. A unit is sorted by its first document."""
    firsts = np.sort(np.unique(families.unit, return_index=True)[1])
    units, common = families.unit[firsts], common_among(families.common, firsts)
    ranks, shared = families.fold(families.unit)
    owner = families.unit[ranks]
    slots = np.bincount(owner[shared == 0])[units]
    sizes = families.lengths[ranks] - np.maximum(shared - 1, 0)
    positions = sum_by(owner, sizes)[units]
    apart = slots > 1  # groups whose members begin differently, which join no tree here
    if apart.any():
        positions[apart] = families.loads(families.unit, layout).positions[units[apart]]
    common[(common < SHORTEST_PREFIX) | apart | np.roll(apart, 1)] = 0
    tokens = sum_by(families.unit, families.lengths)[units]
    tree, sizes = cut_into_trees(
        positions, tokens, common, layout.pack_size, derive_seed(seed, "branches")
    )
    plan = plan_units(sizes, 1 + sum_by(tree, slots - 1), layout, seed)
    return packs_of(plan)[tree][np.argsort(units)][families.unit], plan.method


def _empty_packs(families: Families, pack: Ints, layout: Layout, fewest: int) -> Ints:
    if pack.max() < fewest:
        return pack
    loads = families.loads(pack, layout)
    emptier = Emptier(families.lengths, families.common, families.unit, pack, loads, layout)
    return np.unique(emptier.run(fewest), return_inverse=True)[1]


def _gather_where_there_is_room(lengths: Ints, shared: Ints, pack: Ints, layout: Layout) -> Ints:
    """`shared`, with gathered forks in each pack whose padding can hold what that repeats."""
    gathered = gather_forks(lengths, shared)
    positions = _folded_positions(lengths, gathered, pack, layout)
    return np.where(positions[pack] <= layout.pack_size, gathered, shared)


def _lower_bound(families: Families, layout: Layout) -> int:
    """No plan that shares these prefixes has fewer packs.

    Each distinct token takes a position, and a family's trunk does again in each pack that the
    family needs. Also, the families' longest documents share nothing with each other, and a pack's
    documents have a limit on their tokens.
    """
    lengths, common, size = families.lengths, families.common, layout.pack_size
    firsts = np.flatnonzero(common == 0)
    distinct = np.add.reduceat(lengths - common, firsts)
    trunks = np.minimum.reduceat(np.where(common, common, lengths), firsts)
    repeats = np.maximum(distinct - trunks - 1, 0) // np.maximum(size - trunks, 1)
    longest = layout.slots(np.maximum.reduceat(lengths, firsts)) // layout.alignment
    sizes, counts = np.unique(longest, return_counts=True)
    alone = Histogram.of(sizes[::-1], counts[::-1], size // layout.alignment, layout.document_limit)
    by_positions = -(-int((distinct + repeats * trunks).sum()) // size)
    by_tokens = -(-int(lengths.sum()) // most_document_tokens(size))
    return max(by_positions, by_tokens, counting_bound(alone))
