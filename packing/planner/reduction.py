"""Packs that some best plan is sure to hold. Setting them aside about halves the sizes."""

from thdpack.packing.planner.histogram import Histogram
from thdpack.packing.planner.patterns import Patterns


def certain_packs(histogram: Histogram) -> Patterns:
    """Documents beside which nothing fits, and pairs that fill a pack exactly.

    Whatever else lies beside one of such a pair can change places with the other. That may put more
    documents in the other's pack, so the pairs are not certain under a limit.
    """
    left = dict(zip(histogram.sizes.tolist(), histogram.counts.tolist(), strict=True))
    smallest = min(left)
    patterns: Patterns = []
    for size, count in left.items():
        room = histogram.capacity - size
        if room < smallest:
            patterns.append(((size,), count))
        elif histogram.limit is None and room <= size and room in left:
            patterns.append(((size, room), count // 2 if room == size else min(count, left[room])))
    return patterns
