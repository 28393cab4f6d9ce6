"""Try the methods, cheapest first, until one meets the lower bound; keep the best.

Effort is bounded in steps, never in time, so the result is the same on every machine.
"""

from dataclasses import dataclass

from thdpack.packing.planner.best_fit import best_fit
from thdpack.packing.planner.bounds import counting_bound
from thdpack.packing.planner.exact_fill import exact_fill
from thdpack.packing.planner.histogram import Assignment, Histogram, count_packs
from thdpack.packing.planner.patterns import assign
from thdpack.packing.planner.programme import by_programme
from thdpack.packing.planner.spread import deal_all, is_more_even, spread

_FILL_WORK = 500_000
_TOP_UP_WORK = 1_000_000  # enough for a full partition of a build in 32K packs
_MOST_DEALS = 10
_DEAL_WORK = 12_000_000  # documents dealt
_FEWEST_TO_SPREAD = 4  # documents a pack; with fewer, the fit alone decides who goes where


@dataclass(kw_only=True)
class Solution:
    """The best plan so far."""

    assignment: Assignment
    packs: int
    method: str
    lower_bound: int

    @property
    def gap(self) -> int:
        return self.packs - self.lower_bound

    def offer(self, assignment: Assignment | None, method: str) -> None:
        if assignment is not None and (packs := count_packs(assignment)) < self.packs:
            self.assignment, self.packs, self.method = assignment, packs, method


def solve(histogram: Histogram) -> Solution:
    best = _first_solution(histogram)
    if best.gap:
        patterns = exact_fill(histogram, _FILL_WORK + histogram.documents)
        best.offer(assign(patterns, histogram), "exact fill")
    if best.gap and histogram.limit is not None:
        _bisect_deals(histogram, best)
    if best.gap:
        found, bound = by_programme(histogram, best.packs, _programme_work(histogram, best.gap))
        best.offer(found, "linear programme")
        best.lower_bound = max(best.lower_bound, bound)
    if best.method != "dealt":
        _spread_long_documents(histogram, best)
    assert best.gap >= 0
    return best


def _first_solution(histogram: Histogram) -> Solution:
    assignment = best_fit(histogram)
    packs, bound = count_packs(assignment), counting_bound(histogram)
    return Solution(assignment=assignment, packs=packs, method="best fit", lower_bound=bound)


def _bisect_deals(histogram: Histogram, best: Solution) -> None:
    """Under a limit, long and short documents must mix: find the fewest packs to deal them over."""
    packs, too_few = best.lower_bound, best.lower_bound - 1
    for _ in range(min(_MOST_DEALS, 1 + _DEAL_WORK // histogram.documents)):
        best.offer(deal_all(histogram, packs), "dealt")
        if best.packs > packs:
            too_few = packs
        packs = (too_few + best.packs) // 2
        if packs <= too_few:
            break
    if 0 < best.gap <= best.packs // 100:  # near enough for the ragged ends to be the whole loss
        best.offer(spread(histogram, best.lower_bound, _top_up_work(histogram)), "dealt")


def _top_up_work(histogram: Histogram) -> int:
    return _TOP_UP_WORK + histogram.documents // 8


def _programme_work(histogram: Histogram, gap: int) -> int:
    """In proportion to the packs that could be saved, and to what the documents cost anyway."""
    return min(20_000_000 + 5_000_000 * gap, 1_000_000_000) + 100 * histogram.documents


def _spread_long_documents(histogram: Histogram, best: Solution) -> None:
    full = int(histogram.counts[0]) if histogram.sizes[0] == histogram.capacity else 0
    shared = best.packs - full
    if shared < 2 or histogram.documents - full < _FEWEST_TO_SPREAD * shared:
        return
    found = spread(histogram, best.packs, _top_up_work(histogram))
    if found is not None and (
        count_packs(found) < best.packs or is_more_even(found, best.assignment, histogram)
    ):
        best.assignment, best.packs = found, count_packs(found)
        best.method += ", spread"
