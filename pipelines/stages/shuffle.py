"""The shuffle stage: send each piece to a random partition, which one task can then plan.

Each task writes one spill with a section for each partition. A task reads as much as a partition
holds, so P partitions take about P tasks and P * P sections. Past a million sections, a first round
goes to about sqrt(P) groups of partitions and a second within each group. That costs one more copy
of the tokens and leaves 2 * P * sqrt(P) sections.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.format.ledger import Ledger
from thdpack.packing.pack import rows_alone
from thdpack.pipelines.corpus.hashing import derive_seed, hash_documents
from thdpack.pipelines.corpus.selection import Selected, Selection, add_ledgers
from thdpack.pipelines.corpus.spill import KEY, DocumentTable, Spill, write_spill
from thdpack.pipelines.corpus.spill_set import SpillSet, chunks
from thdpack.pipelines.executors.job import Job
from thdpack.pipelines.executors.task import Task
from thdpack.pipelines.stages.mix import Mixture

MAX_SECTIONS = 1 << 20  # in one round
_MOST_ROWS_TOGETHER = 256
_RUNS_IN_A_PARTITION = 256  # at least, so that partitions still come out about equal


@dataclass(frozen=True, kw_only=True)
class Shuffled:
    """A mixture in partitions.

    One that fits in a single partition is not copied. Its selection is then still `pending`, and
    the plan stage applies it. Otherwise the partitions hold pieces, for which `ledgers` account.
    """

    mixture: Mixture
    partitions: list[SpillSet]
    ledgers: list[Ledger]
    pending: Selection | None = None


@dataclass(frozen=True, kw_only=True)
class Route:
    """Assigns documents to partitions by a hash of `columns`. A section is `stride` of them."""

    columns: tuple[str, ...]
    seed: int
    partitions: int
    sections: int
    stride: int = 1
    rows_together: int = 0  # if given, all documents of a run of this many rows count as one

    @classmethod
    def by_piece(cls, partitions: int, seed: int) -> "Route":
        """The pieces of a split document are assigned independently. A group stays together."""
        seed = derive_seed(seed, "partition")
        return cls(columns=KEY, seed=seed, partitions=partitions, sections=partitions)

    @classmethod
    def by_document(cls, partitions: int) -> "Route":
        """The pieces of a split document stay together."""
        return replace(cls.by_piece(partitions, seed=0), columns=("source", "row", "copy"))

    @classmethod
    def by_row(cls, partitions: int) -> "Route":
        """All documents of a row stay together, with their copies."""
        return replace(cls.by_document(partitions), columns=("source", "row"), rows_together=1)

    def section_of(self, table: DocumentTable) -> NDArray[np.int64]:
        if self.rows_together:
            table = table.copy()
            table["row"] = rows_alone(table["row"]) // self.rows_together
        partition = hash_documents(table, self.columns, self.seed, self.partitions)
        return partition // self.stride % self.sections


def shuffle(job: Job, mixture: Mixture) -> Shuffled:
    spill_sets, count = mixture.spill_sets(job), mixture.limit.partitions_for(mixture.size)
    if count == len(spill_sets) == 1:
        return Shuffled(
            mixture=mixture, partitions=spill_sets, ledgers=[], pending=mixture.selection
        )
    route = Route.by_piece(count, job.options.seed)
    if job.options.share_prefixes:  # neighbouring rows often begin alike
        run = job.options.partition_documents // _RUNS_IN_A_PARTITION
        route = replace(route, rows_together=min(max(run, 1), _MOST_ROWS_TOGETHER))
    partitions, ledgers = repartition(job, spill_sets, route, mixture.selection)
    return Shuffled(mixture=mixture, partitions=partitions, ledgers=ledgers)


def repartition(
    job: Job, spill_sets: Sequence[SpillSet], route: Route, selection: Selection | None = None
) -> tuple[list[SpillSet], list[Ledger]]:
    """Copy documents to the route's partitions. Returns those, and the selection's ledgers."""

    def section(spills: list[Spill], number: int) -> SpillSet:
        return SpillSet(scratch=job.scratch, spills=spills, section=number)

    if len(spill_sets) * route.partitions <= MAX_SECTIONS:
        spills, ledgers = _run_round(job, "shuffle", spill_sets, route, selection)
        return [section(spills, number) for number in range(route.partitions)], ledgers

    stride = math.isqrt(route.partitions)
    groups = -(-route.partitions // stride)
    to_groups = replace(route, sections=groups, stride=stride)
    spills, ledgers = _run_round(job, "shuffle-groups", spill_sets, to_groups, selection)
    runs = _cut(spills, groups)
    grouped = [section(run, group) for group in range(groups) for run in runs]
    spills, _ = _run_round(job, "shuffle", grouped, replace(route, sections=stride), None)
    by_group = _cut(spills, len(runs))
    partitions = [section(by_group[n // stride], n % stride) for n in range(route.partitions)]
    return partitions, ledgers


def _cut(spills: list[Spill], size: int) -> list[list[Spill]]:
    return [spills[at : at + size] for at in range(0, len(spills), size)]


def _run_round(
    job: Job, name: str, spill_sets: Sequence[SpillSet], route: Route, selection: Selection | None
) -> tuple[list[Spill], list[Ledger]]:
    tasks = [
        ShuffleTask(
            scratch=job.scratch,
            name=f"{job.prefix}.{name}-{number}",
            weight=spill_set.tokens,
            spill_set=spill_set,
            route=route,
            selection=selection,
        )
        for number, spill_set in enumerate(spill_sets)
    ]
    results = job.run("Shuffling", tasks)
    return [result.spill for result in results], add_ledgers(result.ledgers for result in results)


@dataclass(frozen=True, kw_only=True)
class ShuffleResult:
    spill: Spill
    ledgers: list[Ledger]


@dataclass(frozen=True, kw_only=True)
class ShuffleTask(Task[ShuffleResult]):
    """Sorts the pieces that `selection` takes, or else all documents, into a spill's sections."""

    result_type = ShuffleResult

    spill_set: SpillSet
    route: Route
    selection: Selection | None

    def run(self) -> ShuffleResult:
        if self.selection:
            selected = self.selection.pieces(self.spill_set)
        else:
            selected = Selected(self.spill_set.table(), [])
        table = selected.table
        section = self.route.section_of(table)
        order = np.argsort(section, kind="stable")
        with (
            self.spill_set.reader(table) as reader,
            write_spill(self.scratch, f"{self.name}.spill", self.spill_set.token_bytes) as writer,
        ):
            for first, stop in chunks(table["length"][order]):
                documents = table[order[first:stop]]
                writer.add(reader.end_to_end(documents), documents, reader.values(documents))
            writer.cut_into_sections(np.bincount(section, minlength=self.route.sections))
        return ShuffleResult(spill=writer.spill, ledgers=selected.ledgers)
