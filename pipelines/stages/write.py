"""The write stage: gather each pack's tokens from the spills, and write the dataset's files.

They are staged in the work folder, from which the commit publishes them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise

from thdpack.packing.dataset import index_header
from thdpack.packing.format.block import token_type_for
from thdpack.packing.format.checksums import StoredFile, checksummed
from thdpack.packing.format.extras import DOCUMENT_FIELD, TOKEN_FIELD, WEIGHT, Extras, with_prefix
from thdpack.packing.format.manifest import BuildDescription, Manifest, ShardFile, Source
from thdpack.packing.format.shard import write_shard
from thdpack.packing.storage import Location
from thdpack.pipelines.corpus.assembly import Assembler, slice_packs
from thdpack.pipelines.corpus.vocabulary import Vocabulary
from thdpack.pipelines.executors.job import Job
from thdpack.pipelines.executors.task import Task
from thdpack.pipelines.options import recorded
from thdpack.pipelines.stages.plan import Planned, PlannedPartition


@dataclass(frozen=True, kw_only=True)
class Staged:
    """A finished dataset that is not yet published."""

    manifest: Manifest
    files: dict[str, Location]  # where each file that the manifest names waits


def write(
    job: Job, planned: Planned, vocabulary: Vocabulary, work: Location, extras: Extras
) -> Staged:
    """Stage a dataset in `work`. That is in the output's store, so publishing moves no data."""
    vocabulary = vocabulary.covering(planned.mixture.corpus)
    totals = planned.totals
    assembler = Assembler(
        layout=planned.layout,
        token_type=token_type_for(vocabulary.size),
        pad_id=vocabulary.pad_id,
        extras=extras,
    )
    results = job.run("Writing", list(_write_tasks(job, planned, assembler, work)))
    shards = [shard for result in results for shard in result.shards]
    files = {shard.file: work / _staged_shard(job.prefix, n) for n, shard in enumerate(shards)}

    def stage(name: str, suffix: str, content: Iterable[bytes]) -> StoredFile:
        location = work / f"{job.prefix}.{name}"
        with checksummed(location) as file:
            for data in content:
                file.write(data)
        stored = file.stored_as(name, suffix)
        files[stored.file] = location
        return stored

    index_parts = ((job.scratch / result.index).read() for result in results)
    index = stage("index", ".npy", chain([index_header(totals.packs)], index_parts))
    tokenizer = vocabulary.tokenizer
    if tokenizer and vocabulary.tokenizer_json is not None:
        stored = stage("tokenizer", ".json", [vocabulary.tokenizer_json.encode()])
        tokenizer = replace(tokenizer, stored=stored)
    manifest = Manifest(
        format_version=extras.format_version,
        layout=planned.layout,
        extras=extras,
        token_type=assembler.token_type,
        vocab_size=vocabulary.size,
        pad_id=vocabulary.pad_id,
        tokenizer=tokenizer,
        settings=recorded(job.options, leave_out=("tokenizer", "pad_id")),
        totals=totals,
        planning=planned.planning,
        sources=_source_records(planned),
        index=index,
        shards=shards,
        description=BuildDescription(
            token_histogram=planned.token_histogram, shareable=planned.shareable
        ),
    )
    return Staged(manifest=manifest, files=files)


def extras_of(planned: Planned) -> Extras:
    """The columns that the planned packs need, and those of any document that was held out."""
    spills = planned.mixture.corpus.spills
    values = dict.fromkeys(sorted({name for spill in spills for name in spill.values}))
    return Extras(
        trees=planned.totals.shared > 0,
        weights=WEIGHT in values,
        groups=any(spill.has_groups for spill in spills),
        document_fields=tuple(with_prefix(DOCUMENT_FIELD, values)),
        token_fields=tuple(with_prefix(TOKEN_FIELD, values)),
    )


def _source_records(planned: Planned) -> list[Source]:
    sources, rules = planned.mixture.corpus.sources, planned.mixture.selection.rules
    return [
        replace(source.record, ledger=ledger, share=rule.share, repeats=rule.repeats)
        for source, rule, ledger in zip(sources, rules, planned.ledgers, strict=True)
    ]


def _write_tasks(
    job: Job, planned: Planned, assembler: Assembler, work: Location
) -> Iterator["WriteTask"]:
    """A task for each shard; or for each partition, if its tokens have to be downloaded first."""
    pack_size, first_shard = planned.layout.pack_size, 0
    for partition in planned.partitions:
        if not (packs := partition.plan.totals.packs):
            continue
        shards = -(-packs // max(1, job.options.shard_tokens // pack_size))
        all_cuts = [packs * k // shards for k in range(shards + 1)]
        for cuts in map(list, pairwise(all_cuts)) if job.scratch.is_local else [all_cuts]:
            yield WriteTask(
                scratch=job.scratch,
                name=f"{job.prefix}.write-{first_shard}",
                weight=(cuts[-1] - cuts[0]) * pack_size,
                partition=partition,
                cuts=cuts,
                first_shard=first_shard,
                work=work,
                prefix=job.prefix,
                assembler=assembler,
            )
            first_shard += len(cuts) - 1


@dataclass(frozen=True, kw_only=True)
class WriteResult:
    shards: list[ShardFile]
    index: str  # a scratch file with these packs' part of the index


@dataclass(frozen=True, kw_only=True)
class WriteTask(Task[WriteResult]):
    """Writes shards. Shard `first_shard + k` holds the plan's packs `cuts[k]` to `cuts[k + 1]`."""

    result_type = WriteResult

    partition: PlannedPartition
    cuts: list[int]
    first_shard: int
    work: Location
    prefix: str  # begins the staged shards' paths in `work`
    assembler: Assembler

    @property
    def folders(self) -> list[Location]:
        return [self.scratch, self.work]

    def run(self) -> WriteResult:
        table, bounds = self.partition.plan.read(self.scratch, self.cuts[0], self.cuts[-1])
        shards, index = [], f"{self.name}.index"
        with (
            self.partition.spill_set.reader(table) as reader,
            checksummed(self.scratch / index) as index_file,
        ):
            for number, (first, stop) in enumerate(pairwise(self.cuts), self.first_shard):
                packs = slice_packs(table, bounds, first - self.cuts[0], stop - self.cuts[0])
                shard, index_part = write_shard(
                    self.work / _staged_shard(self.prefix, number),
                    number,
                    self.assembler.blocks(reader, *packs),
                    pack_size=self.assembler.layout.pack_size,
                    token_type=self.assembler.token_type,
                    extras=self.assembler.extras,
                )
                shards.append(shard)
                index_file.write(index_part.tobytes())
        return WriteResult(shards=shards, index=index)


def _staged_shard(prefix: str, number: int) -> str:
    return f"{prefix}.{number}.shard"
