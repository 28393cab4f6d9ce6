"""Turning a batch of rows into documents, whatever their row format."""

import datetime
import math
from collections.abc import Callable

import numpy as np

from thdpack.packing.format.extras import WEIGHT
from thdpack.pipelines.documents.encoded import Encoded
from thdpack.pipelines.documents.fields import DetectedFormat, SourceKind, plain_name
from thdpack.pipelines.documents.kept_fields import Places, keep_fields
from thdpack.pipelines.documents.preference_pairs import as_pairs
from thdpack.pipelines.documents.text import PairEncoder, TextEncoder
from thdpack.pipelines.documents.token_pairs import TokenPairEncoder
from thdpack.pipelines.documents.token_rows import TokenRowEncoder
from thdpack.pipelines.documents.tokenizer.engine import Engine
from thdpack.pipelines.documents.tokenizer.spec import TokenizerSpec
from thdpack.pipelines.documents.unused_fields import count_unused
from thdpack.pipelines.options import RowFormat
from thdpack.pipelines.rows import Row


class Encoder:
    """Encodes rows of one detected format, by handing them to the encoder for that format.

    Each task makes its own, which is cheap because a process loads a tokenizer or a template only
    once. `today` is the date that chat templates see, and `input_bytes` the size of the
    whole build's input.
    """

    def __init__(
        self,
        row_format: DetectedFormat,
        tokenizer: TokenizerSpec | None,
        today: datetime.date,
        input_bytes: float = math.inf,
    ) -> None:
        self._format, self._columns = row_format, row_format.columns
        self._places: Places | None = None
        self._engine = None
        self._encode: Callable[[list[Row]], Encoded]
        vocab_size = tokenizer.vocab_size if tokenizer else None
        if row_format.shape == RowFormat.TOKENS and row_format.preference:
            self._encode = TokenPairEncoder(row_format, vocab_size).encode
            return
        if row_format.shape == RowFormat.TOKENS:
            token_rows = TokenRowEncoder(row_format, vocab_size)
            self._encode, self._places = token_rows.encode, token_rows.places
            return
        assert tokenizer is not None, "detect() asks for one"
        self._engine = Engine(tokenizer, input_bytes)
        if row_format.kind == SourceKind.TEXT:
            self._encode = TextEncoder(row_format, self._engine).encode
        elif row_format.template is None:
            self._encode = PairEncoder(row_format, self._engine).encode
        else:  # imported here so that other builds do not wait for Jinja
            from thdpack.pipelines.documents.chat.conversations import ConversationEncoder

            self._encode = ConversationEncoder(row_format, self._engine, today).encode

    def encode(self, rows: list[Row]) -> Encoded:
        """Each row's documents or error. A fault that no row causes is raised instead."""
        encoded = self._encode(rows)
        ignored = encoded.remarks.ignored
        count_unused(rows, self._columns, ignored)
        if self._format.preference:
            encoded = as_pairs(encoded, self._format.preference)
        if self._format.kept:
            encoded = keep_fields(rows, encoded, self._format, self._places)
            kept = {plain_name(column) for field in self._format.kept for column in field.columns}
            for path in [path for path in ignored.counts if plain_name(path) in kept]:
                del ignored.counts[path], ignored.first_rows[path]
        if WEIGHT in encoded.values:
            rows_of_tokens = encoded.origins()[0].repeat(encoded.lengths)
            weighted = np.unique(rows_of_tokens[encoded.values[WEIGHT] != 1])
            encoded.remarks.notes.add("weighted_row", int(weighted[0]), len(weighted))
        return encoded

    @property
    def engines(self) -> set[str]:
        """The names of the tokenizer engines that have run so far."""
        return self._engine.names if self._engine else set()

    @property
    def warnings(self) -> list[str]:
        return self._engine.warnings if self._engine else []
