"""How many packs each dataset gives to each step of a stage, found without replay.

A dataset whose share of a step is 2.3 packs gives 2 to every step, and an *extra* pack to three
steps in ten. Each extra has a window: the steps that can take it and leave the dataset's running
count less than one pack from its share. All steps have room for equally many extras, so this is a
scheduling problem, and earliest deadline first (EDF) always solves it.

1. What EDF has done after any number of steps is computed directly, at every `BLOCK` steps.
2. The extras between two such points are dealt to the steps again, by bipartite matching. They stay
   in their windows, and a step takes two of one dataset only if the block allows no other way. They
   also pay back what earlier stages rounded away, where they can.
3. That is done once more between the blocks' middles, which frees the steps at their ends.

EDF leaves a rare extra to the end of its long window, further than step 2 can move it, so its
dataset would fall behind in stage after stage. Such a dataset's deadlines are *advanced* by what it
is owed. EDF still meets every deadline, as long as the advances add up to less than one pack.

No result depends on where the stage ends, or on floating-point rounding. Saved states depend on
these counts, so they must never change.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

BLOCK = 32
RARE = 8  # extras are rare if they are more steps apart than this

Counts = NDArray[np.int64]


class Shares:
    """Divides steps of `global_batch` packs by `weights`, which sum to 1.

    `debts` are the packs by which each dataset is behind its share of the earlier stages.
    """

    def __init__(
        self, weights: Sequence[Fraction], global_batch: int, debts: Sequence[Fraction]
    ) -> None:
        self._unit = unit = math.lcm(*(weight.denominator for weight in weights))
        parts = [divmod(int(weight * unit) * global_batch, unit) for weight in weights]
        self._whole = np.array([whole for whole, _ in parts], np.int64)
        # Extras a step, and debts, are whole numbers of 1 / unit packs.
        self._rates = {dataset: rate for dataset, (_, rate) in enumerate(parts) if rate}
        self._debts = [int(debt * unit) for debt in debts]
        self._advances = self._choose_advances()
        self._room = sum(self._rates.values()) // unit  # for extras, in each step
        self._by_deadline = functools.lru_cache(4)(self._find_by_deadline)
        self._middle = functools.lru_cache(4)(self._find_middle)
        self._block = functools.lru_cache(2)(self._deal_block)

    def taken(self, steps: int) -> Counts:
        """The packs that each dataset gives to the first `steps` steps."""
        block = (steps + BLOCK // 2) // BLOCK
        extras: Counts = self._block(block)[steps - _block_start(block)]
        return self._whole * steps + extras

    def _choose_advances(self) -> list[int]:
        """Just under one pack in all, for the datasets with rare extras that are owed the most."""
        advances, left = [0] * len(self._debts), self._unit - 1
        for dataset in sorted(self._rates, key=lambda dataset: -self._debts[dataset]):
            if self._debts[dataset] > 0 and self._rates[dataset] * RARE < self._unit:
                advances[dataset] = min(self._debts[dataset], left)
                left -= advances[dataset]
        return advances

    def _deal_block(self, block: int) -> Counts:
        before = self._middle(block - 1) if block else np.zeros_like(self._whole)
        steps = range(_block_start(block), _block_start(block + 1))
        return self._deal(steps, before, self._middle(block))

    def _find_middle(self, block: int) -> Counts:
        steps = range(block * BLOCK, (block + 1) * BLOCK)
        counts = self._deal(steps, self._by_deadline(steps.start), self._by_deadline(steps.stop))
        middle: Counts = counts[BLOCK // 2]
        return middle

    def _window(self, dataset: int, extra: int, debt: int = 0) -> range:
        """The steps that can take a dataset's extra with this number, from 0."""
        rate, due = self._rates[dataset], extra * self._unit - debt
        return range(due // rate, -(-(due + self._unit) // rate))

    def _deadline(self, dataset: int, extra: int) -> tuple[int, int]:
        """The end of an extra's window, and then the tie-break of the PD² scheduling algorithm.

        That favours the extra which, if it came last, would delay the dataset's next ones longest.
        """
        rate, unit = self._rates[dataset], self._unit
        stop = self._window(dataset, extra, self._advances[dataset]).stop
        if self._window(dataset, extra + 1).start == stop:
            return stop, 0
        if 2 * rate < unit:
            return stop, -1
        steps_without = -(-stop * (unit - rate) // unit)
        return stop, -steps_without * unit // (unit - rate)

    def _due(self, dataset: int, steps: int) -> int:
        """How many of a dataset's extras have their deadlines within so many steps."""
        return (self._rates[dataset] * steps + self._advances[dataset]) // self._unit

    def _find_by_deadline(self, steps: int) -> Counts:
        """The extras that EDF has placed after so many steps.

        Those that were due are placed. Each dataset may have one more whose window is open, and
        EDF has placed it if the more urgent ones left room since that window opened.
        """
        counts, waiting = np.zeros_like(self._whole), []
        for dataset, rate in self._rates.items():
            counts[dataset] = due = self._due(dataset, steps)
            if (accrued := rate * steps - due * self._unit) > 0:
                start = self._window(dataset, due).start
                waiting.append((start, accrued, self._deadline(dataset, due), dataset))
        if not (early := self._room * steps - int(counts.sum())):  # placed before they are due
            return counts
        waiting.sort()
        opened, accrued_by, deadlines, datasets = zip(*waiting, strict=True)
        # The oldest windows cannot have been short of room until they add up to a whole pack.
        sums = list(itertools.accumulate(accrued_by))
        since = next(step for step, sum_ in zip(opened, sums, strict=True) if sum_ >= self._unit)
        spare = self._spare_room(range(since, steps))
        spare[0] = early
        # From here on, spare[n] is the least for the steps after opened[n - 1], up to opened[n].
        ends, places = np.unique([max(step - since, 0) for step in opened], return_inverse=True)
        spare = np.minimum.reduceat(spare[: ends[-1] + 1], np.append(0, ends[:-1] + 1))
        for _, dataset, place in sorted(zip(deadlines, datasets, places.tolist(), strict=True)):
            if spare[: place + 1].min() > 0:
                spare[: place + 1] -= 1
                counts[dataset] += 1
        return counts

    def _spare_room(self, steps: range) -> Counts:
        """From each of these steps on: their room, less the extras whose windows lie in them."""
        opened = [np.zeros(0, np.int64)]
        for dataset, rate in self._rates.items():
            extras = range(-(-rate * steps.start // self._unit), self._due(dataset, steps.stop))
            if extras:
                opened.append(_scale_down(extras, self._unit, rate) - steps.start)
        opening = np.bincount(np.concatenate(opened), minlength=len(steps))
        return np.cumsum(self._room - opening[::-1])[::-1]

    def _deal(self, steps: range, before: Counts, after: Counts) -> Counts:
        """[steps + 1, datasets]: the running counts of extras, from `before` to `after`."""
        extras = []
        for dataset, rate in self._rates.items():
            debt = self._debts[dataset]
            for number in range(before[dataset], after[dataset]):
                window = _clip(self._window(dataset, number), steps)
                repaying = _clip(self._window(dataset, number, debt), window) if debt else window
                ideal = (((2 * number + 1) * self._unit - 2 * debt) << 16) // rate
                extras.append(_Extra(dataset, ideal, window, repaying))
        extras.sort(key=lambda extra: extra.ideal)
        counts = np.zeros((len(steps) + 1, len(before)), np.int64)
        _Matching(steps, self._room).place_all(extras)
        np.add.at(
            counts, ([e.step - steps.start + 1 for e in extras], [e.dataset for e in extras]), 1
        )
        counts[0] = before
        return counts.cumsum(axis=0)


@dataclass(eq=False, slots=True)
class _Extra:
    dataset: int
    ideal: int  # its best time, for sorting
    window: range
    repaying: range  # the part of the window that suits the count over all stages too
    step: int = -1


class _Matching:
    """Extras, matched with the steps that take them."""

    def __init__(self, steps: range, room: int) -> None:
        self._steps, self._room = steps, room
        self._held: dict[int, list[_Extra]] = {step: [] for step in steps}
        self._of_dataset: dict[tuple[int, int], _Extra] = {}  # by step and dataset

    def place_all(self, extras: list[_Extra]) -> None:
        """Fill the steps in the order given, and then make way for the extras that did not fit."""
        for number, extra in enumerate(extras):
            step = self._steps[number // self._room]
            if step in extra.repaying and (step, extra.dataset) not in self._of_dataset:
                self._move(extra, step)
        for repaying, apart in ((True, True), (False, True), (False, False)):
            stuck = set[_Extra]()
            for extra in extras:
                if extra.step < 0:
                    self._make_way(extra, stuck, repaying=repaying, apart=apart)
        assert all(extra.step >= 0 for extra in extras)

    def _make_way(self, new: _Extra, stuck: set[_Extra], *, repaying: bool, apart: bool) -> None:
        """Place an extra by the shortest chain of moves, or add all that were tried to `stuck`."""
        queue, full = [new], set()
        displaced_by: dict[_Extra, _Extra | None] = {new: None}
        for extra in queue:
            for step in extra.repaying if repaying else extra.window:
                if apart and (twin := self._of_dataset.get((step, extra.dataset))):
                    others = [twin]
                elif step in full:
                    continue
                elif len(others := self._held[step]) == self._room:
                    full.add(step)
                else:
                    moving: _Extra | None = extra
                    while moving:
                        step, moving = self._move(moving, step), displaced_by[moving]
                    return
                for other in others:
                    if other not in displaced_by and other not in stuck:
                        displaced_by[other] = extra
                        queue.append(other)
        stuck.update(queue)

    def _move(self, extra: _Extra, step: int) -> int:
        """Returns the step that it leaves."""
        left, extra.step = extra.step, step
        if left >= 0:
            self._held[left].remove(extra)
            self._of_dataset.pop((left, extra.dataset), None)
        self._held[step].append(extra)
        self._of_dataset[step, extra.dataset] = extra
        return left


def _block_start(block: int) -> int:
    return max(block * BLOCK - BLOCK // 2, 0)


def _clip(window: range, limits: range) -> range:
    """The steps of the window within the limits, or else the one nearest to it."""
    if limits.start <= window.start and window.stop <= limits.stop:
        return window
    start = min(max(window.start, limits.start), limits.stop - 1)
    return range(start, max(min(window.stop, limits.stop), start + 1))


def _scale_down(numbers: range, above: int, below: int) -> Counts:
    """Each number * above // below, exactly. Floats do it, unless the result is a near thing."""
    if numbers.stop * above < 2**63:
        return np.arange(numbers.start, numbers.stop) * above // below
    estimates = np.arange(numbers.start, numbers.stop) * (above / below)
    results = estimates.astype(np.int64)
    for near in np.flatnonzero(abs(estimates - estimates.round()) <= estimates * 1e-15).tolist():
        results[near] = numbers[near] * above // below
    return results
