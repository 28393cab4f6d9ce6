"""Spans of characters to masks of tokens. A token is a target if any of its text is in a span.

The fast engine gives no offsets. But if a text's tokens, laid end to end, spell that very text,
their lengths are the offsets. Any other text, such as one that a normalizer changed, goes to the
reference.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from thdpack.pipelines.documents.tokenizer.engine import Engine
from thdpack.pipelines.documents.tokenizer.reference import Ids, Reference

Span = tuple[int, int]
Mask = NDArray[np.bool_]


def encode_with_masks(
    engine: Engine, texts: list[tuple[str, list[Span]]]
) -> Iterator[tuple[Ids, Mask]]:
    """Each text's ids, without the tokenizer's own special tokens, and its mask."""
    if not engine.has_fast():
        yield from (_by_reference(engine, text, spans) for text, spans in texts)
        return
    flat, lengths = engine.encode([text for text, _ in texts])
    pieces, widths = engine.loaded.pieces
    first = 0
    for (text, spans), length in zip(texts, lengths.tolist(), strict=True):
        ids = flat[first : first + length]
        first += length
        plain = text.isascii()
        spelled = "".join(pieces[ids].tolist())
        expected = text if plain else text.encode().decode("latin-1")
        if spelled == expected or spelled == " " + expected:  # some tokenizers add the space
            sizes = widths[ids]
            stops = sizes.cumsum() - (len(spelled) - len(expected))
            byte_spans = spans if plain else _in_bytes(text, spans)
            yield ids, _overlapping(stops - sizes, stops, byte_spans)
        else:
            yield _by_reference(engine, text, spans)


def mask_by_offsets(reference: Reference, text: str, spans: list[Span]) -> tuple[Ids, Mask]:
    ids, offsets = reference.encode_with_offsets(text)
    return ids, _overlapping(offsets[:, 0], offsets[:, 1], spans)


def _by_reference(engine: Engine, text: str, spans: list[Span]) -> tuple[Ids, Mask]:
    engine.ran("tokenizers")
    return mask_by_offsets(engine.loaded.reference, text, spans)


def _overlapping(starts: NDArray[np.int64], stops: NDArray[np.int64], spans: list[Span]) -> Mask:
    mask = np.zeros(len(starts), np.bool_)
    for start, stop in spans:
        if start < stop:
            mask[stops.searchsorted(start, "right") : starts.searchsorted(stop)] = True
    return mask


def _in_bytes(text: str, spans: list[Span]) -> list[Span]:
    at = {0: 0}
    last = 0
    for place in sorted(place for span in spans for place in span):
        at[place] = at[last] + len(text[last:place].encode())
        last = place
    return [(at[start], at[stop]) for start, stop in spans]
