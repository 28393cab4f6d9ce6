"""Rows that need no chat template: plain text, and prompts with their completions.

Each becomes the tokenizer's ids with its own special tokens, and ends in one EOS.
"""

import numpy as np
from numpy.typing import NDArray

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.encoded import SPELLS_CONTROL_TOKEN, Encoded
from thdpack.pipelines.documents.fields import DetectedFormat
from thdpack.pipelines.documents.masks import Mask, encode_with_masks
from thdpack.pipelines.documents.messages.account import Account
from thdpack.pipelines.documents.messages.loss_flags import read_flag
from thdpack.pipelines.documents.messages.pairs import Pair, read_pair, read_sides
from thdpack.pipelines.documents.tokenizer.engine import Engine, Lengths
from thdpack.pipelines.documents.tokenizer.reference import Ids
from thdpack.pipelines.remarks import Remarks
from thdpack.pipelines.rows import Row, RowError

_EMPTY = Pair("", [])


class TextFrame:
    """The special tokens that go around a text: the tokenizer's own, and then EOS.

    A text that already starts or ends with one of them, such as `<s>Hello</s>`, gets it only once.
    """

    def __init__(self, engine: Engine) -> None:
        eos = engine.spec.eos_id
        self._before: list[int] = []
        after: list[int] = []
        control = [eos]
        if not engine.spec.is_bytes:
            reference = engine.loaded.reference
            self._before, after = reference.frame
            unknown = engine.spec.special_tokens.get("unk_token")
            control += [
                id_
                for id_, token in reference.added.items()
                if token.special and token.content != unknown
            ]
        self._after = after if after[-1:] == [eos] else [*after, eos]
        self._control = np.array(control, np.uint32)

    def wrap(
        self, ids: Ids, lengths: Lengths, loss_mask: Mask | None = None
    ) -> tuple[Ids, Lengths, Mask | None]:
        """Add the special tokens that each document lacks. An empty document stays empty.

        In a `loss_mask`, those added after a text are targets, and those added before it are not.
        """
        if not len(ids):
            return ids, lengths, loss_mask
        frame = np.array([*self._before, *self._after], np.uint32)
        is_after = np.arange(len(frame)) >= len(self._before)
        places, missing = self._find_missing(ids, lengths)
        documents, columns = missing.nonzero()
        places = places[documents, columns]
        if loss_mask is not None:
            loss_mask = np.insert(loss_mask, places, is_after[columns])
        return np.insert(ids, places, frame[columns]), lengths + missing.sum(axis=1), loss_mask

    def _find_missing(self, ids: Ids, lengths: Lengths) -> tuple[NDArray[np.int64], Mask]:
        """Where each special token belongs in `ids`, and whether it is missing there.

        Both arrays are [documents, special tokens]. The search works inwards from a text's ends.
        """
        stops = lengths.cumsum()
        starts = stops - lengths
        places: list[NDArray[np.int64]] = []
        spelled: list[Mask] = []
        for id_ in self._before:
            places.append(starts)
            spelled.append((starts < stops) & (ids.take(starts, mode="clip") == id_))
            starts = starts + spelled[-1]
        middle = len(self._before)
        for id_ in reversed(self._after):
            places.insert(middle, stops)
            spelled.insert(middle, (starts < stops) & (ids[stops - 1] == id_))
            stops = stops - spelled[middle]
        return np.column_stack(places), ~np.column_stack(spelled) & (lengths > 0)[:, None]

    def note_control_tokens(self, ids: Ids, lengths: Lengths, remarks: Remarks) -> None:
        """Note the documents whose text spells a special token. Call this before `wrap`."""
        low, high = self._control.min(), self._control.max()
        if not len(ids) or ids.max() < low or ids.min() > high:
            return
        near = np.flatnonzero((ids >= low) & (ids <= high))
        places = near[np.isin(ids[near], self._control)]
        for row in set(np.searchsorted(np.cumsum(lengths), places, side="right").tolist()):
            remarks.notes.add(SPELLS_CONTROL_TOKEN, row)


