"""Cut inputs into portions of similar size, one for each tokenize task.

Most files can be read from the middle. A stream or a large compressed file cannot, so it is first
spooled: copied once into chunk files in the scratch folder, which any worker can read.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from thdpack.packing.storage import Location
from thdpack.pipelines.config.source import SourceConfig
from thdpack.pipelines.executors.job import Job
from thdpack.pipelines.executors.task import Task, cache_key, run_once
from thdpack.pipelines.rows import InputFile, Part
from thdpack.pipelines.sources import (
    as_batches,
    hub_rows,
    read_part,
    rows_of,
    split_file,
    write_spool,
)
from thdpack.pipelines.stages.detect import RowInput

# A task reads one part in TASKS of all the input, within these bounds on its bytes.
TASKS = 256
MIN_TASK_BYTES, MAX_TASK_BYTES = 1 << 23, 1 << 27
MIN_CHAT_TASK_BYTES = 1 << 20  # rendering a byte costs far more than tokenizing it
_FILE_COST_BYTES = 1 << 13  # opening a file takes about as long as reading this many bytes
_STREAM_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class FilePart:
    """A part to read, and the number and the label of the file that its rows come from."""

    part: Part
    file_number: int
    label: str


Portion = list[FilePart]


def cut_into_portions(job: Job, inputs: Sequence[RowInput]) -> dict[RowInput, list[Portion]]:
    total = sum(file.size for source in inputs for file in source.files)
    task_bytes = {source: _task_bytes(source, total) for source in inputs}
    parts = {source: _split(source, task_bytes[source]) for source in inputs}
    parts = _spool_large_parts(job, parts, task_bytes)
    return {source: list(_bundle(parts[source], task_bytes[source])) for source in inputs}


def part_identity(part: Part) -> object:
    file = part.file
    return str(file.location), file.size, file.stamp, file.quoted, part.start, part.stop


def _task_bytes(source: RowInput, total: int) -> int:
    """A power of two, so that a small change in the input leaves the other files' tasks alone."""
    least = MIN_CHAT_TASK_BYTES if source.detected.kind.has_replies else MIN_TASK_BYTES
    return min(max(1 << (total // TASKS).bit_length(), least), MAX_TASK_BYTES)


def _split(source: RowInput, task_bytes: int) -> list[FilePart]:
    return [
        FilePart(part, number, source.label(file))
        for number, file in enumerate(source.files)
        for part in split_file(replace(file, location=file.location.absolute()), task_bytes)
    ]


def _bundle(parts: list[FilePart], task_bytes: int) -> Iterator[Portion]:
    portion, size = Portion(), 0
    for file_part in parts:
        cost = file_part.part.size + _FILE_COST_BYTES
        if portion and size + cost > task_bytes:
            yield portion
            portion, size = [], 0
        portion.append(file_part)
        size += cost
    if portion:
        yield portion


def _spool_large_parts(
    job: Job, parts: dict[RowInput, list[FilePart]], task_bytes: dict[RowInput, int]
) -> dict[RowInput, list[FilePart]]:
    """Replace each part that would keep one worker busy long after the others by its chunks."""
    total = sum(each.part.size for own in parts.values() for each in own)
    fair_share = total / job.first_attempt.workers
    tasks = {
        (source, each): _spool_task(job, source, each.part, task_bytes[source])
        for source, own in parts.items()
        for each in own
        if each.part.size > max(1.5 * fair_share, 2 * task_bytes[source])
    }
    spools = job.run_distinct("Reading", tasks.values(), "B")

    def chunks_of(source: RowInput, each: FilePart) -> list[FilePart]:
        if (task := tasks.get((source, each))) is None:
            return [each]
        chunks = spools[task.name].parts(job.scratch / task.name)
        return [replace(each, part=chunk) for chunk in chunks]

    return {
        source: [chunk for each in own for chunk in chunks_of(source, each)]
        for source, own in parts.items()
    }


def _spool_task(job: Job, source: RowInput, part: Part, chunk_bytes: int) -> "SpoolTask":
    fields = source.detected.columns
    return SpoolTask(
        scratch=job.scratch,
        name=f"spool/{cache_key(part_identity(part), fields, chunk_bytes)}",
        weight=part.size,
        part=part,
        fields=fields,
        chunk_bytes=chunk_bytes,
    )


def spool_stream(job: Job, config: SourceConfig) -> list[InputFile]:
    """The chunks of a Hub dataset or of rows from Python.

    A resumed build reads the stream again, unless it is a Hub dataset pinned to a commit.
    """
    hub_options = config.options.for_hub
    name = f"stream/{cache_key(config.index, config.name, hub_options)}"
    folder = job.scratch / name

    def spool() -> Spool:
        job.progress.say(f"Reading {config.name}")
        rows = rows_of(config.rows) if config.path is None else hub_rows(config.path, **hub_options)
        return Spool.of(write_spool(as_batches(rows), folder, _STREAM_CHUNK_BYTES))

    pinned = config.path is not None and re.fullmatch("[0-9a-f]{40}", config.options.revision or "")
    result = run_once([job.scratch], name, Spool, spool).result if pinned else spool()
    return [part.file for part in result.parts(folder)]


@dataclass(frozen=True)
class Chunk:
    name: str
    format: str
    size: int
    stamp: str


@dataclass(frozen=True)
class Spool:
    """The chunk files in one folder, in a form that a marker can store."""

    chunks: list[Chunk]

    @classmethod
    def of(cls, parts: list[Part]) -> "Spool":
        files = (part.file for part in parts)
        return cls([Chunk(f.location.name, f.format, f.size, f.stamp) for f in files])

    def parts(self, folder: Location) -> list[Part]:
        files = (
            InputFile(location=folder / c.name, format=c.format, size=c.size, stamp=c.stamp)
            for c in self.chunks
        )
        return [Part(file=file, size=file.size) for file in files]


@dataclass(frozen=True, kw_only=True)
class SpoolTask(Task[Spool]):
    """Copies a part's rows into chunk files, in the folder of the task's name."""

    result_type = Spool
    independent = True

    part: Part
    fields: tuple[str, ...]
    chunk_bytes: int

    def run(self) -> Spool:
        batches = read_part(self.part, self.fields)
        return Spool.of(write_spool(batches, self.scratch / self.name, self.chunk_bytes))
