"""Patterns: the sizes in a pack, and how many packs are like it."""

from collections.abc import Callable
from itertools import chain

import numpy as np

from thdpack.packing.planner.best_fit import best_fit
from thdpack.packing.planner.histogram import Assignment, Histogram, Ints, running_sum

Patterns = list[tuple[tuple[int, ...], int]]


def count_patterns(patterns: Patterns) -> int:
    return sum(repeats for _, repeats in patterns)


def left_by(patterns: Patterns, histogram: Histogram) -> Histogram:
    """The documents for which the patterns have no place."""
    sizes, owners, repeats = _places(patterns)
    counts = histogram.counts.copy()
    np.subtract.at(counts, np.searchsorted(-histogram.sizes, -sizes), repeats[owners])
    assert counts.min(initial=0) >= 0
    return histogram.with_counts(counts)


def assign(
    patterns: Patterns, histogram: Histogram, finish: Callable[[Histogram], Assignment] = best_fit
) -> Assignment:
    """Fill the patterns' packs, numbered in order. `finish` packs the documents that are left."""
    sizes, owners, repeats = _places(patterns)
    firsts = running_sum(repeats)
    # Each place of a pattern is a run of consecutive packs; so is each document that is left.
    starts, runs = firsts[owners], repeats[owners]
    rest = left_by(patterns, histogram)
    if len(rest.sizes):
        sizes = np.concatenate([sizes, rest.ranked_sizes()])
        starts = np.concatenate([starts, finish(rest) + firsts[-1]])
        runs = np.concatenate([runs, np.ones(rest.documents, np.int64)])
    ranked = np.argsort(-sizes, kind="stable")
    starts, runs = starts[ranked], runs[ranked]
    assignment = np.repeat((starts - running_sum(runs)[:-1]).astype(np.int32), runs)
    assignment += np.arange(len(assignment), dtype=np.int32)
    return assignment


def _places(patterns: Patterns) -> tuple[Ints, Ints, Ints]:
    """Every place's size and pattern, and every pattern's repeats."""
    sizes = np.fromiter(chain.from_iterable(sizes for sizes, _ in patterns), np.int64)
    widths = np.array([len(sizes) for sizes, _ in patterns], np.int64)
    repeats = np.array([repeats for _, repeats in patterns], np.int64)
    return sizes, np.repeat(np.arange(len(patterns)), widths), repeats
