"""Emptying packs: move the units of the emptiest pack into the room that others have left.

The planner keeps each tree whole, so large trees leave large gaps. Here a tree comes apart to fill
them. A unit costs a pack only what it does not share with the documents there.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from thdpack.packing.folding import most_document_tokens
from thdpack.packing.layout import Layout
from thdpack.packing.planner.histogram import Ints, running_sum

_MOST_FAILURES = 16  # beyond one for each pack that was emptied
_NEIGHBOURS = 8  # in the order of ids, on each side, whose packs are tried
_ROOMIEST = 4  # packs that are tried after those


@dataclass(frozen=True, kw_only=True)
class Loads:
    """What each pack holds."""

    positions: Ints  # with alignment padding
    slots: Ints
    tokens: Ints  # of its documents


@dataclass(frozen=True, kw_only=True)
class _Pack:
    documents: list[int]  # ascending
    positions: int
    slots: int
    tokens: int


class Emptier:
    """Documents are numbered in order of their ids, and each has `common` with the one before."""

    def __init__(
        self, lengths: Ints, common: Ints, unit: Ints, pack: Ints, loads: Loads, layout: Layout
    ) -> None:
        self._lengths, self._common, self._unit = lengths, common, unit
        self._family = np.cumsum(common == 0)
        self._pack, self._loads, self._layout = pack.copy(), loads, layout
        self._by_pack = np.argsort(pack, kind="stable")
        self._offsets = running_sum(np.bincount(pack))
        self._changed: dict[int, _Pack | None] = {}  # None once it is emptied
        self._queue = sorted((used, n) for n, used in enumerate(loads.positions.tolist()))

    def run(self, fewest: int) -> Ints:
        """Each document's pack, once no more can be emptied or only `fewest` are left."""
        packs, failures = len(self._queue), 0
        for _, number in list(self._queue):
            if packs <= fewest or failures > _MOST_FAILURES:
                break
            if self._empty(number):
                packs, failures = packs - 1, failures - 1
            else:
                failures += 1
        return self._pack

    def _empty(self, number: int) -> bool:
        source = self._get(number)
        assert source is not None
        units: dict[int, list[int]] = {}
        for document in source.documents:
            units.setdefault(int(self._unit[document]), []).append(document)
        trial: dict[int, _Pack | None] = {number: None}
        popped, target = list[tuple[int, int]](), number
        for members in units.values():
            for target in self._candidates(target, members[0], trial, popped):  # noqa: B020
                pack = trial[target] if target in trial else self._get(target)
                if pack and (filled := self._with(pack, members)):
                    trial[target] = filled
                    break
            else:
                for entry in popped:
                    heapq.heappush(self._queue, entry)
                return False
        self._changed |= trial
        for target in {*trial, *(target for _, target in popped)}:
            if pack := self._get(target):
                heapq.heappush(self._queue, (pack.positions, target))
                self._pack[pack.documents] = target
        return True

    def _candidates(
        self,
        last: int,
        document: int,
        trial: dict[int, "_Pack | None"],
        popped: list[tuple[int, int]],
    ) -> Iterator[int]:
        """The packs to try: the last one, those that have the same trunk, and the roomiest."""
        yield last
        near = slice(max(0, document - _NEIGHBOURS), document + _NEIGHBOURS + 1)
        related = self._pack[near][self._family[near] == self._family[document]]
        yield from dict.fromkeys(related.tolist())
        while self._queue and sum(target not in trial for _, target in popped) < _ROOMIEST:
            used, target = heapq.heappop(self._queue)
            if (pack := self._get(target)) and pack.positions == used:  # else the entry is stale
                popped.append((used, target))
        yield from (target for _, target in popped)

    def _get(self, number: int) -> _Pack | None:
        if number in self._changed:
            return self._changed[number]
        return _Pack(
            documents=self._by_pack[self._offsets[number] : self._offsets[number + 1]].tolist(),
            positions=int(self._loads.positions[number]),
            slots=int(self._loads.slots[number]),
            tokens=int(self._loads.tokens[number]),
        )

    def _with(self, pack: _Pack, members: list[int]) -> _Pack | None:
        """The pack with these documents too, if they are sure to fit."""
        layout, pack = self._layout, replace(pack, documents=pack.documents.copy())
        positions, slots, tokens = pack.positions, pack.slots, pack.tokens
        for document in members:
            at, length = bisect_left(pack.documents, document), int(self._lengths[document])
            beside = pack.documents[max(0, at - 1) : at + 1]
            shared = max(self._common_prefix(*sorted((document, other))) for other in beside)
            added = length - shared + (0 < shared < length)
            positions += -(-added // layout.alignment) * layout.alignment
            slots, tokens = slots + (not shared), tokens + length
            insort(pack.documents, document)
        fits = (
            positions <= layout.pack_size
            and slots <= (layout.document_limit or slots)
            and tokens <= most_document_tokens(layout.pack_size)
        )
        return replace(pack, positions=positions, slots=slots, tokens=tokens) if fits else None

    def _common_prefix(self, first: int, last: int) -> int:
        if self._family[first] != self._family[last]:
            return 0
        return int(self._common[first + 1 : last + 1].min())
