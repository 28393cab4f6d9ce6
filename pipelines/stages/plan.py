"""The plan stage: decide which pieces of a partition share a pack.

It needs only their lengths, unless their common prefixes are to be shared.

A plan file holds the table of pieces, pack after pack, and then the number of each pack's first.
"""

from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.format.checksums import checksummed
from thdpack.packing.format.ledger import Ledger
from thdpack.packing.format.manifest import Planning
from thdpack.packing.format.totals import Totals, add_totals, count_totals
from thdpack.packing.layout import Layout
from thdpack.packing.planner import Plan
from thdpack.packing.storage import Location
from thdpack.pipelines.corpus.hashing import derive_seed
from thdpack.pipelines.corpus.selection import Selection, add_ledgers
from thdpack.pipelines.corpus.sharing.estimate import estimate_saving
from thdpack.pipelines.corpus.sharing.families import plan_shared, slot_lengths
from thdpack.pipelines.corpus.spill import DOCUMENT, DocumentTable, in_key_order
from thdpack.pipelines.corpus.spill_set import SpillSet
from thdpack.pipelines.corpus.units import plan_whole
from thdpack.pipelines.executors.job import Job
from thdpack.pipelines.executors.task import Task
from thdpack.pipelines.stages.mix import Mixture
from thdpack.pipelines.stages.shuffle import Shuffled


@dataclass(frozen=True, kw_only=True)
class PlanFile:
    """The description of one partition's plan."""

    name: str
    totals: Totals
    lower_bound: int
    method: str
    ledgers: list[Ledger]  # empty unless the task applied the selection
    token_histogram: list[int] = field(default_factory=list)  # as the totals' length_histogram
    shareable: float = 0.0

    def read(
        self, scratch: Location, first: int, stop: int
    ) -> tuple[DocumentTable, NDArray[np.int64]]:
        """The pieces of packs `first` to `stop`, and the packs' bounds among them."""
        location, start = scratch / self.name, self.totals.documents * DOCUMENT.itemsize
        bounds = np.frombuffer(location.read(start + 8 * first, start + 8 * stop + 8), dtype="<i8")
        data = location.read(*(int(bounds[end]) * DOCUMENT.itemsize for end in (0, -1)))
        return np.frombuffer(data, dtype=DOCUMENT), bounds - bounds[0]


@dataclass(frozen=True)
class PlannedPartition:
    spill_set: SpillSet
    plan: PlanFile


@dataclass(frozen=True, kw_only=True)
class Planned:
    """Every pack of a dataset, decided but not yet written."""

    mixture: Mixture
    layout: Layout
    partitions: list[PlannedPartition]
    ledgers: list[Ledger]  # for each source, complete

    @property
    def totals(self) -> Totals:
        return add_totals([partition.plan.totals for partition in self.partitions])

    @property
    def token_histogram(self) -> list[int]:
        """The documents' tokens in each range of the totals' `length_histogram`."""
        histograms = (partition.plan.token_histogram for partition in self.partitions)
        return [sum(counts) for counts in zip_longest(*histograms, fillvalue=0)]

    @property
    def shareable(self) -> float:
        """An estimate of the share of the tokens that sharing would save, or 0 if it was used."""
        return self.partitions[0].plan.shareable

    @property
    def planning(self) -> Planning:
        plans = [partition.plan for partition in self.partitions]
        return Planning(
            partitions=len(plans),
            lower_bound=sum(plan.lower_bound for plan in plans),
            methods=sorted({plan.method for plan in plans}),
        )


def planned_slots(
    table: DocumentTable, bounds: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For a plan's pieces and bounds, the positions that each slot fills, and the slots' bounds."""
    lengths, shared = table["length"].astype(np.int64), table["shared"].astype(np.int64)
    if not shared.any():
        return lengths, bounds
    return slot_lengths(lengths, shared), np.flatnonzero(shared == 0).searchsorted(bounds)


def plan(job: Job, shuffled: Shuffled, layout: Layout) -> Planned:
    seed, mixture = job.options.seed, shuffled.mixture
    tasks = [
        PlanTask(
            scratch=job.scratch,
            name=f"{job.prefix}.plan-{number}",
            spill_set=spill_set,
            selection=shuffled.pending,
            layout=layout,
            seed=derive_seed(seed, f"partition {number}") if number else seed,
            share_prefixes=job.options.share_prefixes,
            estimate=not (number or job.options.share_prefixes or mixture.selection.validation),
        )
        for number, spill_set in enumerate(shuffled.partitions)
    ]
    plans = job.run("Planning", tasks, "partitions")
    ledgers = [shuffled.ledgers, *(each.ledgers for each in plans)]
    if not mixture.selection.validation:  # the training side accounts for the unusable rows
        ledgers.append([source.ledger for source in mixture.corpus.sources])
    return Planned(
        mixture=mixture,
        layout=layout,
        partitions=list(map(PlannedPartition, shuffled.partitions, plans)),
        ledgers=add_ledgers(ledgers),
    )


@dataclass(frozen=True, kw_only=True)
class PlanTask(Task[PlanFile]):
    """Plans one partition. `selection` is None if the partition holds pieces already."""

    result_type = PlanFile

    spill_set: SpillSet
    selection: Selection | None
    layout: Layout
    seed: int
    share_prefixes: bool = False
    estimate: bool = False  # whether to estimate what sharing would save

    def run(self) -> PlanFile:
        pieces, ledgers = self._pieces()
        packs, table = self._plan(pieces)
        with checksummed(self.scratch / f"{self.name}.plan") as file:
            file.write(table.view(np.uint8).data)
            file.write(packs.offsets.astype("<i8").tobytes())
        lengths = table["length"].astype(np.int64)
        targets = int(table["targets"].sum(dtype=np.int64))
        slots, bounds = planned_slots(table, packs.offsets)
        by_length = np.bincount(np.frexp(lengths - 1.0)[1], lengths)
        size = self.layout.pack_size
        return PlanFile(
            name=f"{self.name}.plan",
            totals=count_totals(slots, bounds, targets, self.layout, lengths),
            lower_bound=int(packs.lower_bound),
            method=packs.method,
            ledgers=ledgers,
            token_histogram=by_length.astype(np.int64).tolist(),
            shareable=estimate_saving(self.spill_set, pieces, size) if self.estimate else 0.0,
        )

    def _plan(self, pieces: DocumentTable) -> tuple[Plan, DocumentTable]:
        """The plan, and the pieces in its order."""
        if not (self.share_prefixes and len(pieces)):
            packs = plan_whole(pieces, self.layout, self.seed)
            return packs, pieces[packs.order]
        with self.spill_set.reader(pieces) as reader:
            packs, shared = plan_shared(reader, pieces, self.layout, self.seed)
        table = pieces[packs.order]
        table["shared"] = shared
        return packs, table

    def _pieces(self) -> tuple[DocumentTable, list[Ledger]]:
        if self.selection is None:
            return in_key_order(self.spill_set.table()), []
        selected = self.selection.pieces(self.spill_set)
        return in_key_order(selected.table), selected.ledgers
