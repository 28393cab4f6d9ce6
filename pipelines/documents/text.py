"""Text rows: the tokenizer's ids with its own special tokens, ending in one EOS."""

import numpy as np

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.encoded import SPELLS_CONTROL_TOKEN, Encoded
from thdpack.pipelines.documents.tokenizer.engine import Engine
from thdpack.pipelines.documents.tokenizer.fast import Lengths
from thdpack.pipelines.documents.tokenizer.reference import Ids
from thdpack.pipelines.rows import Row, RowError


class Framer:
    """Puts the special tokens around texts that no chat template has rendered."""

    def __init__(self, engine: Engine) -> None:
        self._eos = engine.spec.eos_id
        self.before: list[int] = []
        self._after: list[int] = []
        control = [self._eos]
        if engine.spec.json is not None:
            reference = engine.loaded.reference
            self.before, self._after = reference.frame
            unknown = engine.spec.special_tokens.get("unk_token")
            control += [
                id_
                for id_, token in reference.added.items()
                if token.special and token.content != unknown
            ]
        self._control = np.array(control, np.uint32)

    def frame(self, ids: Ids, lengths: Lengths) -> tuple[Ids, Lengths]:
        """Empty documents stay empty."""
        before = np.array(self.before, np.uint32)
        after = np.array(self._after, np.uint32)
        closed = np.array([*self._after, self._eos], np.uint32)
        parts = [ids[:0]]
        framed = []
        start = 0
        for length in lengths.tolist():
            if length:
                body = ids[start : start + length]
                start += length
                end = after if (after if self._after else body)[-1] == self._eos else closed
                parts += (before, body, end)
                length += len(before) + len(end)
            framed.append(length)
        return np.concatenate(parts), np.array(framed, np.int64)

    def count_spelling(self, ids: Ids, lengths: Lengths) -> int:
        """How many of the documents, not yet framed, hold a special token."""
        low, high = self._control.min(), self._control.max()
        if not len(ids) or ids.max() < low or ids.min() > high:
            return 0
        near = np.flatnonzero((ids >= low) & (ids <= high))
        places = near[np.isin(ids[near], self._control)]
        return len(set(np.searchsorted(np.cumsum(lengths), places, side="right").tolist()))


class TextEncoder:
    def __init__(self, field: str, engine: Engine) -> None:
        self._field = field
        self._engine = engine
        self._framer = Framer(engine)

    def encode(self, rows: list[Row]) -> Encoded:
        errors: dict[int, RowError] = {}
        texts = [row.get(self._field) for row in rows]
        checked = [
            text if type(text) is str else self._checked(rows, number, errors)
            for number, text in enumerate(texts)
        ]
        try:
            ids, lengths = self._tokenize(checked)
        except (UnicodeEncodeError, TypeError):  # how the engines meet a lone surrogate
            checked = [self._checked(rows, number, errors) for number in range(len(rows))]
            ids, lengths = self._tokenize(checked)
        spelling = self._framer.count_spelling(ids, lengths)
        ids, lengths = self._framer.frame(ids, lengths)
        notes = {SPELLS_CONTROL_TOKEN: spelling} if spelling else {}
        return Encoded(ids=ids, lengths=lengths, errors=errors, notes=notes)

    def _checked(self, rows: list[Row], number: int, errors: dict[int, RowError]) -> str:
        try:
            text = fields.string(rows[number], self._field)
            fields.utf8(text)
        except RowError as error:
            errors[number] = error
            return ""
        return text

    def _tokenize(self, texts: list[str]) -> tuple[Ids, Lengths]:
        if self._engine.spec.json is not None:
            return self._engine.encode(texts)
        self._engine.ran("bytes")
        encoded = [text.encode() for text in texts]
        ids = np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint32)
        return ids, np.array([len(data) for data in encoded], np.int64)
