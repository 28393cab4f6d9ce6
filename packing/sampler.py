"""The order of one dataset's packs: as an endless stream, and as the steps of that dataset alone.

The order depends only on the data and the settings in `Order`.

An epoch permutes the shards, takes them a group at a time and permutes the packs of each group.
Shards are already a global shuffle, so this mixes well and reads only a few files at once. Finding
any step costs one permutation of the shards and one of a group, however many steps came before.

Saved states depend on this order, so it must never change. It draws from `RandomState`, whose
stream numpy has frozen; that of `Generator` may differ between releases.
"""

import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.balance import group_steps, pack_cost
from thdpack.packing.errors import check_number

GROUP_SHARDS = 4
MAX_BALANCE_WINDOW = 1024

_SHARDS, _PACKS, _STEPS = range(3)  # the random streams

Numbers = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Order:
    """The settings that decide which packs form a step. The number of ranks is not one of them."""

    global_batch: int
    seed: int = 0
    shuffle: bool = True
    balance_window: int = 1

    def __post_init__(self) -> None:
        plain = {  # a saved state holds these, so none may stay one of NumPy's scalars
            "global_batch": check_number("global_batch", self.global_batch, 1),
            "seed": check_number("seed", self.seed, 0, 2**64 - 1),
            "shuffle": bool(self.shuffle),
            "balance_window": check_number(
                "balance_window", self.balance_window, 1, MAX_BALANCE_WINDOW
            ),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    @property
    def window_packs(self) -> int:
        return self.global_batch * self.balance_window


class _Randomness(threading.local):
    """A generator for each thread. Making one takes ten times as long as seeding it again."""

    def __init__(self) -> None:
        self._bits = np.random.MT19937(0)

    def seeded(self, seed: int, stream: int, epoch: int, number: int) -> np.random.RandomState:
        """It holds until this thread's next call."""
        random = np.random.RandomState(self._bits)
        random.seed(
            [word for part in (seed, stream, epoch, number) for word in divmod(part, 2**32)]
        )
        return random


_randomness = _Randomness()


class Stream:
    """A dataset's packs, epoch after epoch. Their places in it count from 0, through all epochs."""

    def __init__(self, shard_starts: Numbers, order: Order, group_shards: int) -> None:
        self._shard_starts, self._order, self._group_shards = shard_starts, order, group_shards
        self._size = int(shard_starts[-1])
        self._epoch = functools.lru_cache(2)(self._make_epoch)
        self._group = functools.lru_cache(2)(self._make_group)

    def packs(self, places: range) -> Numbers:
        """The numbers of the packs at these places."""
        return np.concatenate(
            [
                self._group(epoch, group)[max(places.start - start, 0) : places.stop - start]
                for epoch, group, start, _ in self._groups(places)
            ]
        )

    def shards(self, places: range) -> list[int]:
        """All shards of the groups that these places lie in."""
        groups = self._groups(places)
        return [k for epoch, group, *_ in groups for k in self._shards_of(epoch, group).tolist()]

    def group_of(self, place: int) -> range:
        """The places of this one's group."""
        return range(*next(self._groups(range(place, place + 1)))[2:])

    def _groups(self, places: range) -> Iterator[tuple[int, int, int, int]]:
        """Each group that these places lie in: its epoch, its number, its start and its stop."""
        place = places.start
        while place < places.stop:
            epoch, within = divmod(place, self._size)
            bounds = self._epoch(epoch)[1]
            group = int(bounds.searchsorted(within, side="right")) - 1
            start, place = (epoch * self._size + n for n in bounds[group : group + 2].tolist())
            yield epoch, group, start, place

    def _shards_of(self, epoch: int, group: int) -> Numbers:
        first = group * self._group_shards
        return self._epoch(epoch)[0][first : first + self._group_shards]

    def _make_epoch(self, epoch: int) -> tuple[Numbers, Numbers]:
        """The shards in this epoch's order, and the bounds of each group of them, in packs."""
        shards = np.arange(len(self._shard_starts) - 1)
        if self._order.shuffle:
            _randomness.seeded(self._order.seed, _SHARDS, epoch, 0).shuffle(shards)
        sizes = np.diff(self._shard_starts)[shards]
        return shards, np.append((np.cumsum(sizes) - sizes)[:: self._group_shards], self._size)

    def _make_group(self, epoch: int, group: int) -> Numbers:
        shards = self._shards_of(epoch, group)
        packs = np.concatenate([np.arange(*self._shard_starts[k : k + 2]) for k in shards])
        if self._order.shuffle:
            _randomness.seeded(self._order.seed, _PACKS, epoch, group).shuffle(packs)
        return packs


class Sampler:
    """Finds the packs of any step of one dataset, without going through the earlier steps.

    Steps are numbered from 0 through all epochs, and an epoch's last step may be short. A window
    is `balance_window` consecutive steps, among which packs are regrouped by their cost in `index`.
    """

    def __init__(self, shard_starts: Numbers, index: NDArray[np.void] | None, order: Order) -> None:
        self._shard_starts, self._index, self._order = shard_starts, index, order
        self._size = int(shard_starts[-1])
        self.steps_per_epoch = -(-self._size // order.global_batch)
        self._stream = Stream(shard_starts, order, GROUP_SHARDS)
        self._window = functools.lru_cache(1)(self._make_window)
        self._shards: tuple[range, int | None, list[int]] = range(0), None, []  # the last answer

    def packs(self, step: int) -> Numbers:
        """The numbers of the packs in this step, over all ranks."""
        epoch, window, place = self._locate(step)
        start = place * self._order.global_batch
        return self._window(epoch, window)[start : start + self._order.global_batch]

    def shards(self, step: int, epochs: int | None) -> list[int]:
        """The shards to hold open: those of this step's window, and the next group of shards."""
        places = self._places(*self._locate(step)[:2])
        group, known_epochs, shards = self._shards
        if places.start in group and places[-1] in group and epochs == known_epochs:
            return shards
        group = self._stream.group_of(places[-1])
        goes_on = epochs is None or group.stop < epochs * self._size
        shards = self._stream.shards(range(places.start, group.stop + goes_on))
        if places.start in group:
            self._shards = group, epochs, shards
        return shards

    def position(self, steps: int) -> int:
        """The number of packs in the first `steps` steps."""
        epochs, within = divmod(steps, self.steps_per_epoch)
        return epochs * self._size + within * self._order.global_batch

    def after(self, steps: int) -> Stream:
        """The stream that goes on after so many steps, with the packs that they have left."""
        epoch, window, place = self._locate(steps)
        if not place:
            return self._stream
        places, packs = self._places(epoch, window), self._window(epoch, window)
        return _Regrouped(self._shard_starts, self._order, places, packs)

    def _locate(self, step: int) -> tuple[int, int, int]:
        """The step's epoch, its window in that epoch, and its place in that window."""
        epoch, within = divmod(step, self.steps_per_epoch)
        return epoch, *divmod(within, self._order.balance_window)

    def _places(self, epoch: int, window: int) -> range:
        start = epoch * self._size + window * self._order.window_packs
        return range(start, min(start + self._order.window_packs, (epoch + 1) * self._size))

    def _make_window(self, epoch: int, window: int) -> Numbers:
        order, packs = self._order, self._stream.packs(self._places(epoch, window))
        if order.balance_window > 1:
            assert self._index is not None
            index = self._index[packs]
            costs = pack_cost(index["real_tokens"], index["attention_cost"])
            packs = packs[
                group_steps(
                    costs, order.global_batch, _randomness.seeded(order.seed, _STEPS, epoch, window)
                )
            ]
        return packs


class _Regrouped(Stream):
    """A stream in which the packs of one window were regrouped by cost."""

    def __init__(self, shard_starts: Numbers, order: Order, window: range, packs: Numbers) -> None:
        super().__init__(shard_starts, order, GROUP_SHARDS)
        self._window, self._packs = window, packs

    def packs(self, places: range) -> Numbers:
        packs, start = super().packs(places), places.start - self._window.start
        regrouped = self._packs[start : start + len(packs)]
        packs[: len(regrouped)] = regrouped
        return packs

    def shards(self, places: range) -> list[int]:
        if places.start in self._window:
            places = range(self._window.start, max(places.stop, self._window.stop))
        return super().shards(places)
