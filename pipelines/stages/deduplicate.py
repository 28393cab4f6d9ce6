"""Find exact duplicates, in memory that does not grow with the corpus.

One round of tasks hashes the documents of each spill set, and writes their records in sections, by
hash. A second round takes one section of every file, so that equal hashes meet, and sends the
places of the documents to keep back to their sets. `choose` then leaves out the others.

The first document in source and row order is kept, so the result does not depend on how the work
was divided. A group is compared as a whole. The copies that an earlier mixture made have the source
and row of their original, and stay or go with it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.format.checksums import checksummed
from thdpack.packing.pack import rows_alone
from thdpack.packing.storage import Location
from thdpack.pipelines.config.band import LengthBand
from thdpack.pipelines.corpus.digests import digest_documents
from thdpack.pipelines.corpus.groups import group_rows
from thdpack.pipelines.corpus.selection import outside_band
from thdpack.pipelines.corpus.spill_set import SpillSet
from thdpack.pipelines.executors.job import Job
from thdpack.pipelines.executors.task import Task

_PLACE = np.dtype("<i4")  # of a document, in the table of its spill set
_RECORD = np.dtype(
    [
        ("digest", "<u8", 2),
        ("row", "<i8"),
        ("source", "<i4"),
        ("spill_set", "<i4"),
        ("place", _PLACE),
        ("held_out", "?"),
    ]
)


@dataclass(frozen=True, kw_only=True)
class Section:
    """One section of each of these files. A file begins with the byte offsets of its sections."""

    files: Sequence[str]
    number: int

    def read(self, scratch: Location, dtype: np.dtype[Any]) -> NDArray[Any]:
        data = bytearray()
        for file in (scratch / name for name in self.files):
            span = np.frombuffer(file.read(8 * self.number, 8 * self.number + 16), dtype="<i8")
            if span[0] < span[1]:
                data += file.read(*span.tolist())
        return np.frombuffer(data, dtype=dtype)


def _write_sections(file: Location, items: NDArray[Any], section: NDArray[Any], count: int) -> None:
    sizes = np.bincount(section, minlength=count) * items.itemsize
    with checksummed(file, durable=False) as writer:
        writer.write(np.cumsum([8 * (count + 1), *sizes]).astype("<i8").tobytes())
        writer.write(items[np.argsort(section, kind="stable")].view(np.uint8).data)


def find_distinct(
    job: Job,
    spill_sets: Sequence[tuple[SpillSet, LengthBand]],
    documents: int,
    inputs: list[int],
) -> list[Section]:
    """For each spill set, where to read the places of the documents that are no duplicates.

    Only documents in their set's band take part. Sources with the same number in `inputs` list one
    input with different bands, and are not duplicates of each other.
    """
    sections = max(1, math.ceil(documents / job.options.partition_documents))
    hashing = [
        HashTask(
            scratch=job.scratch,
            name=f"{job.prefix}.hash-{number}",
            weight=spill_set.tokens,
            spill_set=spill_set,
            band=band,
            number=number,
            sections=sections,
        )
        for number, (spill_set, band) in enumerate(spill_sets)
    ]
    hashed = job.run("Hashing", hashing)
    comparing = [
        CompareTask(
            scratch=job.scratch,
            name=f"{job.prefix}.compare-{number}",
            records=Section(files=hashed, number=number),
            inputs=inputs,
        )
        for number in range(sections)
    ]
    compared = job.run("Deduplicating", comparing, "partitions")
    return [Section(files=compared, number=number) for number in range(len(spill_sets))]


def read_distinct(scratch: Location, section: Section, documents: int) -> NDArray[np.bool_]:
    """Whether each of a spill set's documents is one to keep."""
    distinct = np.zeros(documents, dtype=np.bool_)
    distinct[section.read(scratch, _PLACE)] = True
    return distinct


@dataclass(frozen=True, kw_only=True)
class HashTask(Task[str]):
    """Writes the records of a spill set's documents to a file, and returns its name.

    Duplicates within the set end here, so that one very common document cannot flood a section.
    """

    result_type = str

    spill_set: SpillSet
    band: LengthBand
    number: int
    sections: int

    def run(self) -> str:
        table = self.spill_set.table()
        places = np.flatnonzero(~np.logical_or(*outside_band(table, self.band).values()))
        table = table[places]
        records = np.empty(len(table), dtype=_RECORD)
        records["digest"] = digest_documents(self.spill_set, table)
        records["row"], records["source"] = group_rows(table), table["source"]
        records["spill_set"], records["place"] = self.number, places
        records["held_out"] = table["held_out"]
        records, name = _first_in_each_source(records), f"{self.name}.records"
        section = (records["digest"][:, 0] % np.uint64(self.sections)).astype(np.int64)
        _write_sections(self.scratch / name, records, section, self.sections)
        return name


@dataclass(frozen=True, kw_only=True)
class CompareTask(Task[str]):
    """Writes a file of the places to keep, in a section for each spill set. Returns its name."""

    result_type = str

    records: Section
    inputs: list[int]

    def run(self) -> str:
        records = _first_in_each_source(self.records.read(self.scratch, _RECORD))
        sources, inputs = records["source"], np.array(self.inputs)
        first = sources[_run_starts(*records["digest"].T)]
        # The validation split has each document once, however often its input is listed.
        listed_again = (inputs[sources] == inputs[first]) & ~records["held_out"]
        kept, name = records[(sources == first) | listed_again], f"{self.name}.places"
        spill_sets = len(self.records.files)
        _write_sections(self.scratch / name, kept["place"], kept["spill_set"], spill_sets)
        return name


def _first_in_each_source(records: NDArray[np.void]) -> NDArray[np.void]:
    """For each digest and source, the records of the first row, sorted by digest and source."""
    rows = records["row"]
    records = records[np.lexsort((rows, rows_alone(rows), records["source"], *records["digest"].T))]
    first = _run_starts(records["source"], *records["digest"].T)
    kept: NDArray[np.void] = records[records["row"] == records["row"][first]]
    return kept


def _run_starts(*columns: NDArray[Any]) -> NDArray[np.intp]:
    """For each entry of these sorted columns, the place of the first that equals it in all."""
    starts = np.arange(len(columns[0]))
    starts[1:][np.logical_and.reduce([column[1:] == column[:-1] for column in columns])] = 0
    return np.maximum.accumulate(starts)
