"""Gather rows that come one at a time into batches."""

from collections.abc import Iterable, Iterator

from thdpack.pipelines.rows import Row, RowBatch, RowError
from thdpack.pipelines.sources import limits

# A row, the line where it starts, and its size in bytes.
Record = tuple[Row | RowError, int, int]


def batch_records(records: Iterable[Record], unit: str = "line") -> Iterator[RowBatch]:
    """Batch records in order. A batch has read as far as the line where its last row starts."""
    rows: list[Row | RowError] = []
    lines: list[int] = []
    held_bytes = lines_done = 0
    for row, line, size in records:
        rows.append(row)
        lines.append(line)
        held_bytes += size
        if held_bytes >= limits.BATCH_BYTES or len(rows) >= limits.BATCH_ROWS:
            yield RowBatch(rows=rows, lines=lines, lines_read=line - lines_done, unit=unit)
            rows, lines, held_bytes, lines_done = [], [], 0, line
    if rows:
        yield RowBatch(rows=rows, lines=lines, lines_read=lines[-1] - lines_done, unit=unit)


def number_rows(groups: Iterable[list[Row | RowError]]) -> Iterator[RowBatch]:
    """Make a batch of each group of rows, for a format that has no lines."""
    done = 0
    for rows in groups:
        lines = list(range(done + 1, done + len(rows) + 1))
        yield RowBatch(rows=rows, lines=lines, lines_read=len(rows), unit="row")
        done += len(rows)
