"""Loss masks, made from spans of characters. A token is a target if any of its text is in a span.

That needs each token's offsets in the text, which the fast engine does not give. They follow from
the tokens' sizes in bytes, if those add up to the text's size and each token's first byte is then
in its place. Any other text, such as one that a normalizer changed, goes to the reference engine.

If the spans have weights, a mask holds floats: 0, or the weight of a token's last target character.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from thdpack.pipelines.documents.tokenizer.engine import Engine, Lengths
from thdpack.pipelines.documents.tokenizer.reference import Ids, ReferenceEngine
from thdpack.pipelines.documents.weights import Span as Span
from thdpack.pipelines.documents.weights import Weights as Weights

Mask = NDArray[Any]  # booleans, or weights


class Masked(NamedTuple):
    """Documents' ids and loss masks, end to end, and their lengths."""

    ids: Ids
    mask: Mask
    lengths: Lengths

    @classmethod
    def empty(cls, documents: int) -> Self:
        return cls(np.empty(0, np.uint32), np.empty(0, np.bool_), np.zeros(documents, np.int64))

    def replacing(self, documents: Mapping[int, tuple[Ids, Mask]]) -> "Masked":
        """A copy in which the documents with these numbers are other ones."""
        if not documents:
            return self
        bounds, lengths = _bounds(self.lengths), self.lengths.copy()
        parts, kept_from = [], 0
        for number, document in sorted(documents.items()):
            kept = slice(kept_from, bounds[number])
            parts += [(self.ids[kept], self.mask[kept]), document]
            kept_from, lengths[number] = bounds[number + 1], len(document[0])
        ids, masks = zip(*parts, (self.ids[kept_from:], self.mask[kept_from:]), strict=True)
        return Masked(np.concatenate(ids), np.concatenate(masks), lengths)


def encode_with_masks(
    engine: Engine,
    texts: list[tuple[str, list[Span]]],
    weights: Mapping[int, Weights] | None = None,
) -> Masked:
    """The texts' ids and loss masks. No special token, such as BOS, is added.

    `weights` are those of the spans of the texts with these numbers.
    """
    if not weights:
        return _encode(engine, texts, None)
    weighted = _encode(engine, [texts[number] for number in weights], list(weights.values()))
    cuts = weighted.lengths.cumsum()[:-1]
    documents = zip(np.split(weighted.ids, cuts), np.split(weighted.mask, cuts), strict=True)
    others = [("", []) if number in weights else text for number, text in enumerate(texts)]
    return _encode(engine, others, None).replacing(dict(zip(weights, documents, strict=True)))


def _encode(
    engine: Engine, texts: list[tuple[str, list[Span]]], weights: list[Weights] | None
) -> Masked:
    if texts and engine.has_fast():
        masked, unsure = _by_sizes(engine, texts, weights)
    else:
        masked, unsure = Masked.empty(len(texts)), list(range(len(texts)))
    if unsure:
        engine.record_use("tokenizers")
    return masked.replacing(
        {
            number: mask_by_offsets(
                engine.loaded.reference, *texts[number], weights[number] if weights else None
            )
            for number in unsure
        }
    )


def mask_by_offsets(
    reference: ReferenceEngine, text: str, spans: list[Span], weights: Weights | None = None
) -> tuple[Ids, Mask]:
    """A text's ids and loss mask, from the offsets that the reference engine gives."""
    ids, offsets = reference.encode_with_offsets(text)
    places = offsets[:, 0], offsets[:, 1], np.array(spans, np.int64).reshape(-1, 2)
    return ids, _overlapping(*places) if weights is None else _weighted(*places, weights)


def without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """What is left of the spans once the holes are cut out. Either may be in any order."""
    if not holes:
        return spans
    covered = np.zeros(max((stop for _, stop in spans), default=0) + 2, np.bool_)
    for each, value in ((spans, True), (holes, False)):
        for start, stop in each:
            covered[start + 1 : stop + 1] = value
    edges = np.flatnonzero(covered[1:] != covered[:-1]).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _by_sizes(
    engine: Engine, texts: list[tuple[str, list[Span]]], weights: list[Weights] | None
) -> tuple[Masked, list[int]]:
    """All texts at once, and the numbers of those whose tokens do not spell them."""
    ids, lengths = engine.encode([text for text, _ in texts])
    sizes, firsts = engine.loaded.token_bytes.sizes_and_firsts(ids)
    offsets, bounds = _bounds(sizes), _bounds(lengths)  # of each token's bytes, each text's tokens
    spelled = np.diff(offsets[bounds])

    encoded = [text.encode() for text, _ in texts]
    added = spelled - np.fromiter(map(len, encoded), np.int64)
    for number in np.flatnonzero(added).tolist():  # some tokenizers put a space before a text
        size = spelled[number]
        encoded[number] = encoded[number].rjust(size)[:size]
    all_bytes = np.frombuffer(b"".join([*encoded, b"\0"]), np.uint8)
    misplaced = np.flatnonzero(all_bytes.take(offsets[:-1]) != firsts)
    unsure = (added < 0) | (added > 1)
    unsure[bounds.searchsorted(misplaced, "right") - 1] = True

    in_bytes = [spans if text.isascii() else _in_bytes(text, spans) for text, spans in texts]
    edges = np.fromiter(chain.from_iterable(chain.from_iterable(in_bytes)), np.int64).reshape(-1, 2)
    owners = np.arange(len(texts)).repeat(list(map(len, in_bytes)))
    edges += (offsets[bounds[:-1]] + added)[owners, None]
    sure = ~unsure[owners]
    places = offsets[:-1], offsets[1:], edges[sure]
    mask = _weighted(*places, np.concatenate(weights)[sure]) if weights else _overlapping(*places)
    return Masked(ids, mask, lengths), np.flatnonzero(unsure).tolist()


def _bounds(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each of these starts if they lie end to end, and then where the last stops."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def _overlapping(
    starts: NDArray[np.int64], stops: NDArray[np.int64], spans: NDArray[np.int64]
) -> Mask:
    """Which of the tokens with these starts and stops overlap one of the spans, int64[spans, 2]."""
    spans = spans[spans[:, 0] < spans[:, 1]]
    spans = spans[spans[:, 0].argsort()]
    firsts, ends = stops.searchsorted(spans[:, 0], "right"), starts.searchsorted(spans[:, 1])
    edges = np.maximum.accumulate(np.column_stack([firsts, ends]).ravel())  # spans may overlap
    runs = np.diff(edges, prepend=0, append=len(starts))  # of other tokens and of targets, in turn
    is_target: Mask = np.arange(len(runs)) % 2 == 1
    return is_target.repeat(runs)


def _weighted(
    starts: NDArray[np.int64], stops: NDArray[np.int64], spans: NDArray[np.int64], weights: Weights
) -> Mask:
    """For each token, the weight of the last span that it overlaps, or 0."""
    begun = spans[:, 0].searchsorted(stops)  # how many spans start before the token stops
    overlaps = np.append(0, spans[:, 1])[begun] > starts
    return np.append(0.0, weights)[begun * overlaps]


def _in_bytes(text: str, spans: list[Span]) -> list[Span]:
    """The same spans, counted in bytes of UTF-8 instead of characters."""
    at = {0: 0}
    last = 0
    for place in sorted(place for span in spans for place in span):
        at[place] = at[last] + len(text[last:place].encode())
        last = place
    return [(at[start], at[stop]) for start, stop in spans]
