"""From the linear programme to a whole plan: round down, then solve again for what is left."""

import numpy as np

from thdpack.packing.planner.best_fit import best_fit
from thdpack.packing.planner.bounds import counting_bound
from thdpack.packing.planner.exact_fill import exact_fill
from thdpack.packing.planner.histogram import Assignment, Histogram, count_packs
from thdpack.packing.planner.patterns import Patterns, assign, count_patterns, left_by
from thdpack.packing.planner.reduction import certain_packs
from thdpack.packing.planner.simplex import relax

_MOST_SIZES = 512
_MOST_CELLS = 2**18  # sizes times capacity: the knapsack's largest table
_COARSE_CAPACITY = 256
_WORK_A_SIZE = 500_000  # with less, the simplex method would hardly start
_FILL_WORK = 100_000


def by_programme(histogram: Histogram, to_beat: int, work: int) -> tuple[Assignment | None, int]:
    """A plan of fewer than `to_beat` packs if one is found, and a lower bound."""
    certain = certain_packs(histogram)
    rest, settled = left_by(certain, histogram), count_patterns(certain)
    if not len(rest.sizes):
        return assign(certain, histogram) if settled < to_beat else None, settled
    if len(rest.sizes) <= _MOST_SIZES and len(rest.sizes) * rest.capacity <= _MOST_CELLS:
        found, bound = _dive(rest, to_beat - settled, work)
    else:  # the bound of sizes that were rounded up says nothing of the true ones
        found, bound = _dive(_coarsen(rest), to_beat - settled, work)[0], counting_bound(rest)
    return None if found is None else assign(certain, histogram, lambda _: found), settled + bound


def _coarsen(histogram: Histogram) -> Histogram:
    """Sizes rounded up to a wider unit. Ranks are kept, so its plans are plans of the original."""
    unit = -(-histogram.capacity // _COARSE_CAPACITY)
    capacity = histogram.capacity // unit
    counts = np.zeros(capacity + 1, np.int64)
    np.add.at(counts, np.minimum(-(-histogram.sizes // unit), capacity), histogram.counts)
    return Histogram.of(np.arange(capacity, -1, -1), counts[::-1], capacity, histogram.limit)


def _dive(histogram: Histogram, to_beat: int, work: int) -> tuple[Assignment | None, int]:
    bound = counting_bound(histogram)
    fixed: Patterns = []
    best: Patterns | None = None
    rest = histogram
    while len(rest.sizes) and bound < to_beat and work > _WORK_A_SIZE * len(rest.sizes):
        enough = to_beat - count_patterns(fixed)
        relaxed = relax(rest, exact_fill(rest, _FILL_WORK), enough=enough, work=work)
        work -= relaxed.work
        if not fixed:
            bound = max(bound, relaxed.lower_bound)
        if relaxed.lower_bound >= enough or not relaxed.patterns:
            break
        fixed, rest = fixed + relaxed.patterns, left_by(relaxed.patterns, rest)
        for ending in ([], exact_fill(rest, _FILL_WORK)) if len(rest.sizes) else ([],):
            if (packs := count_patterns(fixed) + _packs_with(ending, rest)) < to_beat:
                best, to_beat = fixed + ending, packs
    return None if best is None else assign(best, histogram), bound


def _packs_with(patterns: Patterns, histogram: Histogram) -> int:
    rest = left_by(patterns, histogram)
    return count_patterns(patterns) + (count_packs(best_fit(rest)) if len(rest.sizes) else 0)
