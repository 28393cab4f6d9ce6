"""Count a mixture's usable tokens by lot, to find the lots that make up a wanted amount."""

from dataclasses import dataclass

import numpy as np

from thdpack.pipelines.stages.pool import Pool
from thdpack.pipelines.stages.selection import Selection
from thdpack.pipelines.stages.task import Task

BUCKETS = 1 << 12


@dataclass(frozen=True, kw_only=True)
class Census:
    tokens: dict[str, list[int]]  # for each source that the pool holds, in each bucket of lots


@dataclass(frozen=True, kw_only=True)
class CensusTask(Task[Census]):
    """Bucket b of source s counts the lots from `first_lots[s] + b * bucket_lots`."""

    result_type = Census

    pool: Pool
    selection: Selection
    first_lots: list[int]
    bucket_lots: int

    def run(self) -> Census:
        table = self.selection.eligible(self.pool).table
        lengths, sources = self.selection.usable_lengths(table), table["source"]
        buckets = (
            self.selection.lots(table) - np.array(self.first_lots)[sources]
        ) // self.bucket_lots
        inside, tokens = (buckets >= 0) & (buckets < BUCKETS), {}
        for source in np.unique(sources).tolist():
            own = inside & (sources == source)
            counts = np.bincount(buckets[own], lengths[own], minlength=BUCKETS)
            tokens[str(source)] = counts.astype(np.int64).tolist()
        return Census(tokens=tokens)
