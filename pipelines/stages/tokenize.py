"""The tokenize stage: turn rows into whole documents in spills. It needs no layout."""

import datetime
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.ledger import Count, Ledger
from thdpack.packing.format.manifest import Source, SourceFile
from thdpack.packing.storage import Location
from thdpack.pipelines.corpus.spill import Spill
from thdpack.pipelines.corpus.tokenized import Corpus, TokenizedSource
from thdpack.pipelines.documents import TokenizerSpec
from thdpack.pipelines.executors.job import Job
from thdpack.pipelines.executors.task import cache_key
from thdpack.pipelines.options import Overlong, recorded
from thdpack.pipelines.remark_text import field_list, ignored_of, notes_of, warnings_of
from thdpack.pipelines.remark_totals import Place, RemarkTotals
from thdpack.pipelines.remarks import LEDGER_NOTES
from thdpack.pipelines.stages.detect import RowInput
from thdpack.pipelines.stages.discover import Inputs
from thdpack.pipelines.stages.encode import Encoding, TokenizeResult, TokenizeTask
from thdpack.pipelines.stages.read import FilePart, Portion, cut_into_portions, part_identity
from thdpack.pipelines.stages.unpack import unpack
from thdpack.pipelines.wording import plural

_FOLDER = "tokenize"


def tokenize(job: Job, inputs: Inputs, pack_size: int) -> Corpus:
    """The corpus of all inputs. `pack_size` matters only under `--overlong error`."""
    job = replace(job, options=replace(job.options, validation=inputs.validation))
    row_inputs = [source for source in inputs.sources if isinstance(source, RowInput)]
    for source in row_inputs:
        job.progress.say(f"{source.name}: {source.detected.description}")
    try:
        tokenized = _tokenize_rows(job, row_inputs, inputs.tokenizer, pack_size)
    except ThdpackError:
        inputs.finder.check_unchanged()  # if a file changed, that is the cause to report
        raise
    inputs.finder.check_unchanged()
    unpacked: dict[str, list[Spill]] = {}
    corpus = Corpus.join(
        tokenized[source] if isinstance(source, RowInput) else unpack(job, source, unpacked)
        for source in inputs.sources
    )
    _report_remarks(job, [source.record for source in corpus.sources])
    return corpus


def _report_remarks(job: Job, records: list[Source]) -> None:
    files = (file for record in records if record.repacked_from is None for file in record.files)
    if empty := [file.name for file in files if not file.rows]:
        job.progress.warn(
            f"{plural(len(empty), 'file')} held no rows (first: {empty[0]}). "
            "If a download or an export failed, repeat it."
        )
    if ignored := ignored_of(records):
        job.progress.say(f"Ignored fields: {field_list(ignored)}")
    for note in notes_of(records):
        if not note.warning:
            job.progress.say(note.message)
    for warning in warnings_of(records):
        job.progress.warn(warning)


def _tokenize_rows(
    job: Job, sources: Sequence[RowInput], tokenizer: TokenizerSpec | None, pack_size: int
) -> dict[RowInput, Corpus]:
    portions = cut_into_portions(job, sources)
    input_bytes = sum(each.part.size for portion in chain(*portions.values()) for each in portion)
    tasks = {
        source: _tasks(job, source, own, tokenizer, pack_size, input_bytes)
        for source, own in portions.items()
    }
    job.prune(_FOLDER, keep=(task.name for task in chain(*tasks.values())))
    results = job.run_distinct("Tokenizing", chain(*tasks.values()), "B")
    for warning in dict.fromkeys(text for result in results.values() for text in result.warnings):
        job.progress.warn(warning)
    return {source: _gather(job, source, own, results) for source, own in tasks.items()}


def _tasks(
    job: Job,
    source: RowInput,
    portions: list[Portion],
    tokenizer: TokenizerSpec | None,
    pack_size: int,
    input_bytes: int,
) -> list[TokenizeTask]:
    # Under a length band a long document may be no error. The selection then decides.
    fails_early = source.overlong == Overlong.ERROR and source.config.options.max_length is None
    encoding = Encoding(
        detected=source.detected,
        tokenizer=tokenizer and tokenizer.for_tasks(),
        today=source.pinned_date or job.first_attempt.date,
        on_error=job.options.on_error,
        validation=job.options.validation,
        max_length=pack_size if fails_early else None,
        input_bytes=input_bytes,
    )
    return [
        TokenizeTask(
            scratch=job.scratch,
            name=f"{_FOLDER}/{cache_key(encoding.key, [part_identity(p.part) for p in portion])}",
            weight=sum(each.part.size for each in portion),
            portion=portion,
            encoding=encoding,
        )
        for portion in portions
    ]


