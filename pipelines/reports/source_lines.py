"""The lines at which documents start in their source files.

A dataset stores each document's row, and rows are not lines: a CSV file has a header and cells of
several lines, and JSON may have blank lines or be one array. So the file is read again, by the
reader that the build used. A line is given only if the file still has the size and rows it had.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.manifest import SourceFile
from thdpack.packing.pack import rows_alone
from thdpack.packing.storage import Location
from thdpack.pipelines.options import CsvQuoting
from thdpack.pipelines.reports.document_text import Captions
from thdpack.pipelines.rows import InputFile, Part
from thdpack.pipelines.sources import find_files, read_part
from thdpack.pipelines.sources.formats import formats_by_suffix
from thdpack.pipelines.wording import byte_size, skipped_list

Lines = dict[tuple[str, int], int]  # by a file's name and a row in it, from 0; lines are from 1

UNASKED_BYTES = 1 << 29  # more than this, or a remote file, is read only with --lines

_FORMATS_WITH_LINES = ("json", "csv")


@dataclass(frozen=True, kw_only=True)
class _Wanted:
    """Rows of one file."""

    dataset: Dataset
    record: SourceFile
    settings: dict[str, Any]  # its source's
    rows: set[int] = field(default_factory=set)


def find_lines(
    packs: Mapping[Dataset, Iterable[int]], warn: Callable[[str], None], *, asked: bool
) -> dict[Dataset, Lines]:
    """The lines of these packs' documents. A warning names the files that give only rows."""
    wanted = [each for dataset, own in packs.items() for each in _wanted(dataset, own)]
    size = sum(each.record.bytes for each in wanted)
    if not asked and size > UNASKED_BYTES:
        warn(f"Rows are given, not lines. To find those, --lines reads {byte_size(size)}.")
        return {}
    lines: dict[Dataset, Lines] = {}
    faults, touched = {}, {}
    for each in wanted:
        name = each.record.name
        try:
            file = _find_file(each, remote=asked)
            found = _lines_in(file, each)
        except ThdpackError as error:
            faults[name] = str(error)
            continue
        lines.setdefault(each.dataset, {}).update({(name, row): found[row] for row in found})
        if found and _version(file.stamp) != _version(each.record.stamp or file.stamp):
            touched[name] = "copied or edited since the build, to the same size"
    if faults:
        warn(f"Rows are given, not lines, for {skipped_list(faults)}.")
    if touched:
        warn(f"The lines are of the files as they are now: {skipped_list(touched)}.")
    return lines


def _wanted(dataset: Dataset, packs: Iterable[int]) -> list[_Wanted]:
    captions, sources = Captions(dataset.manifest), dataset.manifest.sources
    files = {  # a stream is listed as a file without bytes
        (number, file.name): _Wanted(dataset=dataset, record=file, settings=source.settings)
        for number, source in enumerate(sources)
        for file in source.files
        if file.bytes and _may_have_lines(file.name)
    }
    for origins in (dataset[pack].origins for pack in packs):
        for source, stored in zip(origins["source"], rows_alone(origins["row"]), strict=True):
            name, row = captions.locate(int(source), int(stored))
            if (source, name) in files:
                files[source, name].rows.add(row)
    return [each for each in files.values() if each.rows]


def _may_have_lines(name: str) -> bool:
    known = formats_by_suffix().get(os.path.splitext(name.lower())[1])
    return known is None or known in _FORMATS_WITH_LINES


def _find_file(wanted: _Wanted, *, remote: bool) -> InputFile:
    """A relative name starts where the build ran: here, or perhaps in a folder above the data."""
    name = wanted.record.name
    if not Location(name).is_local:
        if not remote:
            raise ThdpackError("remote; --lines reads it")
        places = [name]
    else:
        data = wanted.dataset.location
        above = Path(data.url).absolute().parents if data.is_local else ()
        places = [str(path) for folder in (Path(), *above) if (path := folder / name).is_file()]
    if not places:
        raise ThdpackError("not found; run this where the build ran")
    files = [file for place in places for file in find_files(place)]
    if not (same := [file for file in files if file.size == wanted.record.bytes]):
        raise ThdpackError("changed since the build")
    best = max(same, key=lambda file: _version(file.stamp) == _version(wanted.record.stamp))
    return replace(best, quoted=wanted.settings.get("csv_quoting") != CsvQuoting.NONE)


def _lines_in(file: InputFile, wanted: _Wanted) -> dict[int, int]:
    if file.format not in _FORMATS_WITH_LINES:
        return {}
    lines, done, rows = {}, 0, sorted(wanted.rows, reverse=True)
    named = [name for key, name in wanted.settings.items() if key.endswith("_field") and name]
    for batch in read_part(Part(file=file, size=file.size), named or None):  # they find a header
        while rows and rows[-1] < done + len(batch.rows):
            lines[rows[-1]] = batch.lines[rows[-1] - done]
            rows.pop()
        done += len(batch.rows)
    if done != wanted.record.rows:
        raise ThdpackError("it has other rows than the build read")
    return lines


def _version(stamp: str) -> list[str]:
    """A file's stamp without the change time, which `chmod` and `mv` move too."""
    return stamp.split("-")[:2]
