"""Preference pairs that are already token ids, as TRL and LLaMA-Factory save them.

Beside a prompt's ids, each side is only its completion. Otherwise each side is whole. Its labels
then say what the targets are, and without labels the prompt is what both sides begin with.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.encoded import Document, Encoded
from thdpack.pipelines.documents.fields import DetectedFormat, PreferenceFields, plain_name
from thdpack.pipelines.documents.messages.preference import prompt_length
from thdpack.pipelines.documents.token_rows import TokenRowEncoder, holds_ids
from thdpack.pipelines.remarks import Remarks
from thdpack.pipelines.rows import Row, RowError

_PARTS = PreferenceFields._fields  # each goes in the braces of a name below
_IDS = ("{}_ids", "{}_input_ids", "input_ids_{}")
_BESIDE_IDS = {  # and the field of a row of token ids that each is read as
    "{}_labels": "labels",
    "{}_attention_mask": "attention_mask",
    "attention_mask_{}": "attention_mask",
}
OPTIONAL_PAIR_FIELDS = tuple(name.format(part) for part in _PARTS for name in _BESIDE_IDS)


def find_id_fields(sample: list[Row], left_out: Collection[str]) -> PreferenceFields | None:
    """The fields of the sample's pairs of token ids, if it has any."""

    def is_filled(name: str) -> bool:
        return name not in left_out and any(holds_ids(fields.optional(row, name)) for row in sample)

    for spelling in _IDS:
        prompt, chosen, rejected = map(spelling.format, _PARTS)
        if is_filled(chosen) and is_filled(rejected):
            has_prompt = is_filled(prompt) and not is_filled("chosen_labels")
            return PreferenceFields(prompt if has_prompt else None, chosen, rejected)
    return None


class TokenPairEncoder:
    """A row gives three documents, which `preference_pairs` makes a pair of."""

    def __init__(self, row_format: DetectedFormat, vocab_size: int | None) -> None:
        assert row_format.preference is not None
        self._names, self._read = row_format.preference, set(map(plain_name, row_format.fields))
        self._encoders = {
            name: TokenRowEncoder(
                replace(row_format, fields=(name, *_BESIDE_IDS.values())), vocab_size
            )
            for name in filter(None, self._names)
        }

    def encode(self, rows: list[Row]) -> Encoded:
        results: list[list[Document] | RowError] = []
        remarks = Remarks()
        for number, row in enumerate(rows):
            try:
                results.append(self._documents(row, number, remarks))
            except RowError as error:
                results.append(error)
        encoded = Encoded.join(results, remarks)
        if encoded.loss_mask is None:
            return encoded.with_targets(np.ones(len(encoded.ids), np.bool_))
        return encoded

    def _documents(self, row: Row, number: int, remarks: Remarks) -> list[Document]:
        sides = [self._part(row, part) for part in ("chosen", "rejected")]
        (chosen, _), (rejected, _) = sides
        if self._names.prompt is not None:
            prompt, _ = self._part(row, "prompt")
            if len(prompt) and all(np.array_equal(ids[: len(prompt)], prompt) for ids, _ in sides):
                raise RowError(
                    "bad_pair",
                    f"Both sides begin with {self._names.prompt!r}, but beside a prompt they must "
                    f"be completions. If they are whole, give --ignore-fields {self._names.prompt}",
                )
            sides = [_after(prompt, side) for side in sides]
        elif all(mask is not None for _, mask in sides):
            return [*sides, (chosen[:0], None)]
        else:
            prompt = chosen[: prompt_length(chosen.tolist(), rejected.tolist())]
        remarks.notes.add("pair_without_prompt", number, not len(prompt))
        return [*sides, (prompt, None)]

    def _part(self, row: Row, part: str) -> Document:
        """The prompt or a side, read as a row of token ids is."""
        name = getattr(self._names, part)
        own = {name: fields.required(row, name)}
        for spelling, meaning in _BESIDE_IDS.items():
            if (key := spelling.format(part)) in self._read and own.get(meaning) is None:
                own[meaning] = fields.optional(row, key)
        try:
            document = self._encoders[name].documents(own, 0, Remarks())
        except RowError as error:
            where = "" if name in error.message else f"Beside {name!r}, "
            raise RowError(error.reason, where + error.message) from None
        if isinstance(document, list):
            raise RowError("bad_pair", f"{name!r} holds several documents. Give each pair a row.")
        return document


def _after(prompt: NDArray[np.uint32], completion: Document) -> Document:
    ids, mask = completion
    return np.append(prompt, ids), None if mask is None else np.pad(mask, (len(prompt), 0))
