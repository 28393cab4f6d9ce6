"""The input formats. Each module here defines `FORMAT`, and is found without being listed.

Every module is imported to learn its suffixes, so each imports its libraries inside functions.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from thdpack.pipelines.rows import InputFile, Part, RowBatch
from thdpack.pipelines.sources.byte_stream import whole_file


@dataclass(frozen=True, kw_only=True)
class Format:
    """How to read one kind of file. A format that `split`s must also count `lines_before`.

    `recognizes` sees the first bytes, decompressed, of a file whose suffix says nothing.
    `companion` is the suffix of a second file, of the same stem, that belongs to each file.
    """

    suffixes: tuple[str, ...]
    read: Callable[[Part, Sequence[str] | None], Iterator[RowBatch]]
    split: Callable[[InputFile, int], list[Part]] = whole_file
    lines_before: Callable[[Part], int] = lambda part: 0
    recognizes: Callable[[bytes], bool] = lambda head: False
    companion: str | None = None


@functools.cache
def all_formats() -> dict[str, Format]:
    """Every format, under its module's name."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").FORMAT for name in names}


@functools.cache
def formats_by_suffix() -> dict[str, str]:
    """Each known suffix, in lower case, and the name of its format."""
    return {suffix: name for name, form in all_formats().items() for suffix in form.suffixes}
