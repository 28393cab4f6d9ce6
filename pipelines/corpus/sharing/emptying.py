"""Emptying packs: move the units of the emptiest pack into the room that others have left.

The planner keeps each tree whole, so large trees leave large gaps. Here a tree comes apart to fill
them. A unit costs a pack only what it does not share with the documents there.
"""

import heapq
from bisect import bisect_left
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import chain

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


@dataclass(kw_only=True)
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
        self._alignment, self._most_tokens = (
            layout.alignment,
            most_document_tokens(layout.pack_size),
        )
        self._most_slots = layout.document_limit or layout.pack_size
        self._by_pack = np.argsort(pack, kind="stable")
        self._offsets = running_sum(np.bincount(pack))
        self._changed: dict[int, _Pack] = {}
        self._left = set(range(len(loads.positions)))
        # Heaps of (positions, pack): those to empty, and those to fill.
        self._sources = sorted((used, n) for n, used in enumerate(loads.positions.tolist()))
        self._targets = self._sources.copy()

    def run(self, fewest: int) -> Ints:
        """Each document's pack, once no more can be emptied or only `fewest` are left."""
        failures = 0
        while len(self._left) > fewest and failures <= _MOST_FAILURES:
            if (source := self._pop_emptiest(self._sources)) is None:
                break
            failures += -1 if self._empty(source) else 1
        return self._pack

    def _empty(self, source: int) -> bool:
        """Move all of a pack's units to others, or none."""
        units: dict[int, list[int]] = {}
        for document in self._copy_of(source).documents:
            units.setdefault(int(self._unit[document]), []).append(document)
        trial: dict[int, _Pack] = {}  # copies of the packs that were tried
        moves: dict[int, list[int]] = {source: []}  # the documents that each has taken
        roomiest, last = list[int](), source
        for members in units.values():
            for target in chain([last], self._related(members[0]), self._roomiest(roomiest, moves)):
                if target not in trial:
                    trial[target] = self._copy_of(target)
                if target != source and self._add(trial[target], members):
                    moves.setdefault(last := target, []).extend(members)
                    break
            else:
                moves = {}
                break
        if moves:
            self._left.remove(source)
        for target, documents in moves.items():
            self._changed[target], self._pack[documents] = trial[target], target
        for target in roomiest:
            heapq.heappush(self._targets, (self._positions(target), target))
        return bool(moves)

    def _related(self, document: int) -> Iterator[int]:
        """The packs of a document's neighbours in its family, which hold much of its prefix."""
        near = slice(max(0, document - _NEIGHBOURS), document + _NEIGHBOURS + 1)
        related = self._pack[near][self._family[near] == self._family[document]]
        yield from dict.fromkeys(related.tolist())

    def _roomiest(self, popped: list[int], used: Container[int]) -> Iterator[int]:
        """The packs in `popped`, which grows until a few of them are not yet `used`."""
        while sum(target not in used for target in popped) < _ROOMIEST:
            if (target := self._pop_emptiest(self._targets)) is None:
                break
            popped.append(target)
        yield from popped

    def _pop_emptiest(self, heap: list[tuple[int, int]]) -> int | None:
        while heap:
            positions, number = heapq.heappop(heap)
            if number in self._left:
                if positions == self._positions(number):
                    return number
                heapq.heappush(heap, (self._positions(number), number))  # it has grown
        return None

    def _positions(self, number: int) -> int:
        changed = self._changed.get(number)
        return changed.positions if changed else int(self._loads.positions[number])

    def _copy_of(self, number: int) -> _Pack:
        if changed := self._changed.get(number):
            return replace(changed, documents=changed.documents.copy())
        return _Pack(
            documents=self._by_pack[self._offsets[number] : self._offsets[number + 1]].tolist(),
            positions=int(self._loads.positions[number]),
            slots=int(self._loads.slots[number]),
            tokens=int(self._loads.tokens[number]),
        )

    def _add(self, pack: _Pack, members: list[int]) -> bool:
        """Add these documents to the pack, if they are sure to fit."""
        positions, slots, tokens = pack.positions, pack.slots, pack.tokens
        for document in members:
            at, length = bisect_left(pack.documents, document), int(self._lengths[document])
            beside = pack.documents[max(0, at - 1) : at + 1]
            shared = max(self._common_prefix(*sorted((document, other))) for other in beside)
            added = length - shared + (0 < shared < length)
            positions += -(-added // self._alignment) * self._alignment
            slots, tokens = slots + (not shared), tokens + length
            pack.documents.insert(at, document)
        too_many = slots > self._most_slots or tokens > self._most_tokens
        if too_many or positions > self._layout.pack_size:
            for document in members:
                del pack.documents[bisect_left(pack.documents, document)]
            return False
        pack.positions, pack.slots, pack.tokens = positions, slots, tokens
        return True

    def _common_prefix(self, first: int, last: int) -> int:
        if self._family[first] != self._family[last]:
            return 0
        return int(self._common[first + 1 : last + 1].min())
