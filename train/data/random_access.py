"""Packs by number in any order, for trainers that bring their own sampler."""

import bisect
import functools
import logging
import operator
from typing import Any

from thdpack.packing.blend import Blend
from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.shard import Shard
from thdpack.packing.pack import Pack
from thdpack.packing.sampler import GROUP_SHARDS, Order
from thdpack.packing.schedule import Schedule

MAX_OPEN_SHARDS = 256  # or more, if a blend's datasets need them to be read in order

_log = logging.getLogger(__name__)


class RandomAccess:
    """A dataset's packs as a sequence, or those of a blend's steps, one step after another.

    Many shards stay open, because a shard's checksum is verified each time that it is opened.
    """

    def __init__(self, blend: Blend, global_batch: int | None = None) -> None:
        self._blend, self._global_batch, self._warned = blend, global_batch, False
        self._steps = None if blend.is_dataset else _Steps(blend, global_batch)
        self._shard_count = sum(len(dataset.manifest.shards) for dataset in blend.datasets)
        self._capacity = _capacity(blend)
        self._open = functools.lru_cache(self._capacity)(self._open_shard)

    def __reduce__(self) -> tuple[Any, Any]:
        return RandomAccess, (self._blend, self._global_batch)

    def __len__(self) -> int:
        return self._steps.length if self._steps else len(self._blend.datasets[0])

    def __getitem__(self, number: int) -> Pack:
        if not -len(self) <= number < len(self):
            raise IndexError(f"{self._blend.name} has {len(self)} packs, and no {number}")
        number = operator.index(number) % len(self)
        dataset, number = self._steps.find(number) if self._steps else (0, number)
        starts = self._blend.datasets[dataset].shard_starts
        shard = int(starts.searchsorted(number, side="right")) - 1
        pack = self._open(dataset, shard)[number - int(starts[shard])]
        self._warn_of_reopening()
        return pack

    def _open_shard(self, dataset: int, shard: int) -> Shard:
        return self._blend.datasets[dataset].open_shard(shard)

    def _warn_of_reopening(self) -> None:
        calls = self._open.cache_info()
        if not self._warned and calls.misses > max(self._shard_count, calls.hits // 16):
            self._warned = True
            _log.warning(
                "%s has %d shards and only %d stay open, so random order reads them again and "
                "again. Turn the trainer's shuffling off: the packs are stored shuffled.",
                self._blend.name,
                self._shard_count,
                self._capacity,
            )


class _Steps:
    """The packs of a blend's steps, numbered through."""

    def __init__(self, blend: Blend, global_batch: int | None) -> None:
        if global_batch is None:
            if any(stage.steps and not stage.global_batch for stage in blend.stages):
                raise ThdpackError(
                    f"The stages of {blend.name} are counted in steps. Pass global_batch: the "
                    "packs that your trainer takes in a step, over all ranks."
                )
            global_batch = 1
        self._schedule = schedule = Schedule(blend, Order(global_batch=global_batch))
        self._starts = [int(schedule.taken(span.start).sum()) for span in schedule.spans]
        self.length = int(schedule.taken(schedule.steps_per_epoch).sum())
        self._packs = functools.lru_cache(2)(schedule.packs)
        self._latest, self._warned = 0, False

    def find(self, number: int) -> tuple[int, int]:
        """The dataset of this pack, and its number there."""
        schedule, span = self._schedule, bisect.bisect_right(self._starts, number) - 1
        self._warn_of_going_back(span)
        step, number = schedule.spans[span].start, number - self._starts[span]
        if schedule.opening is not None and span == 0:  # each epoch ends with a short step
            epoch, number = divmod(number, len(schedule.blend.datasets[schedule.opening]))
            step = epoch * schedule.sampler.steps_per_epoch
        steps, place = divmod(number, schedule.spans[span].global_batch)
        datasets, packs = self._packs(step + steps)
        return int(datasets[place]), int(packs[place])

    def _warn_of_going_back(self, span: int) -> None:
        if span < self._latest and not self._warned:
            self._warned = True
            _log.warning(
                "The stages of %s are being read out of order. Turn the trainer's shuffling off, "
                "and train for one epoch.",
                self._schedule.blend.name,
            )
        self._latest = span


def _capacity(blend: Blend) -> int:
    """How many shards may stay open."""
    needed = 0 if blend.is_dataset else len(blend.datasets) + GROUP_SHARDS
    capacity, remote = max(MAX_OPEN_SHARDS, 2 * needed), [d for d in blend.datasets if d.cache]
    sizes = [shard.bytes for dataset in remote for shard in dataset.manifest.shards]
    if remote and (cache := remote[0].cache) and sum(sizes) > cache.limit:
        cache.require(min(needed * max(sizes), sum(sizes)), "the shards in use at one time")
        return min(max(cache.limit // max(sizes), 1), capacity)
    return capacity


def require_plain(
    blend: Blend, who: str, backend: str | None = None, cp_size: int | None = None
) -> None:
    """Refuse data that `who` would train wrongly, since it takes only ids, labels and lengths."""
    for dataset in blend.datasets:
        dataset.require_flat(who, backend, cp_size)
        extras = dataset.manifest.extras
        if extras.groups:
            raise ThdpackError(
                f"{who} cannot take the preference pairs of {dataset.location}: it would train "
                "on the rejected replies too. Use thdpack.load, with a loss that reads "
                "batch.members."
            )
        if extras.weights:
            raise ThdpackError(
                f"{who} cannot take the weights of {dataset.location}: it would train every "
                "target alike. Use thdpack train or thdpack.load, or build the data without them."
            )