class TextEncoder:
    """Encodes the text in one field. Every token is a target, with any weight of its row."""

    def __init__(self, row_format: DetectedFormat, engine: Engine) -> None:
        self._format, self._field = row_format, row_format.fields[0]
        self._engine = engine
        self._frame = TextFrame(engine)

    def encode(self, rows: list[Row]) -> Encoded:
        errors: dict[int, RowError] = {}
        remarks = Remarks()
        texts = [row.get(self._field) for row in rows]
        checked = [
            text if type(text) is str else self._checked(rows, number, errors)
            for number, text in enumerate(texts)
        ]
        try:
            ids, lengths = self._tokenize(checked)
        except (RowError, UnicodeEncodeError, TypeError):  # the last two for a lone surrogate
            checked = [self._checked(rows, number, errors) for number in range(len(rows))]
            ids, lengths = self._tokenize(checked)
        self._frame.note_control_tokens(ids, lengths, remarks)
        ids, lengths, _ = self._frame.wrap(ids, lengths)
        encoded = Encoded(ids=ids, lengths=lengths, errors=errors, remarks=remarks)
        name = self._format.loss_field
        return self._weighted(encoded, rows, name) if name else encoded

    def _weighted(self, encoded: Encoded, rows: list[Row], name: str) -> Encoded:
        """The documents with the weights in their rows' field `name`."""
        weights, errors, account = np.ones(len(rows)), {}, Account(self._format)
        for number, row in enumerate(rows):
            try:
                flag = read_flag(name, fields.optional(row, name), account)
            except RowError as error:
                errors[number] = error
            else:
                weights[number] = 1 if flag is None else flag
                encoded.remarks.notes.add("row_switched_off", number, flag is False)
        return encoded.with_targets(weights.repeat(encoded.lengths)).rejecting(errors)

    def _checked(self, rows: list[Row], number: int, errors: dict[int, RowError]) -> str:
        """A row's text. For a bad row, record its error and give an empty text."""
        try:
            text = fields.string(rows[number], self._field)
            fields.utf8(text)
            if not self._engine.spec.is_bytes:
                self._engine.check_breaks(text)
        except RowError as error:
            errors[number] = error
            return ""
        return text

    def _tokenize(self, texts: list[str]) -> tuple[Ids, Lengths]:
        if not self._engine.spec.is_bytes:
            return self._engine.encode(texts)
        self._engine.record_use("bytes")
        encoded = [text.encode() for text in texts]
        ids = np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint32)
        return ids, np.array([len(data) for data in encoded], np.int64)


class PairEncoder:
    """Encodes a prompt and its completion as one text. The completion and EOS are the targets.

    A preference row gives three documents, which `preference_pairs` makes a pair of.
    """

    def __init__(self, row_format: DetectedFormat, engine: Engine) -> None:
        self._format, self._engine = row_format, engine
        self._read = read_sides if row_format.preference else read_pair
        self._frame = TextFrame(engine)

    def encode(self, rows: list[Row]) -> Encoded:
        errors, remarks = {}, Remarks()
        pairs, counts = list[Pair](), list[int]()
        for number, row in enumerate(rows):
            try:
                own, account = self._read(row, self._format)
                for pair in own:
                    fields.utf8(pair.text)
                    self._engine.check_breaks(pair.text)
            except RowError as error:
                errors[number], own = error, [_EMPTY]
            else:
                for code in account.notes:
                    remarks.notes.add(code, number)
                for path in account.ignored_once():
                    remarks.ignored.add(path, number)
            pairs += own
            counts.append(len(own))
        ids, masks, lengths = encode_with_masks(
            self._engine,
            [(pair.text, pair.completion) for pair in pairs],
            {at: pair.weights for at, pair in enumerate(pairs) if pair.weights is not None},
        )
        documents_per_row = np.array(counts, np.int64)
        by_row = np.add.reduceat(lengths, documents_per_row.cumsum() - documents_per_row)
        self._frame.note_control_tokens(ids, by_row, remarks)
        ids, lengths, in_completion = self._frame.wrap(ids, lengths, masks)
        assert in_completion is not None
        return Encoded(
            ids=ids,
            lengths=lengths,
            documents_per_row=documents_per_row if len(pairs) > len(rows) else None,
            errors=errors,
            remarks=remarks,
        ).with_targets(_targets(pairs, in_completion, lengths))


def _targets(pairs: list[Pair], in_completion: Mask, lengths: Lengths) -> Mask:
    """The loss mask of these pairs, or their weights if any has some."""
    flags = np.array([(p.trains_prompt, p.trains_completion, p.trains_eos) for p in pairs])
    prompt, completion, eos = flags.reshape(-1, 3).T
    targets: Mask = np.where(
        in_completion, in_completion * completion.repeat(lengths), prompt.repeat(lengths)
    )
    differs = (lengths > 0) & (eos != 1)
    targets[lengths.cumsum()[differs] - 1] = eos[differs]
    return targets
