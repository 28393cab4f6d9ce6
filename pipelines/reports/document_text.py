"""A packed document as text: a caption that says where it came from, and its ids decoded."""

import functools
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.manifest import Manifest
from thdpack.packing.pack import Document, row_and_document
from thdpack.pipelines.wording import plural, row_name

Decode = Callable[[list[int]], str]

_CONTEXT = 8  # tokens; enough for a character or a word that began earlier
_PARTIAL_CHARACTER = "\ufffd"


class Captions:
    """Writes one line about a document: its place and size, its file and row, and its extras.

    `lines` has the line of some rows, by a file's name and the row's number in it from 0.
    """

    def __init__(
        self, manifest: Manifest, lines: Mapping[tuple[str, int], int] | None = None
    ) -> None:
        self._sources, self._lines = manifest.sources, lines or {}
        # A source may have 100,000 files and a page thousands of captions.
        self._first_rows = [
            [0, *accumulate(file.rows for file in source.files)] for source in manifest.sources
        ]

    def of(self, number: int, document: Document) -> str:
        origin = document.origin
        row, within_row = row_and_document(int(origin["row"]))
        name, row = self.locate(int(origin["source"]), row)
        where = row_name(row, within_row if document.group is None else 0)
        if line := self._lines.get((name, row)):
            where = where.replace(f"row {row + 1}", f"line {line}")
        where += "".join(f", {key} {origin[key]}" for key in ("piece", "copy") if origin[key])
        parts = [
            f"Document {number} at {int(document.positions[0]):,}: "
            f"{plural(len(document.input_ids), 'token')}, "
            f"{plural(int(document.loss_mask.sum()), 'target')}",
            f"{name}, {where}",
        ]
        if document.group is not None:
            parts.append(f"group {document.group}, member {within_row}")
        parts += (_kept_field(*field, document.loss_mask) for field in document.fields.items())
        return "; ".join(parts)

    def locate(self, number: int, row: int) -> tuple[str, int]:
        """From a row of a source to the name of its file and its row in that file."""
        source, first_rows = self._sources[number], self._first_rows[number]
        file = bisect_right(first_rows, row) - 1
        if not 0 <= file < len(source.files):
            return source.name, row
        return source.files[file].name, row - first_rows[file]


@functools.lru_cache(4)  # a step has many packs
def decoder_for(dataset: Dataset) -> Decode | None:
    """A function from ids to text, by the dataset's stored tokenizer; None if there is none."""
    record = dataset.manifest.tokenizer
    if record is None:
        return None
    if (text := dataset.tokenizer_json()) is None:
        return lambda ids: _decode_bytes(ids, record.eos_id)
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises no narrower kind
        raise ThdpackError(
            f"The tokenizer stored in {dataset.location} cannot be loaded: {error}. "
            "Pass --ids, or run: pip install --upgrade 'tokenizers<1'"
        ) from None

    def decode(ids: list[int]) -> str:
        runs = groupby(ids, lambda token: tokenizer.id_to_token(token) is not None)
        return "".join(
            tokenizer.decode(list(run), skip_special_tokens=False) if known else _named(list(run))
            for known, run in runs
        )

    return decode


def decode_span(decode: Decode, document: list[int], start: int, stop: int) -> str:
    """The text of `document[start:stop]`, decoded with the tokens before it as context.

    A character that is split over several tokens belongs to the last of them.
    """
    context = max(0, start - _CONTEXT)
    before = decode(document[context:start]).rstrip(_PARTIAL_CHARACTER)
    text = decode(document[context:stop])
    if stop < len(document):
        text = text.rstrip(_PARTIAL_CHARACTER)
    shared = next((i for i, (a, b) in enumerate(zip(before, text, strict=False)) if a != b), None)
    return text[len(before) if shared is None else shared :]


def _kept_field(name: str, value: Any, loss_mask: NDArray[np.bool_]) -> str:
    """A document field's value, or the range of a token field's over the targets."""
    values = np.atleast_1d(value[loss_mask] if np.ndim(value) else value)
    if not len(values := values[~np.isnan(values)]):
        return f"no {name}"
    low, high = values.min(), values.max()
    return f"{name} {low:g}" + (f" to {high:g}" if high > low else "")


def _decode_bytes(ids: list[int], eos_id: int | None) -> str:
    return "".join(
        bytes(run).decode(errors="replace") if is_byte else _named(list(run), eos_id)
        for is_byte, run in groupby(ids, lambda token: token < 256)
    )


def _named(ids: Sequence[int], eos_id: int | None = None) -> str:
    return "".join("<eos>" if token == eos_id else f"<id {token}>" for token in ids)
