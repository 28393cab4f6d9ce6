"""Bytes to rows: find the files of a source, cut them into parts, and read each part."""

from thdpack.pipelines.sources.finding import find_files
from thdpack.pipelines.sources.reading import lines_before, read_part, split_file

__all__ = ["find_files", "lines_before", "read_part", "split_file"]
