"""The shards that a reader holds open, and those that threads are opening for its next steps."""

import functools
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from thdpack.packing.cache import CachedDataset
from thdpack.packing.format.shard import Shard
from thdpack.packing.pack import Pack
from thdpack.packing.sampler import GROUP_SHARDS
from thdpack.packing.schedule import Schedule
from thdpack.packing.single_pack import read_single_pack

STEPS_AHEAD = 8  # how early a blend's shards are opened
FIRST_STEP_BYTES = 1 << 27  # with more to check, a blend's first step does not wait for its shards

ShardKey = tuple[int, int]  # a dataset's number, and the shard's in it


class OpenShards:
    """Keeps each dataset's current shards open, so that each is read and checked once an epoch.

    A dataset alone has two or three groups of shards open. In a blend, each dataset of the stage
    keeps the shard that it is being read from, and opens the next one a few steps early.
    """

    def __init__(self, schedule: Schedule, stop: int | None) -> None:
        self._schedule, self._stop, self._datasets = schedule, stop, schedule.blend.datasets
        self._remote = {n for n, dataset in enumerate(self._datasets) if dataset.cache}
        self._openers = ThreadPoolExecutor(GROUP_SHARDS, thread_name_prefix="thdpack-shards")
        self._held: dict[int, dict[int, Future[Shard]]] = {}  # by dataset and shard
        self._shards_of = functools.lru_cache(2 * STEPS_AHEAD)(schedule.shards)
        self._stage, self._unfetched, self._touched = 0, set(self._remote), False
        self._steps_read, self._last_upcoming = 0, dict[int, list[int]]()
        self._unchecked: list[ShardKey] = []  # read from singly, for the next step to check

    def fetch_indexes(self, datasets: Iterable[int]) -> None:
        """Download the indexes that these datasets still lack, several at once."""
        if new := self._unfetched.intersection(datasets):
            list(self._openers.map(CachedDataset.fetch_index, [self._datasets[n] for n in new]))
            self._unfetched -= new

    def read(self, step: int, shards: list[ShardKey], places: list[int]) -> list[Pack]:
        """Read packs of this step, each at a place in a shard, and open the shards ahead."""
        singles, self._touched = self._read_singly(step, shards, places), False
        upcoming = {} if any(singles) else self._upcoming(step)  # checking would delay them too
        if moved := upcoming != self._last_upcoming:
            self._close_others(step, upcoming)
        needed = self._unchecked + [k for k, pack in zip(shards, singles, strict=True) if not pack]
        openings = {key: self._open(*key, retry=True) for key in dict.fromkeys(needed)}
        opened = {key: opening.result() for key, opening in openings.items()}
        self._unchecked = [key for key in shards if key not in opened]
        for dataset, numbers in upcoming.items() if moved else ():
            for number in numbers:
                self._open(dataset, number)
        self._steps_read, self._last_upcoming = self._steps_read + 1, upcoming
        return [
            pack or opened[key][place]
            for pack, key, place in zip(singles, shards, places, strict=True)
        ]

    def close(self) -> None:
        for dataset in self._datasets:
            if dataset.cache:
                dataset.cache.cancel()
        self._openers.shutdown(cancel_futures=True)
        self._held = {}

    def _read_singly(
        self, step: int, shards: list[ShardKey], places: list[int]
    ) -> list[Pack | None]:
        """For a blend's first step, the packs that need not wait for their shards' checksums."""
        datasets = self._datasets
        if (
            self._steps_read
            or step + 1 == self._stop  # no later step would check the shards
            or self._schedule.in_opening(step)
            or sum(datasets[n].manifest.shards[k].bytes for n, k in set(shards)) <= FIRST_STEP_BYTES
        ):
            return [None] * len(places)
        return [
            read_single_pack(datasets[n], int(datasets[n].shard_starts[shard]) + place)
            for (n, shard), place in zip(shards, places, strict=True)
        ]

    def _upcoming(self, step: int) -> dict[int, list[int]]:
        """The shards of this step and of those soon after it, by dataset."""
        schedule, upcoming = self._schedule, dict[int, list[int]]()
        if schedule.opening is not None and schedule.in_opening(step):
            epochs = self._stop and -(-self._stop // schedule.sampler.steps_per_epoch)
            return {schedule.opening: schedule.sampler.shards(step, epochs)}
        stop = step + 1 + min(self._steps_read, STEPS_AHEAD)
        for later in range(step, min(stop, self._stop or stop)):
            for dataset, shards in self._shards_of(later).items():
                if (own := upcoming.setdefault(dataset, shards)) is shards or own == shards:
                    continue
                if len(own) <= schedule.shards_at_once(dataset):
                    upcoming[dataset] = list(dict.fromkeys(own + shards))
        return upcoming

    def _close_others(self, step: int, upcoming: dict[int, list[int]]) -> None:
        if self._stage != (stage := self._schedule.stage(step)):
            self._stage, weights = stage, self._schedule.blend.stages[stage].weights
            upcoming = {dataset: [] for dataset in self._held if dataset not in weights} | upcoming
        for dataset, shards in upcoming.items():
            held = self._held.setdefault(dataset, {})
            for shard in held.keys() - shards:
                held.pop(shard).cancel()

    def _open(self, dataset: int, shard: int, *, retry: bool = False) -> Future[Shard]:
        held = self._held.setdefault(dataset, {})
        # If it failed earlier, the cause may have passed.
        if shard not in held or (retry and held[shard].done() and held[shard].exception()):
            if dataset in self._remote and not self._touched:
                self._touch_held()
            held[shard] = self._openers.submit(self._datasets[dataset].open_shard, shard)
        return held[shard]

    def _touch_held(self) -> None:
        """Keep the cache from removing what a rare dataset opened long ago, and still uses."""
        for number, held in self._held.items():
            dataset = self._datasets[number]
            if dataset.cache:
                for stored in (dataset.manifest.index, *(dataset.manifest.shards[k] for k in held)):
                    dataset.cache.touch(stored)
        self._touched = True


def require_cache(schedule: Schedule) -> None:
    """Refuse a cache that cannot hold what some stage has open of its remote datasets."""
    datasets = schedule.blend.datasets
    if cache := next((dataset.cache for dataset in datasets if dataset.cache), None):
        indexes = sum(dataset.manifest.index.bytes for dataset in datasets if dataset.cache)
        shards = max(_working_bytes(schedule, span) for span in range(len(schedule.spans)))
        cache.require(shards + indexes, "the shards in use at one time")


def _working_bytes(schedule: Schedule, number: int) -> int:
    """The most bytes of remote shards that are open at one time in this span of steps.

    For each dataset that is its packs of a step and the group of shards at each end of them. The
    opening has a window's packs in place of a step's, and one more group.
    """
    span, total = schedule.spans[number], 0
    for dataset, weight in span.weights.items():
        if not schedule.blend.datasets[dataset].cache:
            continue
        shards = schedule.blend.datasets[dataset].manifest.shards
        packs, groups = -(-weight * span.global_batch // 1), 2
        if dataset == schedule.opening:
            packs, groups = packs * schedule.order.balance_window, 3
        size = packs * max(-(-shard.bytes // shard.packs) for shard in shards)
        size += groups * schedule.shards_at_once(dataset) * max(shard.bytes for shard in shards)
        total += min(size, sum(shard.bytes for shard in shards))
    return total
