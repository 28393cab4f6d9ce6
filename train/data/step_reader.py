"""Read one data-parallel rank's share of any step, by its number."""

import itertools
import os
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.balance import assign_to_ranks, pack_cost
from thdpack.packing.errors import check_number
from thdpack.packing.format.block import INDEX
from thdpack.packing.sampler import Numbers
from thdpack.packing.schedule import Schedule
from thdpack.train.data.batch import Batch
from thdpack.train.data.open_shards import OpenShards, require_cache

JOINED_TOKENS = 1 << 15  # short packs are converted together, as many as fit the CPU's cache


@dataclass(frozen=True, kw_only=True)
class Step:
    """One optimizer step. All but `batches` is of the whole step, over all ranks."""

    number: int  # from 0, through all epochs and stages
    epoch: int
    batches: list[Batch]  # this rank's; fillers make it equally long on every rank
    rows: int  # positions in the step's packs: padding counts, fillers do not
    real_tokens: int
    target_tokens: int  # divide the summed loss by this
    stage: int = 0  # of the blend, from 0
    packs: list[tuple[int, int]] = field(default_factory=list)  # each one's dataset and number

    def pin_memory(self) -> Self:
        return replace(self, batches=[batch.pin_memory() for batch in self.batches])


class StepReader:
    """Reads steps for the loader and for the PyTorch adapter."""

    def __init__(self, schedule: Schedule, dp_rank: int, dp_size: int, epochs: int | None) -> None:
        self._dp_size = check_number("dp_size", dp_size, 1)
        self._dp_rank = check_number("dp_rank", dp_rank, 0, self._dp_size - 1)
        self.schedule, self._epochs, self.stop = schedule, epochs, schedule.stop(epochs)
        self._datasets = schedule.blend.datasets
        self._pack_sizes = [dataset.layout.pack_size for dataset in self._datasets]
        require_cache(schedule)
        self._start()
        if schedule.blend.is_dataset:
            self._datasets[0].fetch_index()  # so that a fault in it shows at once

    def __reduce__(self) -> tuple[Any, Any]:
        return StepReader, (self.schedule, self._dp_rank, self._dp_size, self._epochs)

    def _start(self) -> None:
        self._process, self._shards = os.getpid(), OpenShards(self.schedule, self.stop)

    def read(self, number: int) -> Step:
        if self._process != os.getpid():  # threads do not survive a fork
            self._start()
        datasets, packs = self.schedule.packs(number)
        index = self._index(datasets, packs)
        sizes = [self._pack_sizes[n] for n in datasets.tolist()]
        shares = assign_to_ranks(
            pack_cost(index["real_tokens"], index["attention_cost"]), self._dp_size
        )
        own = shares[self._dp_rank]
        batches = self._batches(number, datasets[own], packs[own])
        if len(batches) < max(map(len, shares)):  # by one pack at most
            like = int(datasets[sizes.index(min(sizes))])
            batches.append(Batch.filler(min(sizes), self._datasets[like].manifest.extras, like))
        return Step(
            number=number,
            epoch=self.schedule.epoch(number),
            batches=batches,
            rows=sum(sizes),
            real_tokens=int(index["real_tokens"].sum()),
            target_tokens=int(index["target_tokens"].sum()),
            stage=self.schedule.stage(number),
            packs=list(zip(datasets.tolist(), packs.tolist(), strict=True)),
        )

    def close(self) -> None:
        self._shards.close()

    def _index(self, datasets: Numbers, packs: Numbers) -> NDArray[np.void]:
        runs = _runs(datasets)
        self._shards.fetch_indexes(dataset for dataset, _ in runs)
        parts = [self._datasets[dataset].index[packs[run]] for dataset, run in runs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=INDEX)

    def _batches(self, step: int, datasets: Numbers, numbers: Numbers) -> list[Batch]:
        runs, shards, places = _runs(datasets), [], []
        for dataset, run in runs:
            starts = self._datasets[dataset].shard_starts
            shard_numbers = starts.searchsorted(numbers[run], side="right") - 1
            shards += [(dataset, shard) for shard in shard_numbers.tolist()]
            places += (numbers[run] - starts[shard_numbers]).tolist()
        packs, batches = self._shards.read(step, shards, places), []
        for dataset, run in runs:
            together = max(1, JOINED_TOKENS // self._pack_sizes[dataset])
            for start in range(run.start, run.stop, together):
                part = slice(start, min(start + together, run.stop))
                batches += Batch.from_packs(packs[part], numbers[part].tolist(), dataset)
        return batches


def _runs(datasets: Numbers) -> list[tuple[int, slice]]:
    """Each dataset and where its packs lie. In a step they are side by side."""
    runs, stop = [], 0
    for dataset, packs in itertools.groupby(datasets.tolist()):
        start, stop = stop, stop + len(list(packs))
        runs.append((dataset, slice(start, stop)))
    return runs