def _gather(
    job: Job, source: RowInput, tasks: list[TokenizeTask], results: dict[str, TokenizeResult]
) -> Corpus:
    """Add up one input's tasks. Each counts from its own start; here that becomes the input's."""
    spills, rejects, first_row = list[Spill](), list[Iterator[bytes]](), 0
    rows_in_file, lines_in_file = [0] * len(source.files), [0] * len(source.files)
    remarks = RemarkTotals()
    for task in tasks:
        result, part_starts = results[task.name], list[_PartStart]()
        spills += [replace(spill, first_row=first_row) for spill in result.spills]
        for each, read in zip(task.portion, result.parts, strict=True):
            part_starts.append(_PartStart(each, lines_in_file[each.file_number]))
            first_row += read.rows
            rows_in_file[each.file_number] += read.rows
            lines_in_file[each.file_number] += read.lines
        remarks.merge(result.remarks, functools.partial(_place_in_file, part_starts))
        if result.has_rejects:
            rejects.append(_reject_lines(task.rejects_file, source.name, part_starts))
    own = [results[task.name] for task in tasks]
    notes = Ledger(notes={c: remarks.notes[c].count for c in LEDGER_NOTES if c in remarks.notes})
    tokenized = TokenizedSource(
        config=source.config,
        record=_record(source, rows_in_file, remarks, job.first_attempt.date),
        size=sum((spill.size for spill in spills), Count()),
        ledger=sum((result.ledger for result in own), notes),
        vocab_size=max((result.vocab_size for result in own), default=0),
        engines={engine for result in own for engine in result.engines},
        rejects=chain(*rejects) if rejects else None,
    )
    return Corpus(sources=[tokenized], spills=spills)


@dataclass(frozen=True)
class _PartStart:
    """A part that a task read, and the number of lines before it in its file."""

    part: FilePart
    lines_before: int


def _place_in_file(part_starts: list[_PartStart], in_part: Place) -> Place:
    start = part_starts[in_part.file]
    return Place(start.part.file_number, start.lines_before + in_part.line, in_part.unit)


def _file_records(
    source: RowInput, rows_in_file: list[int], remarks: RemarkTotals
) -> list[SourceFile]:
    """The manifest's entries for the files. A stream has one only if there are remarks to hold."""
    if not source.config.is_stream:
        return remarks.entered_in(
            [
                SourceFile(name=str(file.location), bytes=file.size, rows=rows, stamp=file.stamp)
                for file, rows in zip(source.files, rows_in_file, strict=True)
            ]
        )
    if not (remarks.notes or remarks.ignored):
        return []
    whole = RemarkTotals()
    whole.merge(remarks, lambda in_chunk: replace(in_chunk, file=0))
    return whole.entered_in([SourceFile(name=source.name, bytes=0, rows=sum(rows_in_file))])


def _record(
    source: RowInput, rows_in_file: list[int], remarks: RemarkTotals, today: datetime.date
) -> Source:
    settings = recorded(source.config.options, leave_out=("chat_template",))  # it has a hash
    if source.detected.uses_date:
        settings["date"] = (source.pinned_date or today).isoformat()
    return Source(
        name=source.name,
        kind=source.detected.kind,
        description=source.detected.description,
        overlong=source.overlong,
        ledger=Ledger(),
        settings=settings,
        template_hash=source.detected.template_hash,
        files=_file_records(source, rows_in_file, remarks),
    )


def _reject_lines(
    rejects_file: Location, source: str, part_starts: list[_PartStart]
) -> Iterator[bytes]:
    """A task's lines of rejects.jsonl."""
    with rejects_file.open() as file:
        for part, unit, line, reason, message in map(json.loads, file):
            start = part_starts[part]
            where = {"source": source, "file": start.part.label, unit: start.lines_before + line}
            yield json.dumps(where | {"reason": reason, "message": message}).encode() + b"\n"
