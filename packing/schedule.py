"""The schedule, which says which packs of which datasets form each step of a blend.

Each dataset is an endless stream of packs: its epochs, one after another. `shares.py` says how many
packs each step takes from each stream, so a dataset goes on in a later stage from where it was.

A first stage of one dataset is *the opening*. Its steps are those of that dataset alone, from
`sampler.py`, so that a run on one dataset can continue with a blend at any step.

A step depends on no later stage, and not on where its own stage ends.
"""

import bisect
import functools
import itertools
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from thdpack.packing.blend import Blend
from thdpack.packing.errors import ThdpackError, check_number
from thdpack.packing.sampler import GROUP_SHARDS, Numbers, Order, Sampler, Stream
from thdpack.packing.shares import Shares


@dataclass(frozen=True, kw_only=True)
class Span:
    """A stage, joined with those after it that have the same weights and global batch."""

    start: int
    global_batch: int
    weights: dict[int, Fraction]  # in the order of the fingerprints, and not of the blend's file


@dataclass(frozen=True)
class _Draw:
    """How a span draws on its datasets."""

    datasets: Numbers
    shares: Shares
    before: Numbers  # the packs that each dataset of the blend gave to earlier spans
    debts: dict[int, Fraction]  # by how much that is less than its share


class Schedule:
    """Finds the packs of any step directly. Steps count from 0, through all stages."""

    def __init__(self, blend: Blend, order: Order) -> None:
        self.blend, self.order = blend, order
        stages = blend.stages
        self.starts = [0, *itertools.accumulate(stage.steps or 0 for stage in stages[:-1])]
        self.global_batches = [stage.global_batch or order.global_batch for stage in stages]
        self.steps = stages[-1].steps and self.starts[-1] + stages[-1].steps
        self.spans = self._join_stages()
        self._span_starts = [span.start for span in self.spans]
        self._sizes = np.array([len(dataset) for dataset in blend.datasets])
        for number in {number for stage in stages for number in stage.weights}:
            if not self._sizes[number]:
                location = blend.datasets[number].location
                raise ThdpackError(f"{location} holds no packs. Build it from more data.")
        first = self.spans[0]
        self.opening = next(iter(first.weights)) if len(first.weights) == 1 else None
        if self.opening is None and order.balance_window > 1:
            raise ThdpackError(
                f"balance_window is {order.balance_window}, but regrouping the steps of "
                f"{blend.name} by cost would undo their weights. Leave it at 1: each step's packs "
                "are still shared among the ranks by cost."
            )
        self.steps_per_epoch = self.steps or self.starts[-1] + self._last_stages_epoch()
        self._draws: dict[int, _Draw] = {}
        self._streams: dict[int, Stream] = {}

    def __reduce__(self) -> tuple[Any, Any]:
        return Schedule, (self.blend, self.order)

    def stop(self, epochs: int | None) -> int | None:
        """The steps in so many passes, or None for no end. Only an open last stage can repeat."""
        if epochs is None:
            return self.steps
        epochs = check_number("epochs", epochs, 1)
        if self.steps is None:
            return self.starts[-1] + epochs * self._last_stages_epoch()
        if epochs > 1:
            raise ThdpackError(
                f"epochs is {epochs}, but {self.blend.name} ends after {self.steps} steps. Leave "
                "epochs out and raise its `steps`, or leave out the last stage's `steps`."
            )
        return self.steps

    def stage(self, step: int) -> int:
        """The number of this step's stage, from 0."""
        return bisect.bisect_right(self.starts, step) - 1

    def epoch(self, step: int) -> int:
        """How often every dataset of this step's stage has been read whole, before the step."""
        if self.in_opening(step):
            return step // self.sampler.steps_per_epoch
        datasets = self._draw(self._span_at(step)).datasets
        return int((self.taken(step)[datasets] // self._sizes[datasets]).min())

    def taken(self, steps: int) -> Numbers:
        """The packs that each dataset gives to the first `steps` steps."""
        return self._taken(self._span_at(max(steps - 1, 0)), steps)

    def packs(self, step: int) -> tuple[Numbers, Numbers]:
        """For each pack of this step, over all ranks: its dataset, and its number in that."""
        if self.in_opening(step):
            packs = self.sampler.packs(step)
            return np.array([self.opening] * len(packs)), packs
        runs = self._runs(step)
        return (
            np.repeat([dataset for dataset, _ in runs], [len(run) for _, run in runs]),
            np.concatenate([self._stream(dataset).packs(run) for dataset, run in runs]),
        )

    def shards(self, step: int) -> dict[int, list[int]]:
        """For each dataset of a step after the opening, the shards that it is being read from."""
        return {dataset: self._stream(dataset).shards(run) for dataset, run in self._runs(step)}

    def shards_at_once(self, dataset: int) -> int:
        """How many shards' packs are shuffled together in a dataset's stream."""
        return GROUP_SHARDS if dataset == self.opening else 1

    def in_opening(self, step: int) -> bool:
        return self.opening is not None and self._span_at(step) == 0

    @functools.cached_property
    def sampler(self) -> Sampler:
        """The opening's sampler."""
        assert self.opening is not None
        dataset = self.blend.datasets[self.opening]
        order = replace(self.order, global_batch=self.global_batches[0])
        index = dataset.index if order.balance_window > 1 else None
        return Sampler(dataset.shard_starts, index, order)

    def _join_stages(self) -> list[Span]:
        fingerprints = [dataset.manifest.fingerprint for dataset in self.blend.datasets]
        spans: list[Span] = []
        for stage, start, batch in zip(
            self.blend.stages, self.starts, self.global_batches, strict=True
        ):
            weights = dict(sorted(stage.weights.items(), key=lambda item: fingerprints[item[0]]))
            if not spans or (spans[-1].weights, spans[-1].global_batch) != (weights, batch):
                spans.append(Span(start=start, global_batch=batch, weights=weights))
        return spans

    def _last_stages_epoch(self) -> int:
        """The steps in which the last stage draws as many packs as its datasets hold."""
        packs = int(self._sizes[list(self.blend.stages[-1].weights)].sum())
        return -(-packs // self.global_batches[-1])

    def _span_at(self, step: int) -> int:
        return bisect.bisect_right(self._span_starts, step) - 1

    def _taken(self, span: int, steps: int) -> Numbers:
        """As `taken`, for a number of steps that ends in this span or at either of its ends."""
        draw = self._draw(span)
        taken = draw.before.copy()
        if span == 0 and self.opening is not None:
            taken[self.opening] = self.sampler.position(steps)
        else:
            taken[draw.datasets] += draw.shares.taken(steps - self.spans[span].start)
        return taken

    def _draw(self, number: int) -> _Draw:
        for unknown in range(len(self._draws), number + 1):
            self._draws[unknown] = self._make_draw(unknown)
        return self._draws[number]

    def _make_draw(self, number: int) -> _Draw:
        span, before, debts = self.spans[number], np.zeros_like(self._sizes), {}
        if number:
            previous, before = self._draws[number - 1], self._taken(number - 1, span.start)
            given, debts = before - previous.before, dict(previous.debts)
            for dataset, weight in self.spans[number - 1].weights.items():
                owed = weight * int(given.sum()) - int(given[dataset])
                debts[dataset] = debts.get(dataset, 0) + owed
        own_debts = [debts.get(dataset, Fraction(0)) for dataset in span.weights]
        shares = Shares(list(span.weights.values()), span.global_batch, own_debts)
        return _Draw(np.array(list(span.weights)), shares, before, debts)

    def _runs(self, step: int) -> list[tuple[int, range]]:
        """The datasets that give packs to this step, and those packs' places in their streams."""
        span = self._span_at(step)
        datasets = self._draw(span).datasets
        starts, stops = (self._taken(span, steps)[datasets] for steps in (step, step + 1))
        runs = np.stack([datasets, starts, stops], axis=1)[starts < stops]
        return [(dataset, range(start, stop)) for dataset, start, stop in runs.tolist()]

    def _stream(self, dataset: int) -> Stream:
        if dataset not in self._streams:
            if dataset == self.opening:
                self._streams[dataset] = self.sampler.after(self.spans[1].start)
            else:
                starts = self.blend.datasets[dataset].shard_starts
                self._streams[dataset] = Stream(starts, self.order, self.shards_at_once(dataset))
        return self._streams[dataset]
