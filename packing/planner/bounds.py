"""Numbers of packs that no plan can go below, by counting alone."""

import numpy as np

from thdpack.packing.planner.histogram import Histogram, running_sum


def counting_bound(histogram: Histogram) -> int:
    return max(
        _by_volume(histogram), _by_pieces(histogram), _by_rounding(histogram), _by_limit(histogram)
    )


def _by_volume(histogram: Histogram) -> int:
    """Martello and Toth's L2: beside a very long document, room below a size is of no use to it."""
    sizes, counts, capacity = histogram.sizes, histogram.counts, histogram.capacity
    documents, volumes = running_sum(counts), running_sum(sizes * counts)
    large = int(np.count_nonzero(2 * sizes > capacity))
    alone = np.searchsorted(-sizes, sizes[large:] - capacity)  # longer than capacity - size
    shared = volumes[large + 1 :] - volumes[alone]
    return int((documents[alone] - (-shared // capacity)).max(initial=documents[large]))


def _by_pieces(histogram: Histogram) -> int:
    """A pack holds at most capacity // size documents of that size or more."""
    return int((-(-np.cumsum(histogram.counts) // (histogram.capacity // histogram.sizes))).max())


def _by_rounding(histogram: Histogram) -> int:
    """Fekete and Schepers: a pack holds at most k of its own (k + 1)-ths, each rounded down."""
    bound = 0
    for k in range(1, 9):
        parts, extra = np.divmod((k + 1) * histogram.sizes, histogram.capacity)
        weights = parts * np.where(extra == 0, k, k + 1)
        bound = max(bound, -(-int((weights * histogram.counts).sum()) // (k * (k + 1))))
    return bound


def _by_limit(histogram: Histogram) -> int:
    """Documents over half a pack each have their own, and only so many others fit beside them."""
    if histogram.limit is None:
        return 0
    large = 2 * histogram.sizes > histogram.capacity
    counts = histogram.counts[large]
    beside = histogram.most_that_fit(histogram.capacity - histogram.sizes[large])
    others = int(histogram.counts[~large].sum())
    others -= int((np.minimum(beside, histogram.limit - 1) * counts).sum())
    return int(counts.sum()) + max(0, -(-others // histogram.limit))
