"""Sources: find a source's files, cut them into parts, and read each part as rows."""

from thdpack.pipelines.sources.bare_lists import is_bare_list
from thdpack.pipelines.sources.batching import as_batches
from thdpack.pipelines.sources.discovery import find_files
from thdpack.pipelines.sources.hub import hub_rows, is_hub_name
from thdpack.pipelines.sources.joining import JoinedBatch, join_small, short_runs
from thdpack.pipelines.sources.lengths import as_lengths, read_lengths
from thdpack.pipelines.sources.python import has_splits, is_iterable, rows_of
from thdpack.pipelines.sources.reading import lines_before, read_part, split_file
from thdpack.pipelines.sources.skipping import Skipped
from thdpack.pipelines.sources.spool import write_spool
from thdpack.pipelines.sources.streams import read_text

__all__ = [
    "JoinedBatch",
    "Skipped",
    "as_batches",
    "as_lengths",
    "find_files",
    "has_splits",
    "hub_rows",
    "is_bare_list",
    "is_hub_name",
    "is_iterable",
    "join_small",
    "lines_before",
    "read_lengths",
    "read_part",
    "read_text",
    "rows_of",
    "short_runs",
    "split_file",
    "write_spool",
]
