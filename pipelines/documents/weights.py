"""Weights: the floats that multiply the targets' losses, from the numbers that a row gives.

Weights that cover the same text multiply. Where they stand in for a loss mask, 0 is no target.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.pipelines.rows import RowError

NEGATIVE_REMEDY = "To carry a signed number, such as an advantage, give --keep-fields."

Span = tuple[int, int]  # the start and stop of some characters of a text
WeightedSpan = tuple[int, int, float]
Weights = NDArray[np.float64]  # one for each span; such spans are in order and do not overlap

_LEAST, _MOST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def check_range(weights: Any) -> None:
    """Refuse a weight that as a float32 would be infinite, or 0 and so no target."""
    given = np.asarray(weights, np.float64)
    if len(unfit := given[~((given >= _LEAST) & (given <= _MOST)) & (given != 0)]):
        raise RowError(
            "bad_weight",
            f"A weight comes to {unfit[0]:g}, which float32 cannot hold. Give 0, or a number "
            f"from {_LEAST:.1e} to {_MOST:.1e}.",
        )


def weigh(targets: list[Span], weighted: Iterable[WeightedSpan]) -> tuple[list[Span], Weights]:
    """The targets cut into spans of one weight each, in order and apart, and those weights."""
    factors = np.zeros(max((stop for _, stop in targets), default=0) + 2)  # one for each character
    for start, stop in targets:
        factors[start + 1 : stop + 1] = 1
    for start, stop, weight in weighted:
        with np.errstate(over="ignore"):
            factors[start + 1 : stop + 1] *= weight
    edges = np.flatnonzero(factors[1:] != factors[:-1])
    weights = factors[edges[:-1] + 1]
    spans = np.column_stack([edges[:-1], edges[1:]])[weights != 0]
    check_range(weights)
    return list(map(tuple, spans.tolist())), weights[weights != 0]
