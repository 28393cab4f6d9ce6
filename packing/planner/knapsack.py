"""The most valuable packs at given prices, exactly, in integers."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from thdpack.packing.planner.histogram import Histogram, Ints

_IMPOSSIBLE = -(2**60)


def most_places(histogram: Histogram) -> int:
    return histogram.limit or int(histogram.most_that_fit(np.array([histogram.capacity]))[0])


def best_packs(histogram: Histogram, prices: Ints) -> tuple[Ints, Ints]:
    """For each size, a valuable pack that holds it, and its value. The best of all is among them.

    A pack is a row of indices into `histogram.sizes`, padded with their number. Places are filled
    from the last to the first, and the document in place k is at most a k-th of the pack, which
    keeps most tables small.
    """
    capacity, nothing = histogram.capacity, len(histogram.sizes)
    sizes, prices = np.append(histogram.sizes, 0), np.append(prices, 0)
    # A size is only worth a place if it costs more than every smaller one.
    dearest_below = np.maximum.accumulate(prices[::-1])[::-1]
    useful = np.flatnonzero(np.append(prices[:-1] > dearest_below[1:], True))[::-1]
    padded = np.concatenate([np.full(capacity, _IMPOSSIBLE), np.zeros(capacity + 1, np.int64)])
    value = padded[capacity:]  # by room, of the places filled so far
    shifted = sliding_window_view(padded, capacity + 1)
    tables = []
    for place in range(most_places(histogram), 1, -1):
        allowed = useful[: sizes[useful].searchsorted(capacity // place, side="right")]
        if len(allowed) > 1:
            tables.append((allowed, padded.copy()))
            value[:] = (shifted[capacity - sizes[allowed]] + prices[allowed, None]).max(axis=0)
    rooms = capacity - sizes[:-1]
    values = prices[:-1] + value[rooms]
    places = [np.arange(nothing)]
    for allowed, before in reversed(tables):
        options = before[capacity + rooms[:, None] - sizes[allowed]] + prices[allowed]
        chosen = allowed[options.argmax(axis=1)]
        if chosen.min() < nothing:
            places.append(chosen)
            rooms = rooms - sizes[chosen]
    return np.stack(places, axis=1), values
