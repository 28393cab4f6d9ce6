"""The tokenize stage's task: encode a portion of one input, and spill its usable documents."""

import contextlib
import datetime
import functools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.checksums import ChecksumWriter, checksummed
from thdpack.packing.format.extras import WEIGHT
from thdpack.packing.format.ledger import Count, Ledger
from thdpack.packing.pack import stored_rows
from thdpack.packing.storage import Location
from thdpack.pipelines.corpus.hashing import hold_out
from thdpack.pipelines.corpus.selection import too_long
from thdpack.pipelines.corpus.spill import (
    DOCUMENT,
    DocumentTable,
    Spill,
    Values,
    count_targets,
    starts_of,
    to_tokens,
    token_bytes_for,
    write_spill,
)
from thdpack.pipelines.documents import DetectedFormat, Encoded, Encoder, SourceKind, TokenizerSpec
from thdpack.pipelines.executors.task import Task, cache_key
from thdpack.pipelines.options import OnError, Targets
from thdpack.pipelines.remark_totals import Place, RemarkTotals
from thdpack.pipelines.rows import FatalRowError, Row, RowBatch, RowError
from thdpack.pipelines.sources import JoinedBatch, join_small, lines_before, read_part, short_runs
from thdpack.pipelines.stages.discover import tokenizer_identity
from thdpack.pipelines.stages.read import Portion

SPILL_SIZE = Count(documents=1 << 20, tokens=1 << 28)  # a task starts a new spill past either
# Conversations are held out by the ids that they have on this day, whatever day they are built on.
_SPLIT_DATE = datetime.date(2025, 1, 1)


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """How the rows of one input become documents."""

    detected: DetectedFormat
    tokenizer: TokenizerSpec | None
    today: datetime.date
    on_error: OnError
    validation: float
    max_length: int | None  # a longer document ends the build
    input_bytes: int  # of the whole build; it chooses an engine, and so is no part of the key

    @functools.cached_property
    def key(self) -> str:
        today = self.today if self.detected.uses_date else None
        rows = (asdict(self.detected), tokenizer_identity(self.tokenizer), today)
        return cache_key(*rows, self.on_error, self.validation, self.max_length)

    def encoder(self, today: datetime.date) -> Encoder:
        return Encoder(self.detected, self.tokenizer, today, self.input_bytes)


@dataclass
class PartCounts:
    rows: int = 0
    lines: int = 0


@dataclass(kw_only=True)
class TokenizeResult:
    spills: list[Spill] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)  # of the rows that are in no spill
    parts: list[PartCounts]
    remarks: RemarkTotals = field(default_factory=RemarkTotals)
    has_rejects: bool = False
    vocab_size: int = 0
    engines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TokenizeTask(Task[TokenizeResult]):
    """Reads a portion of one input, and writes its documents to spills."""

    result_type = TokenizeResult
    independent = True  # a spool's chunks check themselves as they are read

    portion: Portion
    encoding: Encoding

    @property
    def rejects_file(self) -> Location:
        return self.scratch / f"{self.name}.rejects"

    def run(self) -> TokenizeResult:
        with contextlib.ExitStack() as open_files:
            return _Tokenizing(self, open_files).write_spills()


