"""Try the methods, cheapest first, and keep the best."""

from dataclasses import dataclass

from thdpack.packing.planner.best_fit import best_fit
from thdpack.packing.planner.bounds import counting_bound
from thdpack.packing.planner.histogram import Assignment, Histogram


@dataclass(frozen=True, kw_only=True)
class Solution:
    assignment: Assignment
    lower_bound: int
    method: str


def solve(histogram: Histogram) -> Solution:
    return Solution(
        assignment=best_fit(histogram), lower_bound=counting_bound(histogram), method="best fit"
    )
