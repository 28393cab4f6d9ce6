"""Turn weights, repeats and a token budget into a rule for each source.

A fraction of a source is the documents whose seeded lot is below a threshold. Two rounds of
counting find the threshold, so the tokens taken fall short of those wanted by under a document.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.build.job import Job
from thdpack.pipelines.build.settings import Ingredient
from thdpack.pipelines.stages.census import BUCKETS, CensusTask
from thdpack.pipelines.stages.pool import Pool
from thdpack.pipelines.stages.selection import LOTS, Selection


def wanted_tokens(
    ingredients: Sequence[Ingredient], available: Sequence[int], budget: int | None
) -> list[int]:
    """Repeated sources take their tokens first, and weighted ones share the rest of the budget.

    Without a budget they share as many tokens as they have between them. Without weights, a budget
    only scales down.
    """
    fixed = [
        0 if i.weight else int(n * (i.repeat or 1))
        for i, n in zip(ingredients, available, strict=True)
    ]
    weights = sum(ingredient.weight or 0 for ingredient in ingredients)
    if not weights:
        over = budget is not None and sum(fixed) > budget
        return [tokens * budget // sum(fixed) for tokens in fixed] if over and budget else fixed
    weighted = [(i, n) for i, n in zip(ingredients, available, strict=True) if i.weight]
    for ingredient, tokens in weighted:
        if not tokens:
            raise ThdpackError(
                f"{ingredient.name} has a weight but no usable document. Check its rows and "
                "--pack-size, or take it out of the recipe."
            )
    rest = sum(tokens for _, tokens in weighted) if budget is None else budget - sum(fixed)
    if rest <= 0:
        raise ThdpackError(
            f"The repeated sources take {sum(fixed)} tokens, which leaves none of the budget of "
            f"{budget} for the weighted ones. Raise `tokens`, or lower a `repeat`."
        )
    shares = (int(rest * (ingredient.weight or 0) / weights) for ingredient in ingredients)
    return [own + share for own, share in zip(fixed, shares, strict=True)]


class Mixer:
    """`owners[s]` is the ingredient that source s came from."""

    def __init__(
        self, job: Job, name: str, ingredients: Sequence[Ingredient], owners: Sequence[int]
    ) -> None:
        self._job, self._name, self._ingredients, self._owners = job, name, ingredients, owners

    def mix(
        self, selection: Selection, pools: Sequence[Pool], budget: int | None
    ) -> tuple[Selection, list[float | None]]:
        """The selection with its amounts set, and the share of tokens asked of each source."""
        repeats = [ingredient.repeat or 1 for ingredient in self._ingredients]
        if (
            budget is None
            and not any(i.weight for i in self._ingredients)
            and not any(r % 1 for r in repeats)
        ):
            amounts = [(int(repeat), 0) for repeat in repeats]
            return self._with(selection, amounts), [None] * len(self._owners)
        by_source = self._count(selection, pools, [0] * len(repeats), LOTS // BUCKETS)
        coarse = self._by_ingredient(by_source)
        available = coarse.sum(axis=1).tolist()
        wanted = wanted_tokens(self._ingredients, available, budget)
        copies, rests = np.divmod(wanted, np.maximum(available, 1))
        buckets, rests = _fill(coarse, rests)
        firsts = (buckets * (LOTS // BUCKETS)).tolist()
        lots, _ = _fill(self._by_ingredient(self._count(selection, pools, firsts, 1)), rests)
        amounts = [
            (int(copies[i]), firsts[i] + int(lots[i]) if wanted[i] % max(available[i], 1) else 0)
            for i in range(len(wanted))
        ]
        shares: list[float | None] = [
            wanted[i] / max(sum(wanted), 1) * int(own.sum()) / max(available[i], 1)
            for i, own in zip(self._owners, by_source, strict=True)
        ]
        return self._with(selection, amounts), shares

    def _with(self, selection: Selection, amounts: Sequence[tuple[int, int]]) -> Selection:
        rules = [
            replace(rule, copies=amounts[owner][0], extra_below=amounts[owner][1])
            for rule, owner in zip(selection.rules, self._owners, strict=True)
        ]
        return replace(selection, rules=rules)

    def _count(
        self, selection: Selection, pools: Sequence[Pool], firsts: list[int], bucket_lots: int
    ) -> NDArray[np.int64]:
        tasks = [
            CensusTask(
                scratch=self._job.scratch,
                name=f"{self._name}.census-{bucket_lots}-{number}",
                weight=pool.words,
                pool=pool,
                selection=selection,
                first_lots=[firsts[owner] for owner in self._owners],
                bucket_lots=bucket_lots,
            )
            for number, pool in enumerate(pools)
        ]
        tokens = np.zeros((len(self._owners), BUCKETS), dtype=np.int64)
        for _, census in self._job.results("Mixing", tasks, "tokens"):
            for source, counts in census.tokens.items():
                tokens[int(source)] += counts
        return tokens

    def _by_ingredient(self, by_source: NDArray[np.int64]) -> NDArray[np.int64]:
        tokens = np.zeros((len(self._ingredients), BUCKETS), dtype=np.int64)
        np.add.at(tokens, list(self._owners), by_source)
        return tokens


def _fill(
    tokens: NDArray[np.int64], wanted: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each row, how many leading buckets fit in the wanted tokens, and what is then left."""
    fits = np.cumsum(tokens, axis=1) <= wanted[:, None]
    return fits.sum(axis=1), wanted - (tokens * fits).sum(axis=1)