class _Tokenizing:
    """One run of a task, with the counts that it has reached."""

    def __init__(self, task: TokenizeTask, open_files: contextlib.ExitStack) -> None:
        self._task, self._open_files, self._encoding = task, open_files, task.encoding
        self._encoder = task.encoding.encoder(task.encoding.today)
        self._split_encoder = None
        if task.encoding.validation and task.encoding.detected.uses_date:
            self._split_encoder = task.encoding.encoder(_SPLIT_DATE)
        self._each_turn = task.encoding.detected.targets == Targets.EACH
        self._rejects: ChecksumWriter | None = None
        self._next_row = 0
        self._result = TokenizeResult(parts=[])

    def write_spills(self) -> TokenizeResult:
        tokenizer, result = self._encoding.tokenizer, self._result
        vocab_size = tokenizer.vocab_size if tokenizer else None
        token_bytes = token_bytes_for(vocab_size, masked=self._encoding.detected.masked)
        batches = self._documents()
        for first in batches:
            name = f"{self._task.name}.{len(result.spills)}"
            with write_spill(self._task.scratch, name, token_bytes) as writer:
                for documents in chain([first], batches):
                    writer.add(*documents)
                    size = writer.size
                    if size.documents >= SPILL_SIZE.documents or size.tokens >= SPILL_SIZE.tokens:
                        break
            result.spills.append(writer.spill)
        result.engines, result.warnings = sorted(self._encoder.engines), self._encoder.warnings
        return result

    def _documents(self) -> Iterator[tuple[NDArray[Any], DocumentTable, Values]]:
        for batch in join_small(self._read()):
            for run in short_runs(batch) if self._each_turn else [range(len(batch.rows))]:
                rows, encoded, places = self._encode(batch, run)
                yield self._keep_usable(encoded, places, self._held_out(rows, encoded))
            self._next_row += len(batch.rows)

    def _read(self) -> Iterator[tuple[int, RowBatch]]:
        """Each batch that has rows, and the number of its part."""
        for part, each in enumerate(self._task.portion):
            self._result.parts.append(counts := PartCounts())
            for batch in read_part(each.part, self._encoding.detected.columns):
                place_of = functools.partial(_place_in_part, part, batch)
                self._result.remarks.add_batch(batch.remarks, place_of)
                counts.rows += len(batch.rows)
                counts.lines += batch.lines_read
                if batch.rows:
                    yield part, batch

    def _encode(
        self, batch: JoinedBatch, run: range
    ) -> tuple[list[Row], Encoded, NDArray[np.int64]]:
        """A run's readable rows, their encoding and their places. Bad rows are rejected."""
        by_place = {at: row for at in run if not isinstance(row := batch.rows[at], RowError)}
        places, rows = list(by_place), list(by_place.values())
        encoded = self._encoder.encode(rows)
        errors = {places[at]: error for at, error in encoded.errors.items()}
        if len(rows) < len(run):
            errors |= {at: row for at in run if isinstance(row := batch.rows[at], RowError)}
        for at in sorted(errors):
            self._reject(batch, at, errors[at])
        self._result.remarks.add_batch(encoded.remarks, lambda row: batch.place_of(places[row]))
        limit = self._encoding.max_length
        if limit is not None and (over := np.flatnonzero(encoded.lengths > limit)).size:
            fault = too_long(int(encoded.lengths[over[0]]), limit)
            at, document = (int(numbers[over[0]]) for numbers in encoded.origins())
            which = f", document {document + 1}" if document else ""
            raise ThdpackError(f"{self._where(batch, places[at])}{which}: {fault}")
        return rows, encoded, np.array(places, dtype=np.int64)

    def _held_out(self, rows: list[Row], encoded: Encoded) -> NDArray[np.bool_]:
        """Whether each of the rows' documents goes to the validation split."""
        hashed = self._split_encoder.encode(rows) if self._split_encoder else encoded
        held_out = hold_out(hashed.ids, hashed.lengths, self._encoding.validation)
        if self._each_turn or encoded.group_sizes is not None:  # all follow their row's first
            held_out = held_out[hashed.origins()[1] == 0][encoded.origins()[0]]
        return held_out

    def _keep_usable(
        self, encoded: Encoded, places: NDArray[np.int64], held_out: NDArray[np.bool_]
    ) -> tuple[NDArray[Any], DocumentTable, Values]:
        """The tokens, table and values of all documents that have a token and a target."""
        filled = encoded.lengths > 0
        self._drop("empty", Count(int((~filled).sum()) - len(encoded.errors)))
        self._result.vocab_size = max(self._result.vocab_size, int(encoded.ids.max(initial=0)) + 1)
        tokens = to_tokens(encoded.ids, encoded.loss_mask)
        table = np.zeros(filled.sum(), dtype=DOCUMENT)
        rows, within_row = encoded.origins()
        table["row"] = stored_rows(self._next_row + places[rows], within_row)[filled]
        table["length"], table["held_out"] = encoded.lengths[filled], held_out[filled]
        table["targets"] = count_targets(tokens, table["length"])
        no_targets = table["targets"] == 0
        if self._encoding.detected.kind == SourceKind.TOKENS:  # a lone id is kept, unless masked
            lone = np.flatnonzero(table["length"] == 1)
            if encoded.loss_mask is not None:
                lone = lone[encoded.loss_mask[np.cumsum(table["length"])[lone] - 1]]
            no_targets[lone] = False
        if encoded.group_sizes is not None:  # a group needs all of its members
            table["group_size"], rows = encoded.group_sizes[filled], rows[filled]
            usable = np.bincount(rows, ~no_targets)[rows]
            no_targets |= usable < table["group_size"]
        values = _spilled_values(encoded, table)
        if no_targets.any():
            lengths = table["length"]
            self._drop("no_targets", Count(int(no_targets.sum()), int(lengths[no_targets].sum())))
            kept = np.repeat(~no_targets, lengths)
            tokens, table = tokens[kept], table[~no_targets]
            values = {name: own[kept] for name, own in values.items()}
        return tokens, table, values

    def _drop(self, reason: str, count: Count) -> None:
        if count:
            self._result.ledger += Ledger(read=count, dropped={reason: count})

    def _reject(self, batch: JoinedBatch, at: int, error: RowError) -> None:
        if isinstance(error, FatalRowError):
            raise ThdpackError(f"{self._where(batch, at)}: {error}")
        if self._encoding.on_error == OnError.FAIL:
            raise ThdpackError(
                f"{self._where(batch, at)}: {error}\nTo leave out such rows, add --on-error skip."
            )
        if self._rejects is None:
            self._rejects = self._open_files.enter_context(checksummed(self._task.rejects_file))
            self._result.has_rejects = True
        place = batch.place_of(at)
        record = [place.file, place.unit, place.line, error.reason, error.message]
        self._rejects.write(json.dumps(record).encode() + b"\n")
        self._drop(error.reason, Count(1))

    def _where(self, batch: JoinedBatch, at: int) -> str:
        place = batch.place_of(at)
        part = self._task.portion[place.file]
        return f"{part.label}, {place.unit} {lines_before(part.part) + place.line}"


def _place_in_part(part: int, batch: RowBatch, row: int) -> Place:
    return Place(part, batch.lines[row] if batch.rows else 1, batch.unit)  # 1: only a header


def _spilled_values(encoded: Encoded, table: DocumentTable) -> Values:
    """The values, with a weight of 1 off the targets, so that equal documents have equal ones."""
    if WEIGHT not in encoded.values:
        return encoded.values
    weights = encoded.values[WEIGHT].copy()
    weights[starts_of(table["length"])] = 1
    if encoded.loss_mask is not None:
        weights[~encoded.loss_mask] = 1
    return encoded.values | {WEIGHT: weights}
