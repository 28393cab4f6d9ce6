"""Cut work into amounts that one task can hold, and scatter a corpus that is larger than one.

A partition and a scatter task have the same bounds, so there are about as many of each, and a
partition is one read from each scatter task's file.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from thdpack.packing.ledger import Count, Ledger
from thdpack.pipelines.build.job import Job
from thdpack.pipelines.stages.pool import Pool
from thdpack.pipelines.stages.scattering import ScatterTask
from thdpack.pipelines.stages.selection import Selection
from thdpack.pipelines.stages.spill import Spill

PARTITION_TOKENS = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Capacity:
    documents: int
    pack_size: int | None = None  # if documents will be split

    def load(self, size: Count, rate: float = 1.0) -> float:
        """How many partitions these documents fill, if each is taken `rate` times."""
        pieces = size.documents + (size.tokens / self.pack_size if self.pack_size else 0)
        return rate * max(pieces / self.documents, size.tokens / PARTITION_TOKENS)

    def partitions(self, sizes: Sequence[Count], rates: Sequence[float]) -> int:
        scaled = (
            Count(math.ceil(size.documents * rate), math.ceil(size.tokens * rate))
            for size, rate in zip(sizes, rates, strict=True)
        )
        return max(1, math.ceil(self.load(sum(scaled, Count()))))

    def pools(self, job: Job, spills: Sequence[Spill], rates: Sequence[float]) -> list[Pool]:
        """Runs of spills that each fill a partition; slices of a spill that fills several."""
        pools, run, size, rate = [], list[Spill](), Count(), 1.0
        for spill, own_rate in zip(spills, rates, strict=True):
            own = Count(spill.entries, spill.words)
            if (slices := min(math.ceil(self.load(own, max(own_rate, 1))), spill.entries)) > 1:
                ends = [spill.entries * k // slices for k in range(slices + 1)]
                spans = pairwise(ends)
                pools += [Pool(scratch=job.scratch, spills=[spill], entries=s) for s in spans]
                continue
            if run and self.load(size + own, max(rate, own_rate)) > 1:
                pools.append(Pool(scratch=job.scratch, spills=run))
                run, size, rate = [], Count(), 1.0
            run.append(spill)
            size, rate = size + own, max(rate, own_rate)
        return [*pools, Pool(scratch=job.scratch, spills=run)] if run or not pools else pools


def scatter(
    job: Job, name: str, pools: Sequence[Pool], partitions: int, selection: Selection | None
) -> tuple[list[Pool], list[list[Ledger]]]:
    """The partitions, and each task's ledgers."""
    tasks = [
        ScatterTask(
            scratch=job.scratch,
            name=f"{name}.scatter-{number}",
            weight=pool.words,
            pool=pool,
            partitions=partitions,
            selection=selection,
        )
        for number, pool in enumerate(pools)
    ]
    results = job.run("Shuffling", tasks)
    spills = [result.spill for result in results]
    sections = [Pool(scratch=job.scratch, spills=spills, section=n) for n in range(partitions)]
    return sections, [result.ledgers for result in results]
