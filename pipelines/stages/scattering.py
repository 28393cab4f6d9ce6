"""Send entries to partitions by a seeded hash: one file a task, a section a partition."""

from dataclasses import dataclass

import numpy as np

from thdpack.packing.ledger import Ledger
from thdpack.pipelines.stages.hashing import derive_seed, hash_entries
from thdpack.pipelines.stages.pool import Pool, chunks
from thdpack.pipelines.stages.selection import Selection
from thdpack.pipelines.stages.spill import KEY, Spill, spilling
from thdpack.pipelines.stages.task import Task


@dataclass(frozen=True, kw_only=True)
class Scattered:
    spill: Spill
    ledgers: list[Ledger]


@dataclass(frozen=True, kw_only=True)
class ScatterTask(Task[Scattered]):
    """Scatters the pieces of a `selection`; without one, keeps each document's pieces together."""

    result_type = Scattered

    pool: Pool
    partitions: int
    selection: Selection | None

    def run(self) -> Scattered:
        if self.selection is None:
            table, ledgers = self.pool.table(), []
            partition = hash_entries(table, KEY[:-1], derive_seed(0, "join"), self.partitions)
        else:
            chosen = self.selection.pieces(self.pool)
            table, ledgers = chosen.table, chosen.ledgers
            seed = derive_seed(self.selection.seed, "partition")
            partition = hash_entries(table, KEY, seed, self.partitions)
        order = np.argsort(partition, kind="stable")
        with (
            self.pool.reader(table) as reader,
            spilling(self.scratch, f"{self.name}.spill", self.pool.width) as writer,
        ):
            for first, stop in chunks(table["length"][order]):
                entries = table[order[first:stop]]
                writer.add(reader.end_to_end(entries), entries)
            writer.cut_into_sections(np.bincount(partition, minlength=self.partitions))
        return Scattered(spill=writer.spill, ledgers=ledgers)
