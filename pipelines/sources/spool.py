"""Cut a stream that only one process can read into chunk files that any worker can."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from thdpack.packing.storage import Location
from thdpack.pipelines.rows import InputFile, Part, Row, RowBatch, RowError
from thdpack.pipelines.sources import limits
from thdpack.pipelines.sources.batching import Record, batch_records
from thdpack.pipelines.sources.formats.spooled import encode


def write_spool(batches: Iterable[RowBatch], folder: Location, part_bytes: int) -> list[Part]:
    """Write chunks of about `part_bytes`. Each keeps its rows' lines, and is stamped by content."""
    frames = (encode(batch) for batch in batches if batch.rows)
    parts: list[Part] = []
    for first in frames:
        location = folder / f"{len(parts):06d}.spool"
        digest, size = xxhash.xxh3_128(), 0
        with location.writing() as stream:
            for frame in chain([first], frames):
                stream.write(frame)
                digest.update(frame)
                size += len(frame)
                if size >= part_bytes:
                    break
        file = InputFile(location=location, format="spooled", size=size, stamp=digest.hexdigest())
        parts.append(Part(file=file, size=size))
    return parts


def as_batches(rows: Iterable[Row | RowError]) -> Iterator[RowBatch]:
    """Batch rows that come from Python, numbering them from 1."""
    return batch_records((_record(row, number) for number, row in enumerate(rows, 1)), "row")


def _record(row: object, number: int) -> Record:
    if isinstance(row, RowError):
        return row, number, 0
    if not isinstance(row, dict):
        message = f"the row is of type {type(row).__name__}. Yield dicts, or strings of text."
        return RowError("not_an_object", message), number, 0
    size = _estimate_bytes(row, depth=4)
    return (row, number, size) if size <= limits.ROW_BYTES else (limits.row_too_large(), number, 0)


def _estimate_bytes(value: Any, depth: int) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, np.ndarray):
        return int(value.nbytes)
    if not depth or not isinstance(value, dict | list | tuple):
        return 8
    if isinstance(value, dict):
        value = value.values()
    elif value and isinstance(value[0], int):
        return 4 * len(value)
    return sum(_estimate_bytes(item, depth - 1) for item in value)
